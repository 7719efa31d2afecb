"""NAdam."""

from typing import Unpack

from fastoptim._checks import decay_pair, flag, non_negative, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as in torch. `m`, `v` and `v_hat` are Adam's.

        mu(t) = b1*(1 - 0.96**(t*momentum_decay)/2);    P(t) = mu(1)*...*mu(t)
        m_hat = mu(t + 1)*m/(1 - P(t + 1)) + (1 - mu(t))*g/(1 - P(t))
        p -= lr*m_hat/(sqrt(v_hat) + eps)

    Args:
        betas: `b1` and `b2`, each at least 0 and below 1.
        eps: Keeps the denominator positive.
        momentum_decay: How fast `mu` rises towards `b1`.
        decoupled_weight_decay: Decays the weights as `AdamW` does.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.NAdam(params, lr=2e-3)
    opt.step(grads)
    ```

    From Dozat, [Incorporating Nesterov Momentum into
    Adam](https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 2e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "nadam",
        {
            "betas": decay_pair,
            "eps": positive,
            "momentum_decay": non_negative,
            "decoupled_weight_decay": flag,
        },
        (
            Slot("m", "exp_avg"),
            Slot("v", "exp_avg_sq"),
            Slot("running", "mu_product", extent="tensor", format="float64", initial=1.0),
        ),
        uses_count=True,
        decoupled="decoupled_weight_decay",
    )
    # Without the product, the C rule derives it from the number of the update.
    _kernel_spec = _spec._replace(slots=_spec.slots[:2])
