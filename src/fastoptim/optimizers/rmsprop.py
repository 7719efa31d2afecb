"""RMSprop."""

from typing import Literal, Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class RMSprop(Optimizer):
    """Divides by the root of an exponentially weighted average of the squared gradients.

        s = alpha*s + (1 - alpha)*g*g
        p -= lr*g/(sqrt(s) + eps)

    `centered` keeps the gradients' average `mean` too, and uses `max(s - mean**2, 0)` for `s`.
    With `momentum`, `b = momentum*b + g/(sqrt(s) + eps)` and `p -= lr*b`. `eps_mode="inside"`
    divides by `sqrt(s + eps)`, as optax and Keras do.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        eps_mode: Literal["outside", "inside"] = "outside",
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {
            "alpha": alpha,
            "eps": eps,
            "momentum": momentum,
            "centered": centered,
            "eps_mode": eps_mode,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(
        alpha: float,
        eps: float,
        momentum: float,
        centered: bool,
        eps_mode: Literal["outside", "inside"],
    ) -> Recipe:
        options = {
            "alpha": _checks.decay("alpha", alpha),
            "eps": _checks.positive("eps", eps),
            "momentum": _checks.fraction("momentum", momentum),
            "centered": _checks.flag("centered", centered),
            "eps_mode": _checks.eps_mode(eps_mode),
        }
        return Recipe("rmsprop", options, {"s": True, "b": bool(momentum), "mean": bool(centered)})
