"""RMSprop."""

from typing import Literal, Unpack

from fastoptim._checks import decay, flag, fraction, one_of, positive
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Slot, Spec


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
        params: ArrayTree,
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
        super().__init__(locals())

    _spec = Spec(
        "rmsprop",
        {
            "alpha": decay,
            "eps": positive,
            "momentum": fraction,
            "centered": flag,
            "eps_mode": one_of("outside", "inside"),
        },
        (
            Slot("s", "square_avg"),
            Slot("b", "momentum_buffer", when="momentum"),
            Slot("mean", "grad_avg", when="centered"),
        ),
    )
