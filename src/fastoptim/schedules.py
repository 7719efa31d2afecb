"""Learning-rate schedules: pure, picklable functions of `k`, the number of completed steps.

Where a schedule takes `steps_per_epoch`, `e = k // steps_per_epoch`.

```python
schedule = fastoptim.schedules.warmup(fastoptim.schedules.cosine(0.1, steps=90), steps=10)
opt = fastoptim.AdamW(params, lr=schedule)
assert schedule(10) == 0.1
```
"""

from collections.abc import Iterable
from itertools import pairwise

from fastoptim import _checks
from fastoptim._core.rates import BuiltInSchedule
from fastoptim._types import Rate, Schedule

__all__ = [
    "cosine",
    "exponential",
    "inverse_sqrt",
    "inverse_time",
    "linear",
    "one_cycle",
    "piecewise",
    "warmup",
]


def inverse_time(lr: float, decay_rate: float, steps_per_epoch: int = 1) -> Schedule:
    """`lr / (1 + decay_rate*e)`."""
    lr = _checks.non_negative("lr", lr)
    decay = _checks.non_negative("decay_rate", decay_rate)
    epoch = _checks.integer("steps_per_epoch", steps_per_epoch, 1)
    return BuiltInSchedule(inverse_time, lr, decay, epoch)


def exponential(lr: float, rate: float = 0.95, steps_per_epoch: int = 1) -> Schedule:
    """`lr * rate**e`. A rate above 1 grows, as in a range test."""
    lr = _checks.non_negative("lr", lr)
    rate = _checks.positive("rate", rate)
    epoch = _checks.integer("steps_per_epoch", steps_per_epoch, 1)
    return BuiltInSchedule(exponential, lr, rate, epoch)


def inverse_sqrt(lr: float, scale: float = 1, steps_per_epoch: int = 1) -> Schedule:
    """`lr * scale / sqrt(e + 1)`: per epoch, or by default per mini-batch."""
    lr = _checks.non_negative("lr", lr)
    scale = _checks.non_negative("scale", scale)
    epoch = _checks.integer("steps_per_epoch", steps_per_epoch, 1)
    return BuiltInSchedule(inverse_sqrt, lr, scale, epoch)


def piecewise(boundaries: Iterable[int], values: Iterable[float]) -> Schedule:
    """A staircase: `values[0]` at first, and `values[i + 1]` from `k = boundaries[i]`."""
    edges = tuple(_checks.integer("a boundary", edge, 0) for edge in boundaries)
    rates = tuple(_checks.non_negative("a value", value) for value in values)
    if len(rates) != len(edges) + 1:
        raise ValueError(f"{len(edges)} boundaries need {len(edges) + 1} values, not {len(rates)}")
    if any(a >= b for a, b in pairwise(edges)):
        raise ValueError(f"boundaries must increase, but are {edges}")
    return BuiltInSchedule(piecewise, edges, rates)


def linear(start: float, end: float, steps: int) -> Schedule:
    """A line from `start` at `k = 0` to `end` at `k = steps`, which then holds."""
    start, end = _checks.non_negative("start", start), _checks.non_negative("end", end)
    steps = _checks.integer("steps", steps, 1)
    return BuiltInSchedule(linear, start, end, steps)


def cosine(lr: float, steps: int, end: float = 0) -> Schedule:
    """Half a cosine from `lr` at `k = 0` to `end` at `k = steps`, which then holds."""
    lr, end = _checks.non_negative("lr", lr), _checks.non_negative("end", end)
    steps = _checks.integer("steps", steps, 1)
    return BuiltInSchedule(cosine, lr, steps, end)


def one_cycle(peak: float, steps: int, warmup_fraction: float = 0.3) -> Schedule:
    """The rates of torch's `OneCycleLR`, without its cycling of the momentum.

    Half a cosine rises from `peak/25` to `peak` at `k = warmup_fraction*steps - 1`. Another falls
    to `peak/250000` at `k = steps - 1`, which then holds.
    """
    peak = _checks.non_negative("peak", peak)
    steps = _checks.integer("steps", steps, 1)
    fraction = _checks.fraction("warmup_fraction", warmup_fraction)
    return BuiltInSchedule(one_cycle, peak, steps, fraction)


def warmup(schedule: Rate, steps: int) -> Schedule:
    """`schedule(0) * k/steps` at first, then `schedule(k - steps)`. A number stays constant.

    Warm-ups may nest 64 deep.
    """
    after = schedule if callable(schedule) else _checks.non_negative("lr", schedule)
    return BuiltInSchedule(warmup, after, _checks.integer("steps", steps, 0))
