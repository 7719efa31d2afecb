"""optax under `jit`, with the weights and the state donated."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.contenders import Stepper
from benchmarks.workloads import CLIP_NORM, EMA, Array, Workload
from fastoptim import reference

jax.config.update("jax_platforms", "cpu")


def _transform(workload: Workload) -> optax.GradientTransformation:
    options = workload.hyperparameters
    lr = options.pop("lr")
    unlike_torch = {
        "momentum": optax.sgd(lr * 0.1, momentum=0.9),
        "adagrad": optax.adagrad(lr, initial_accumulator_value=0, eps=1e-20),
        "rmsprop": optax.rmsprop(lr, decay=0.99, eps_in_sqrt=False),
        "schedulefreeadamw": optax.contrib.schedule_free_adamw(lr),
        "muon": optax.contrib.muon(lr, weight_decay=0.1, consistent_rms=0.2),
    }
    rule = unlike_torch.get(workload.rule) or getattr(optax, workload.rule)(lr, **options)
    if workload.clip_and_average:
        return optax.chain(optax.clip_by_global_norm(CLIP_NORM), rule)
    return rule


def _muon(p: Array, g: Array, m: Array, *, step: int, **options: Any) -> None:
    """optax corrects the bias of the two terms of Nesterov's momentum, and torch does not."""
    m[...] = 0.95 * m + 0.05 * g
    ahead = 0.95 * m / (1 - 0.95 ** (step + 1)) + 0.05 * g / (1 - 0.95**step)
    reference.muon(p, ahead, np.zeros_like(m), momentum=0, **options)


class Optax(Stepper):
    def __init__(self, workload: Workload, params: list[Array], checks: bool = False) -> None:
        jax.config.update("jax_enable_x64", workload.dtype == "float64")
        transform = _transform(workload)
        if checks:
            transform = optax.apply_if_finite(transform, max_consecutive_errors=2**30)
        self.formula = _muon if workload.rule == "muon" else None

        def update(params: Any, state: Any, sums: Any, gradients: Any) -> Any:
            updates, state = transform.update(gradients, state, params)
            params = optax.apply_updates(params, updates)
            return params, state, sums and optax.incremental_update(params, sums, 1 - EMA)

        self.update = jax.jit(update, donate_argnums=(0, 1, 2))
        self.in_numpy_loop = workload.kind == "numpy loop"
        self.params = [jnp.array(p) for p in params]
        self.state = transform.init(self.params)
        self.sums = [jnp.zeros_like(p) for p in self.params] if workload.clip_and_average else None
        self.count = 0

    def feed(self, gradients: list[Array]) -> None:
        self.gradients = gradients if self.in_numpy_loop else [jnp.array(g) for g in gradients]

    def step(self) -> None:
        self.params, self.state, self.sums = self.update(
            self.params, self.state, self.sums, self.gradients
        )
        self.params[0].block_until_ready()  # The outputs of one call become ready together.
        self.count += 1

    def weights(self) -> list[Array]:
        """Views, which the caller must drop before the next step: a viewed buffer is not reused."""
        return [np.asarray(p) for p in self.params]

    def averages(self) -> list[Array]:
        return [np.asarray(total) / (1 - EMA**self.count) for total in self.sums]
