"""scikit-learn's solvers, with each array's update in one kernel.

They keep scikit-learn's own state and rates, and no reference to the weights. So a copied
estimator, or one whose `coefs_` were assigned, trains the arrays that it holds.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from sklearn.neural_network import _stochastic_optimizers
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

from fastoptim import Outer, kernels
from fastoptim._types import Array

# Beside a smaller epsilon, the squares that underflow in float32 would still count.
_SMALLEST_FLOAT32_EPSILON = 1e-12


class Gradient(NamedTuple):
    """Stands for `scale*value + decay*weights`."""

    value: Array | Outer
    scale: float
    decay: float = 0.0

    def keywords(self) -> dict[str, Any]:
        # scikit-learn checks the weights after a fit, and early stopping may outlive a divergence.
        return {"grad_scale": self.scale, "weight_decay": self.decay, "nonfinite": "propagate"}


class Adam(AdamOptimizer):  # type: ignore[misc]
    def update_params(self, params: list[Array], grads: list[Any]) -> None:
        if not isinstance(grads[0], Gradient):
            super().update_params(params, grads)
            return
        self.t += 1
        betas = self.beta_1, self.beta_2
        correction = math.sqrt(1 - self.beta_2**self.t) / (1 - self.beta_1**self.t)
        self.learning_rate = self.learning_rate_init * correction
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            kernels.adam(
                p,
                g.value,
                self.ms[i],
                self.vs[i],
                lr=self.learning_rate,
                betas=betas,
                eps=self.epsilon,
                bias_correction=False,
                **g.keywords(),
            )


class SGD(SGDOptimizer):  # type: ignore[misc]
    def update_params(self, params: list[Array], grads: list[Any]) -> None:
        if not isinstance(grads[0], Gradient):
            super().update_params(params, grads)
            return
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            kernels.sgd(
                p,
                g.value,
                self.velocities[i] if self.momentum else None,
                lr=self.learning_rate,
                momentum=self.momentum,
                nesterov=bool(self.nesterov and self.momentum),
                lr_in_velocity=True,
                **g.keywords(),
            )


_REPLACEMENTS = {AdamOptimizer: Adam, SGDOptimizer: SGD, Adam: Adam, SGD: SGD}


def is_defined_in(function: Any, module: ModuleType) -> bool:
    """False for a user's override or patch, also one that took the name with functools.wraps."""
    return getattr(function, "__globals__", None) is vars(module)


def adopt(solver: Any, params: list[Array]) -> bool:
    """Makes one estimator's solver ours, if our step would give its result. Returns whether.

    scikit-learn builds the solver in the middle of a fit, and has no hook for it.
    """
    ours: Any = _REPLACEMENTS.get(type(solver))
    if (
        ours is None
        or "update_params" in vars(solver)
        or not is_defined_in(ours.__base__.update_params, _stochastic_optimizers)
        or not is_defined_in(solver._get_updates, _stochastic_optimizers)
    ):
        return False
    dtype = params[0].dtype
    if dtype == np.float32:
        if ours is Adam and solver.epsilon < _SMALLEST_FLOAT32_EPSILON:
            return False
    elif dtype != np.float64:
        return False
    # State that scikit-learn's step has widened to float64 may not fit float32, and stays with it.
    state = [*solver.ms, *solver.vs] if ours is Adam else solver.velocities
    if not all(array.dtype == dtype and array.flags.writeable for array in [*params, *state]):
        return False
    solver.__class__ = ours
    return True
