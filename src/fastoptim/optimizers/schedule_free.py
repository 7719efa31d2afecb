"""Schedule-free AdamW."""

from typing import Any, Unpack

from fastoptim._checks import decay_pair, non_negative, positive
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Slot, Spec


def _betas(name: str, value: Any) -> tuple[float, float]:
    """The average is recovered by dividing by the first."""
    first, second = decay_pair(name, value)
    return positive(f"{name}[0]", first), second


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates in place of lowering its rate, as in `schedulefree`.

    `z` takes the steps and `x` is its weighted average. The parameters hold `y`, between the two,
    where gradients are taken. Evaluate inside `with opt.averaged():`, where they hold `x`.
    `v_hat` is Adam's.

        rate = lr*min(1, t/warmup_steps);    w = t**r * max(rate so far)**weight_lr_power
        z -= rate*(g/(sqrt(v_hat) + eps) + weight_decay*y)
        x += w/sum(w so far) * (z - x)
        y = b1*x + (1 - b1)*z

    Args:
        betas: `b1`, above 0 and below 1, and `b2`, at least 0 and below 1.
        eps: Keeps the denominator positive.
        warmup_steps: The rate rises linearly for this many updates.
        r: Above 0, later iterates weigh more in the average.
        weight_lr_power: Above 0, iterates from the warm-up weigh less.

    `Optimizer` describes the other arguments. `ema` is refused.

    ```python
    opt = fastoptim.ScheduleFreeAdamW(params, lr=2.5e-3, warmup_steps=100)
    opt.step(grads)
    with opt.averaged():
        final = params.copy()
    ```

    From Defazio et al., [The Road Less Scheduled](https://arxiv.org/abs/2405.15682).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 2.5e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "schedule_free_adamw",
        {
            "betas": _betas,
            "eps": positive,
            "warmup_steps": non_negative,
            "r": non_negative,
            "weight_lr_power": non_negative,
        },
        (
            Slot("v", "exp_avg_sq"),
            Slot("z", "z", format="full", initial="weights"),
            Slot("lr_max", "lr_max", extent="tensor", format="float64"),
            Slot("weight_sum", "weight_sum", extent="tensor", format="float64"),
        ),
        uses_count=True,
        decoupled=True,
        averages=True,
    )
