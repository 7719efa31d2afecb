"""Gradient descent, with and without momentum."""

from typing import Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class SGD(Optimizer):
    """Stochastic gradient descent, as in torch. Without momentum it keeps no state.

        b = momentum*b + (1 - dampening)*g      # the first gradient is not damped
        p -= lr*b                               # Nesterov: p -= lr*(g + momentum*b)

    `lr_in_velocity=True` is the form of Keras and scikit-learn, which differs once `lr` changes:

        v = momentum*v - lr*g
        p += v                                  # Nesterov: p += momentum*v - lr*g
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 1e-3,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        lr_in_velocity: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {
            "momentum": momentum,
            "dampening": dampening,
            "nesterov": nesterov,
            "lr_in_velocity": lr_in_velocity,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(momentum: float, dampening: float, nesterov: bool, lr_in_velocity: bool) -> Recipe:
        options = {
            "momentum": _checks.fraction("momentum", momentum),
            "dampening": _checks.fraction("dampening", dampening),
            "nesterov": _checks.flag("nesterov", nesterov),
            "lr_in_velocity": _checks.flag("lr_in_velocity", lr_in_velocity),
        }
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a positive momentum and no dampening")
        if lr_in_velocity and dampening:
            raise ValueError("dampening cannot be combined with lr_in_velocity")
        state = {"v" if lr_in_velocity else "b": bool(momentum)}
        return Recipe("sgd", options, state, uses_count=bool(momentum and dampening))


class Momentum(Optimizer):
    """Descent along an exponentially weighted average of the gradients.

        v = beta*v + (1 - beta)*g
        p -= lr*v                               # Nesterov: p -= lr*(beta*v + (1 - beta)*g)

    At a constant rate it equals `SGD(lr=lr*(1 - beta), momentum=beta)`.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 1e-2,
        *,
        beta: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {"beta": beta, "nesterov": nesterov, "weight_decay": weight_decay}
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(beta: float, nesterov: bool) -> Recipe:
        options = {
            "beta": _checks.decay("beta", beta),
            "nesterov": _checks.flag("nesterov", nesterov),
        }
        return Recipe("momentum", options, {"v": True})
