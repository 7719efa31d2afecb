"""What a snapshot says of a run's hyperparameters and schedules, and how two runs differ."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core.rates import is_built_in, value_at
from fastoptim._core.tree import subject
from fastoptim._state import old_formats
from fastoptim._types import Schedule
from fastoptim.optimizers.hyperparameters import Hyperparameters
from fastoptim.optimizers.rates import Rates

# Two schedules may agree now and part later, as after a common warm-up.
_STEPS_AHEAD = tuple(4**power for power in range(12))
_NOT_PLAIN = ("state_dtype", "all_reduce")


def described(
    hyperparameters: Hyperparameters, rates: Rates, membership: Mapping[str, int], k: int
) -> dict[str, Any]:
    """The rates, `schedule` and `groups` of a snapshot taken after `k` steps.

    `membership` has each parameter's profile, and each profile is saved as one group.
    """
    groups: list[dict[str, Any]] = []
    for g, values in enumerate(hyperparameters.by_profile):
        own = rates.own_rates[g]
        plain = {name: _plain(value) for name, value in values.items() if name not in _NOT_PLAIN}
        plain["state_dtype"] = _checks.state_dtype(values["state_dtype"])
        plain["lr"] = _sampled(own, k) if callable(own) else own
        plain["frozen"] = hyperparameters.profiles[g].frozen
        plain["lr_scale"] = rates.own_scales[g]
        groups.append({"parameters": [], "hyperparameters": plain})
    for name, g in sorted(membership.items()):
        groups[g]["parameters"].append(name)
    schedule = _sampled(rates.base, k) if callable(rates.base) else None
    return {**rates.saved(), "schedule": schedule, "groups": groups}


def _plain(value: Any) -> Any:
    """The value in the types of JSON, which has no infinity."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if value is None or isinstance(value, int | str):
        return value
    if getattr(value, "ndim", 0) or not hasattr(value, "__float__"):
        return [_plain(item) for item in value]
    return float(value) if math.isfinite(value) else str(float(value))


def _sampled(schedule: Schedule, k: int) -> dict[str, float]:
    """Rates by step. Only our own schedules are known to be safe to call for later steps."""
    rates = {}
    for ahead in (0, *_STEPS_AHEAD) if is_built_in(schedule) else (0,):
        # A schedule may end with its run, as a list does, and that must not stop a save.
        with contextlib.suppress(Exception):
            rates[str(k + ahead)] = value_at(schedule, k + ahead)
    return rates


def hyperparameters_by_name(saved: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    try:
        groups = saved.get("groups", ())
        return {name: dict(g["hyperparameters"]) for g in groups for name in g["parameters"]}
    except (LookupError, TypeError) as error:
        raise ValueError(f"its record of the hyperparameters is damaged ({error!r})") from error


def require_same(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Lists each way in which two runs of the same parameters were set up differently."""
    try:
        found = (_differences if "groups" in saved else old_formats.schedule_differences)(
            saved, live
        )
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"its record of the hyperparameters is damaged ({error!r})") from error
    if found:
        raise ValueError(
            f"the saved run had other settings: {'; '.join(found)}. Build the optimizer with "
            "those, or pass strict=False to keep its own"
        )


def _differences(saved: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    found: list[str] = []
    if saved["schedule"] is not None or live["schedule"] is not None:  # A number is restored.
        rates = (run["lr"] if run["schedule"] is None else run["schedule"] for run in (saved, live))
        found += _difference("lr", *rates)
    saved_group = {n: g for g, group in enumerate(saved["groups"]) for n in group["parameters"]}
    affected: dict[str, list[str]] = {}
    for group in live["groups"]:
        shared: dict[int, list[str]] = {}
        for name in group["parameters"]:
            shared.setdefault(saved_group[name], []).append(name)
        for g, names in shared.items():
            for key, before in saved["groups"][g]["hyperparameters"].items():
                if key == "state_dtype":  # Loading converts the state.
                    continue
                for text in _difference(key, before, group["hyperparameters"].get(key)):
                    affected.setdefault(text, []).extend(names)
    for text, names in affected.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        where = f" for {subject('parameter', names[0])}{others}"
        found.append(text + (where if len(names) < len(saved_group) else ""))
    return found


def _difference(key: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for step, rate in before.items():
            # The last digits of a cosine depend on the platform.
            if step in now and not math.isclose(rate, now[step], rel_tol=1e-9, abs_tol=1e-15):
                yield f"the lr schedule gave {rate!r} at step {step} and gives {now[step]!r} here"
                return
    elif before != now:
        yield f"{key} was {_shown(before)} and is {_shown(now)} here"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "a schedule"
    return repr(tuple(value) if isinstance(value, list) else value)
