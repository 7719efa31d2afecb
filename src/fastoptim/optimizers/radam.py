"""RAdam."""

from typing import Unpack

from fastoptim._checks import decay_pair, flag, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class RAdam(Optimizer):
    """Rectified Adam, as in torch. `m`, `m_hat` and `v` are Adam's.

        limit = 2/(1 - b2) - 1;    rho = limit - 2*t*b2**t/(1 - b2**t)
        r = sqrt((rho - 4)*(rho - 2)*limit/((limit - 4)*(limit - 2)*rho))
        p -= lr*m_hat * r*sqrt(1 - b2**t)/(sqrt(v) + eps)     # p -= lr*m_hat while rho <= 5

    Args:
        betas: `b1` and `b2`, each at least 0 and below 1.
        eps: Keeps the denominator positive.
        decoupled_weight_decay: Decays the weights as `AdamW` does.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.RAdam(params, lr=1e-3)
    opt.step(grads)
    ```

    From Liu et al., [On the Variance of the Adaptive Learning Rate and
    Beyond](https://arxiv.org/abs/1908.03265).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_weight_decay: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "radam",
        {"betas": decay_pair, "eps": positive, "decoupled_weight_decay": flag},
        (Slot("m", "exp_avg"), Slot("v", "exp_avg_sq")),
        uses_count=True,
        decoupled="decoupled_weight_decay",
    )
