"""scikit-learn's solvers, with each array's update in one kernel.

They keep scikit-learn's own state and rates, and no reference to the weights. So a copied
estimator, or one whose `coefs_` were assigned, trains the arrays that it holds.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

from fastoptim import Outer, kernels
from fastoptim._types import Array


class Gradient(NamedTuple):
    """Stands for `scale*value + decay*weights`."""

    value: Array | Outer
    scale: float
    decay: float = 0.0

    def keywords(self) -> dict[str, Any]:
        # scikit-learn checks the weights after a fit, and early stopping may outlive a divergence.
        return {"grad_scale": self.scale, "weight_decay": self.decay, "nonfinite": "propagate"}


def _state_for(p: Array, state: list[Array], i: int) -> Array:
    """Weights that the user assigned may have another dtype, and loaded state may be read-only."""
    if state[i].dtype != p.dtype or not state[i].flags.writeable:
        state[i] = np.array(state[i], p.dtype)
    return state[i]


class Adam(AdamOptimizer):  # type: ignore[misc]
    def update_params(self, params: list[Array], grads: list[Gradient]) -> None:
        self.t += 1
        betas = self.beta_1, self.beta_2
        correction = math.sqrt(1 - self.beta_2**self.t) / (1 - self.beta_1**self.t)
        self.learning_rate = self.learning_rate_init * correction
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            kernels.adam(
                p,
                g.value,
                _state_for(p, self.ms, i),
                _state_for(p, self.vs, i),
                lr=self.learning_rate,
                betas=betas,
                eps=self.epsilon,
                bias_correction=False,
                **g.keywords(),
            )

    def iteration_ends(self, time_step: int) -> None:
        """In scikit-learn's own solver, NumPy warns of this."""
        if any(v.max() == math.inf for v in self.vs):
            message = "overflow in Adam's second moment, so some weights are stuck; scale the data"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class SGD(SGDOptimizer):  # type: ignore[misc]
    def update_params(self, params: list[Array], grads: list[Gradient]) -> None:
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            kernels.sgd(
                p,
                g.value,
                _state_for(p, self.velocities, i) if self.momentum else None,
                lr=self.learning_rate,
                momentum=self.momentum,
                nesterov=bool(self.nesterov and self.momentum),
                lr_in_velocity=True,
                **g.keywords(),
            )


_REPLACEMENTS = {AdamOptimizer: Adam, SGDOptimizer: SGD}


def adopt(solver: Any) -> None:
    """Makes one estimator's solver ours. scikit-learn builds it mid-fit, and has no hook for it."""
    if not isinstance(solver, Adam | SGD):
        solver.__class__ = _REPLACEMENTS[type(solver)]
