"""Adamax."""

from typing import Unpack

from fastoptim._checks import decay_pair, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class Adamax(Optimizer):
    """Adam with a fading maximum in place of the second moment, as in torch.

        m = b1*m + (1 - b1)*g
        u = max(b2*u, abs(g) + eps)
        p -= lr/(1 - b1**t) * m/u

    `u` needs no bias correction.

    Args:
        betas: `b1` and `b2`, each at least 0 and below 1.
        eps: Keeps the denominator positive.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Adamax(params, lr=2e-3)
    opt.step(grads)
    ```

    From Kingma and Ba, [Adam: A Method for Stochastic
    Optimization](https://arxiv.org/abs/1412.6980).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 2e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "adamax",
        {"betas": decay_pair, "eps": positive},
        (Slot("m", "exp_avg"), Slot("u", "exp_inf")),
        uses_count=True,
    )
