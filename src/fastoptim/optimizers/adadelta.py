"""Adadelta."""

from typing import Unpack

from fastoptim._checks import fraction, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class Adadelta(Optimizer):
    """Scales each gradient by the recent size of the updates over that of the gradients.

        s = rho*s + (1 - rho)*g*g
        delta = sqrt(d + eps)/sqrt(s + eps) * g
        d = rho*d + (1 - rho)*delta*delta
        p -= lr*delta

    The rule finds its own step size, so `lr` is usually left at 1.

    Args:
        rho: How much of each average is kept at a step.
        eps: Also sets the size of the first updates.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Adadelta(params, rho=0.95)
    opt.step(grads)
    ```

    From Zeiler, [ADADELTA: An Adaptive Learning Rate Method](https://arxiv.org/abs/1212.5701).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1.0,
        *,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "adadelta",
        {"rho": fraction, "eps": positive},
        (Slot("s", "square_avg"), Slot("d", "acc_delta")),
    )
