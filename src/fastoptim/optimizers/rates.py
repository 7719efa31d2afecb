"""Each profile's learning rate: numbers, schedules, `opt.lr_scale` and assignments to `opt.lr`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from fastoptim import _checks
from fastoptim._core.rates import StepRates, value_at
from fastoptim._state import old_formats
from fastoptim._types import Rate


def _checked(rate: Any) -> Rate:
    return rate if callable(rate) else _checks.non_negative("lr", rate)


class Rates(NamedTuple):
    """The rates of one optimizer.

    Attributes:
        base: The optimizer's number or schedule, from when the groups got their own rates.
        own_rates: For each profile, the `lr` that its groups set, or None.
        own_scales: For each profile, the `lr_scale` that its groups set.
        scale: `opt.lr_scale`.
        assigned: The number last assigned to `opt.lr`. It takes the place of `base`, and the
            groups' own rates follow in proportion.
        assigned_scale: `scale` at that time. It is kept apart so that `assigned` is used exactly.
    """

    base: Rate
    own_rates: tuple[Rate | None, ...]
    own_scales: tuple[float, ...]
    scale: float = 1.0
    assigned: float | None = None
    assigned_scale: float = 1.0

    @classmethod
    def of(cls, lr: Any) -> Self:
        return cls(_checked(lr), (None,), (1.0,))

    def with_profiles(self, overrides: Sequence[Mapping[str, Any]]) -> Self:
        """The first profile is the optimizer's own, and overrides nothing."""
        rates = tuple(_checked(o["lr"]) if "lr" in o else None for o in overrides)
        scales = tuple(_checks.non_negative("lr_scale", o.get("lr_scale", 1.0)) for o in overrides)
        return self._replace(own_rates=rates, own_scales=scales)

    def for_new_group_rates(self, keeps_others: bool) -> Self:
        """An earlier assignment to `opt.lr` must not scale the rates of groups that come later."""
        if self.assigned is None or not self._anchor:
            return self
        base = self.assigned / self.assigned_scale
        if keeps_others and base != self.base:
            raise ValueError(
                f"assigning opt.lr has scaled the groups' own rates by {base / self._anchor:g}, so "
                "a new group with an lr cannot join them. Give it lr_scale instead, or build each "
                "group that has an lr anew, with the rate that it should have now"
            )
        return self._replace(base=base)

    @property
    def follows_schedule(self) -> bool:
        return callable(self.base) and self.assigned is None

    @property
    def _anchor(self) -> float:
        """The `lr` at which the groups have exactly their own rates, or 0 under a schedule."""
        return 0.0 if callable(self.base) else self.base

    def lr(self, k: int) -> float:
        if self.assigned is None:
            return self.scale * value_at(self.base, k)
        return self.assigned * (self.scale / self.assigned_scale)

    def for_engine(self) -> StepRates:
        base, own_rates, own_scales, scale, assigned, _ = self
        if assigned is None:
            return StepRates(base, scale, own_rates, scale, own_scales)
        lr, anchor = self.lr(0), self._anchor
        return StepRates(lr, 1, own_rates, lr / anchor if anchor else scale, own_scales)

    def with_lr(self, lr: Any) -> Self:
        rate = _checked(lr)
        if callable(rate):
            return type(self)(rate, self.own_rates, self.own_scales)
        if self.follows_schedule:
            raise ValueError(
                "the rate follows a schedule, so a number cannot be assigned to it. Scale the "
                "schedule with `opt.lr_scale *= 0.5`, or leave it with `opt.lr = lambda k: x`"
            )
        if not self._anchor and any(own is not None for own in self.own_rates):
            raise ValueError(
                "the optimizer's own rate is 0, so the groups with an lr of their own cannot be "
                "scaled in proportion to it; give them lr_scale instead"
            )
        if not self.scale and rate:
            raise ValueError(f"the rate cannot be {rate!r} while opt.lr_scale is 0")
        return type(self)(*self[:4], rate, self.scale) if self.scale else self

    def with_scale(self, scale: Any) -> Self:
        return self._replace(scale=_checks.non_negative("lr_scale", scale))

    def saved(self) -> dict[str, float | None]:
        if self.assigned is None:
            lr, anchor = None if callable(self.base) else self.base, None
        else:
            lr, anchor = self.assigned, self._anchor
        scales = {"lr_scale": self.scale, "lr_scale_anchor": self.assigned_scale}
        return {"lr": lr, "lr_anchor": anchor, **scales}

    def restored(self, saved: Mapping[str, Any]) -> Self:
        """These rates with the saved numbers. A schedule stays."""
        scale = _checks.non_negative("lr_scale", saved.get("lr_scale", 1.0))
        fresh = type(self)(self.base, self.own_rates, self.own_scales, scale)
        if saved["lr"] is None and saved["lr_anchor"] is None:
            return fresh
        lr = _checks.non_negative("lr", saved["lr"])
        if saved["lr_anchor"] is None:
            return fresh if callable(self.base) else fresh._replace(base=lr)
        anchor = _checks.non_negative("lr_anchor", saved["lr_anchor"])
        if (old_scale := old_formats.assigned_scale(lr, anchor, callable(self.base))) is not None:
            return fresh.with_scale(old_scale)
        return fresh._replace(
            base=self.base if callable(self.base) else anchor,
            assigned=lr,
            assigned_scale=_checks.positive("lr_scale_anchor", saved.get("lr_scale_anchor", 1.0)),
        )

    def __repr__(self) -> str:
        if not self.follows_schedule:
            return repr(self.lr(0))
        return repr(self.base) if self.scale == 1 else f"{self.scale:g} * {self.base!r}"
