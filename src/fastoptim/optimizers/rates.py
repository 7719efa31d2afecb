"""Each group's learning rate: numbers, schedules, and assignments to `opt.lr`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from fastoptim import _checks
from fastoptim._types import Rate


def _checked(rate: Any) -> Rate:
    return rate if callable(rate) else _checks.non_negative("lr", rate)


def _value(rate: Rate, k: int) -> float:
    value = rate(k) if callable(rate) else rate
    if type(value) is float and 0 <= value < math.inf:  # Spares a step the making of the message.
        return value
    return _checks.non_negative(f"the lr that the schedule gives at step {k}", value)


class Rates(NamedTuple):
    """Assigning a number to `opt.lr` multiplies every rate, now and later, by `assigned/anchor`.

    `anchor` is what `base` gave at that step. Keeping the two apart, and not their ratio, makes
    the next step use `assigned` to the last bit. An anchor of 0 cannot be scaled, so there
    `assigned` takes the place of `base`.
    """

    base: Rate
    own: tuple[Rate | None, ...]
    scales: tuple[float, ...]
    assigned: float | None = None
    anchor: float | None = None

    @classmethod
    def of(cls, lr: Any, overrides: Sequence[dict[str, Any]]) -> Self:
        own = tuple(_checked(o["lr"]) if "lr" in o else None for o in overrides)
        scales = tuple(_checks.non_negative("lr_scale", o.get("lr_scale", 1.0)) for o in overrides)
        return cls(_checked(lr), own, scales)

    @property
    def follows_schedule(self) -> bool:
        return callable(self.base) and self.anchor != 0

    @property
    def factor(self) -> float:
        return self.assigned / self.anchor if self.assigned is not None and self.anchor else 1.0

    def lr(self, k: int) -> float:
        if self.assigned is None:
            return _value(self.base, k)
        if self.anchor and callable(self.base):
            return self.assigned * (_value(self.base, k) / self.anchor)
        return self.assigned

    def at(self, k: int) -> tuple[float, ...]:
        lr = self.lr(k)
        if len(self.own) == 1:
            return (_value(lr, k),)
        return tuple(
            _checks.non_negative(
                "a group's lr", scale * (lr if own is None else self.factor * _value(own, k))
            )
            for own, scale in zip(self.own, self.scales, strict=True)
        )

    def for_engine(self) -> tuple[float, ...] | Callable[[int], tuple[float, ...]]:
        return self.at if self.follows_schedule or any(map(callable, self.own)) else self.at(0)

    def with_lr(self, lr: Any, k: int) -> Self:
        rate = _checked(lr)
        if callable(rate):
            return self._replace(base=rate, assigned=None, anchor=None)
        anchor = 0.0 if self.anchor == 0 else _value(self.base, k)
        if not anchor and any(own is not None for own in self.own):
            raise ValueError(
                f"the optimizer's own rate is 0 at step {k}, so the groups with an lr of their own "
                "cannot be scaled in proportion to it; give them lr_scale instead"
            )
        if not anchor and rate == self.lr(k):
            return self  # `opt.lr *= 0.5` at the foot of a warm-up must not hold the rate at 0.
        return self._replace(assigned=rate, anchor=anchor)

    def saved(self) -> dict[str, float | None]:
        number = None if callable(self.base) else self.base
        return {"lr": number if self.assigned is None else self.assigned, "lr_anchor": self.anchor}

    def restored(self, lr: Any, anchor: Any) -> Self:
        if anchor is None:
            saved = None if lr is None else _checks.non_negative("lr", lr)
            base = self.base if saved is None or callable(self.base) else saved
            return self._replace(base=base, assigned=None, anchor=None)
        anchor = _checks.non_negative("lr_anchor", anchor)
        base = self.base if callable(self.base) else anchor
        return self._replace(base=base, assigned=_checks.non_negative("lr", lr), anchor=anchor)

    def __repr__(self) -> str:
        if not self.follows_schedule:
            return repr(self.lr(0))
        return repr(self.base) if self.assigned is None else f"{self.factor:g} * {self.base!r}"
