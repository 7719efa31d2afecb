"""Learning-rate schedules: pure, picklable functions of `k`, the number of completed steps.

Where a schedule takes `steps_per_epoch`, `e = k // steps_per_epoch`.

```python
schedule = fastoptim.schedules.warmup(fastoptim.schedules.cosine(0.1, steps=90), steps=10)
opt = fastoptim.AdamW(params, lr=schedule)
assert schedule(10) == 0.1
```
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from fastoptim import _checks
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


class _Schedule:
    """A formula with its arguments. It pickles and prints as the call that made it."""

    def __init__(self, maker: Callable[..., Schedule], formula: Schedule, *arguments: Any) -> None:
        self._maker, self._formula, self._arguments = maker, formula, arguments

    def __call__(self, k: int) -> float:
        return self._formula(_checks.integer("the step number", k, 0))

    def __reduce__(self) -> tuple[Callable[..., Schedule], tuple[Any, ...]]:
        return self._maker, self._arguments

    def __repr__(self) -> str:
        return f"{self._maker.__name__}({', '.join(map(repr, self._arguments))})"


def _unchecked(schedule: Schedule) -> Schedule:
    """A faster equal, for a caller whose `k` is always a count."""
    return schedule._formula if isinstance(schedule, _Schedule) else schedule


def _is_built_in(schedule: Any) -> bool:
    """Whether it is made of this module's schedules alone."""
    return isinstance(schedule, _Schedule) and all(
        _is_built_in(argument) for argument in schedule._arguments if callable(argument)
    )


def _half_cosine(start: float, end: float, done: float, span: float) -> float:
    if done >= span:
        return end
    weight = (1 + math.cos(math.pi * done / span)) / 2
    return weight * start + (1 - weight) * end


def inverse_time(lr: float, decay_rate: float, steps_per_epoch: int = 1) -> Schedule:
    """`lr / (1 + decay_rate*e)`."""
    lr = _checks.non_negative("lr", lr)
    decay = _checks.non_negative("decay_rate", decay_rate)
    epoch = _checks.integer("steps_per_epoch", steps_per_epoch, 1)
    return _Schedule(inverse_time, lambda k: lr / (1 + decay * (k // epoch)), lr, decay, epoch)


def exponential(lr: float, rate: float = 0.95, steps_per_epoch: int = 1) -> Schedule:
    """`lr * rate**e`. A rate above 1 grows, as in a range test."""
    lr = _checks.non_negative("lr", lr)
    rate = _checks.positive("rate", rate)
    epoch = _checks.integer("steps_per_epoch", steps_per_epoch, 1)

    def formula(k: int) -> float:
        try:
            return lr * rate ** (k // epoch)
        except OverflowError:
            raise ValueError(f"the exponential schedule overflows at step {k}") from None

    return _Schedule(exponential, formula, lr, rate, epoch)


def inverse_sqrt(lr: float, scale: float = 1, steps_per_epoch: int = 1) -> Schedule:
    """`lr * scale / sqrt(e + 1)`: per epoch, or by default per mini-batch."""
    lr = _checks.non_negative("lr", lr)
    scale = _checks.non_negative("scale", scale)
    epoch = _checks.integer("steps_per_epoch", steps_per_epoch, 1)
    return _Schedule(
        inverse_sqrt, lambda k: lr * scale / math.sqrt(k // epoch + 1), lr, scale, epoch
    )


def piecewise(boundaries: Iterable[int], values: Iterable[float]) -> Schedule:
    """A staircase: `values[0]` at first, and `values[i + 1]` from `k = boundaries[i]`."""
    edges = tuple(_checks.integer("a boundary", edge, 0) for edge in boundaries)
    rates = tuple(_checks.non_negative("a value", value) for value in values)
    if len(rates) != len(edges) + 1:
        raise ValueError(f"{len(edges)} boundaries need {len(edges) + 1} values, not {len(rates)}")
    if any(a >= b for a, b in pairwise(edges)):
        raise ValueError(f"boundaries must increase, but are {edges}")
    return _Schedule(piecewise, lambda k: rates[bisect_right(edges, k)], edges, rates)


def linear(start: float, end: float, steps: int) -> Schedule:
    """A line from `start` at `k = 0` to `end` at `k = steps`, which then holds."""
    start, end = _checks.non_negative("start", start), _checks.non_negative("end", end)
    steps = _checks.integer("steps", steps, 1)

    def formula(k: int) -> float:
        return end if k >= steps else start + (end - start) * (k / steps)

    return _Schedule(linear, formula, start, end, steps)


def cosine(lr: float, steps: int, end: float = 0) -> Schedule:
    """Half a cosine from `lr` at `k = 0` to `end` at `k = steps`, which then holds."""
    lr, end = _checks.non_negative("lr", lr), _checks.non_negative("end", end)
    steps = _checks.integer("steps", steps, 1)
    return _Schedule(cosine, lambda k: _half_cosine(lr, end, k, steps), lr, steps, end)


def one_cycle(peak: float, steps: int, warmup_fraction: float = 0.3) -> Schedule:
    """The rates of torch's `OneCycleLR`, without its cycling of the momentum.

    Half a cosine rises from `peak/25` to `peak` at `k = warmup_fraction*steps - 1`. Another falls
    to `peak/250000` at `k = steps - 1`, which then holds.
    """
    peak = _checks.non_negative("peak", peak)
    steps = _checks.integer("steps", steps, 1)
    fraction = _checks.fraction("warmup_fraction", warmup_fraction)
    top = fraction * steps - 1

    def formula(k: int) -> float:
        k = min(k, steps - 1)
        if k <= top:
            return _half_cosine(peak / 25, peak, k, top)
        return _half_cosine(peak, peak / 25e4, k - top, steps - 1 - top)

    return _Schedule(one_cycle, formula, peak, steps, fraction)


def warmup(schedule: Rate, steps: int) -> Schedule:
    """`schedule(0) * k/steps` at first, then `schedule(k - steps)`. A number stays constant."""
    after = _unchecked(
        schedule if callable(schedule) else piecewise([], [_checks.non_negative("lr", schedule)])
    )
    steps = _checks.integer("steps", steps, 0)

    def formula(k: int) -> float:
        return after(0) * (k / steps) if k < steps else after(k - steps)

    return _Schedule(warmup, formula, schedule, steps)
