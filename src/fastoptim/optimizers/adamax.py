"""Adamax."""

from typing import Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class Adamax(Optimizer):
    """Adam with a fading maximum in place of the second moment, as in torch.

        m = b1*m + (1 - b1)*g
        u = max(b2*u, abs(g) + eps)
        p -= lr/(1 - b1**t) * m/u

    `u` needs no bias correction.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 2e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(betas: tuple[float, float], eps: float) -> Recipe:
        options = {**_checks.betas(betas), "eps": _checks.positive("eps", eps)}
        return Recipe("adamax", options, {"m": True, "u": True}, uses_count=True)
