"""Each group's learning rate: numbers, schedules, and assignments to `opt.lr`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from fastoptim import _checks
from fastoptim._types import Rate


def _checked(rate: Any) -> Rate:
    return rate if callable(rate) else _checks.non_negative("lr", rate)


def _value(rate: Rate, k: int) -> float:
    if not callable(rate):
        return rate
    return _checks.non_negative(f"the lr that the schedule gives at step {k}", rate(k))


class Rates(NamedTuple):
    """`anchor` is the rate before the first assignment: own rates scale by assigned/anchor."""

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

    def lr(self, k: int) -> float:
        return _value(self.base, k) if self.assigned is None else self.assigned

    def at(self, k: int) -> tuple[float, ...]:
        lr = self.lr(k)
        factor = lr / self.anchor if self.anchor else 1.0
        return tuple(
            _checks.non_negative("lr", scale * (lr if own is None else factor * _value(own, k)))
            for own, scale in zip(self.own, self.scales, strict=True)
        )

    def for_engine(self) -> tuple[float, ...] | Callable[[int], tuple[float, ...]]:
        scheduled = (self.assigned is None and callable(self.base)) or any(map(callable, self.own))
        return self.at if scheduled else self.at(0)

    def with_lr(self, lr: Any, k: int) -> Self:
        rate = _checked(lr)
        if callable(rate):
            return self._replace(base=rate, assigned=None, anchor=None)
        anchor = self.lr(k) if self.anchor is None else self.anchor
        if anchor == 0 and any(own is not None for own in self.own):
            raise ValueError(
                "opt.lr is 0, so the groups with an lr of their own cannot be scaled in proportion "
                "to it; give them lr_scale instead"
            )
        return self._replace(assigned=rate, anchor=anchor)

    def saved(self) -> dict[str, float | None]:
        scheduled = self.assigned is None and callable(self.base)
        return {"lr": None if scheduled else self.lr(0), "lr_anchor": self.anchor}

    def restored(self, lr: Any, anchor: Any) -> Self:
        if anchor is not None:
            return self._replace(
                assigned=_checks.non_negative("lr", lr),
                anchor=_checks.non_negative("lr_anchor", anchor),
            )
        saved = None if lr is None else _checks.non_negative("lr", lr)
        base = self.base if saved is None or callable(self.base) else saved
        return self._replace(base=base, assigned=None, anchor=None)
