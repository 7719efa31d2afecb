"""The state behind `ema=`.

A group's "ema_steps" counts its steps. A parameter's "average" is brought up to date only when it
has a gradient, and "average_until" is the count at which it last was: one number, or one for each
row once it has had a sparse gradient. The steps put off are those of the group's "last_ema".
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastoptim._core.tree import subject
from fastoptim.torch import _private, _shards, _state
from fastoptim.torch._groups import Group, State, TorchSpec, name_of
from fastoptim.torch._tensors import FULL_PRECISION, as_plain, why_unwritable


def steps_of(group: Group) -> int | None:
    """None if the group has no average."""
    return None if group["ema"] is None else group.get("ema_steps", 0)


def has_changed(group: Group) -> bool:
    return bool(group.get("last_ema", group["ema"]) != group["ema"])


def restore_count(state: State, group: Group) -> None:
    """torch's own load casts "average_until" to the parameter's dtype, which may round it up."""
    until = state.get("average_until")
    if isinstance(until, Tensor) and until.is_floating_point():
        state["average_until"] = until.long().clamp_(max=group.get("ema_steps", 0))


def operands(p: Tensor, state: State, by_rows: bool = False) -> tuple[Tensor, Tensor]:
    """Completes `state`. Until a parameter's first gradient, its average is its weights."""
    average, until = state.get("average"), state.get("average_until")
    if average is None or until is None:
        average, until = p.to(FULL_PRECISION[p.dtype], copy=True), torch.tensor(0, device="cpu")
    if by_rows and not until.ndim:
        until = until.expand(len(p))
    state["average"] = average = average.to(FULL_PRECISION[p.dtype])
    state["average_until"] = until = until.to(torch.int64).contiguous()
    return as_plain(average), until


def jobs(
    spec: TorchSpec, groups: list[Group], states: Mapping[Any, State], waiting_only: bool = False
) -> list[Any]:
    """What `ListAveraged` needs for each average, or for each that has put steps off."""
    if all(group["ema"] is None for group in groups):
        raise RuntimeError("averaged() needs an optimizer or a group with ema=")
    found = []
    members = ((group, p) for group in groups for p in group["params"])
    for position, (group, p) in enumerate(members):
        state, steps = states.get(p, {}), steps_of(group)
        if steps is None or "average" not in state:
            continue
        if waiting_only and not (state["average_until"] < steps).any():
            continue
        weight, name = _private.local_of(p), name_of(groups, position)
        config = spec.configure(group | {"ema": group.get("last_ema", group["ema"])}, p.ndim)
        if problem := why_unwritable(weight) or _state.why_unfit(spec, config, p, state):
            raise ValueError(f"{subject('parameter', name)} {problem}")
        weight = weight.detach()
        if waiting_only:  # It writes the state, so a converted copy would not do.
            operands(p.detach(), state)
        average = operands(weight, _shards.local_state(state))
        settings = config.settings(0.0)
        to_restore = name, p, _private.local_getter(p), weight
        found.append((*to_restore, settings, as_plain(weight), steps, *average))
    return found
