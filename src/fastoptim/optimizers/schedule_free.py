"""Schedule-free AdamW."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, get_args

from fastoptim._checks import decay_pair, non_negative, positive
from fastoptim._core.records import Settings
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Config, SharedOptions, Spec

# What a step does, in the C rule's order. csrc/rules/schedule_free_adamw.h describes each.
Action = Literal["update", "to_average", "from_average", "show_average"]

_V = Slot("v", "exp_avg_sq")
_Z = Slot("z", "z", format="full", initial="weights", remembers_weights=True)
_Y = _Z._replace(name="y", long_name="y")
_Z_OFFSET = Slot("z_offset", "z_offset", format="full", remembers_weights=True)
_LR_MAX = Slot("lr_max", "lr_max", extent="tensor", format="float64")
_WEIGHT_SUM = _LR_MAX._replace(name="weight_sum", long_name="weight_sum", remembers_weights=True)


def _betas(name: str, value: Any) -> tuple[float, float]:
    """The average is recovered by dividing by the first."""
    first, second = decay_pair(name, value)
    return positive(f"{name}[0]", first), second


def moving(config: Config, action: Action, **changes: Any) -> Settings:
    """The settings of a step that takes a gradient of zero, and only moves the weights."""
    options = config.arguments["options"] | {"action": get_args(Action).index(action)}
    return config.settings(options=options, slots=(None, *config.slots[1:3]), **changes)


def _with_slots(spec: Spec, layout: int, z: Slot, y: Slot | None = None) -> Spec:
    return spec._replace(
        slots=(_V, z, y, _LR_MAX, _WEIGHT_SUM),
        rule_options=lambda options: {**options, "layout": layout, "action": 0},
        variant=None,
    )


def _variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    return WITH_Y if options["is_bfloat16"] else _with_slots(spec, 2, _Z_OFFSET)


_SPEC = Spec(
    "schedule_free_adamw",
    {
        "betas": _betas,
        "eps": positive,
        "warmup_steps": non_negative,
        "r": non_negative,
        "weight_lr_power": non_negative,
    },
    (_V, _Z_OFFSET, _Z, _Y, _LR_MAX, _WEIGHT_SUM),
    uses_count=True,
    decoupled=True,
    variant=_variant,
    to_average=lambda config: moving(config, "show_average"),
    fixed_options=lambda options: {"betas[0]": options["betas"][0]},
)
WITH_Y = _with_slots(_SPEC, 1, _Z, _Y)


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates in place of lowering its rate, as in `schedulefree`.

    `z` takes the steps and `x` is its weighted average. The parameters hold `y`, between the two,
    where gradients are taken. Evaluate inside `with opt.averaged():`, where they hold `x`.
    An edit of the weights moves all three alike. `v_hat` is Adam's.

        rate = lr*min(1, t/warmup_steps);    w = t**r * max(rate so far)**weight_lr_power
        z -= rate*(g/(sqrt(v_hat) + eps) + weight_decay*y)
        x += w/sum(w so far) * (z - x)
        y = b1*x + (1 - b1)*z

    Args:
        betas: `b1`, above 0 and below 1, and `b2`, at least 0 and below 1. `b1` cannot change
            after the first update.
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

    _spec = _SPEC
    _kernel_spec = _with_slots(_SPEC, 0, _Z)
