"""Adadelta."""

from typing import Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class Adadelta(Optimizer):
    """Scales each gradient by the recent size of the updates over that of the gradients.

        s = rho*s + (1 - rho)*g*g
        delta = sqrt(d + eps)/sqrt(s + eps) * g
        d = rho*d + (1 - rho)*delta*delta
        p -= lr*delta

    The rule finds its own step size, so `lr` is usually left at 1.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 1.0,
        *,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {"rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(rho: float, eps: float) -> Recipe:
        options = {"rho": _checks.fraction("rho", rho), "eps": _checks.positive("eps", eps)}
        return Recipe("adadelta", options, {"s": True, "d": True})
