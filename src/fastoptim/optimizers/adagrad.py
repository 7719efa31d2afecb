"""Adagrad."""

from typing import Literal, Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far.

        s += g*g                                # s starts at initial_accumulator_value
        p -= lr/(1 + (t - 1)*lr_decay) * g/(sqrt(s) + eps)

    `eps_mode="inside"` divides by `sqrt(s + eps)`, as optax and Keras do.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 1e-2,
        *,
        eps: float = 1e-10,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps_mode: Literal["outside", "inside"] = "outside",
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {
            "eps": eps,
            "lr_decay": lr_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps_mode": eps_mode,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(
        eps: float,
        lr_decay: float,
        initial_accumulator_value: float,
        eps_mode: Literal["outside", "inside"],
    ) -> Recipe:
        options = {
            "eps": _checks.positive("eps", eps),
            "lr_decay": _checks.non_negative("lr_decay", lr_decay),
            "eps_mode": _checks.eps_mode(eps_mode),
        }
        initial = _checks.non_negative("initial_accumulator_value", initial_accumulator_value)
        return Recipe(
            "adagrad", options, {"s": True}, uses_count=bool(lr_decay), initial_state=initial
        )
