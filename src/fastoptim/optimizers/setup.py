"""Building all that follows from the parameters and groups, at first and when either changes."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from fastoptim._core.tree import subject
from fastoptim._core.tree_step import TreeStep
from fastoptim._state.slots import AVERAGE
from fastoptim._types import Array, ArrayTree
from fastoptim.optimizers import assignment, records
from fastoptim.optimizers.groups import Group, Grouping
from fastoptim.optimizers.hyperparameters import (
    GROUP_ONLY,
    Hyperparameters,
    Profile,
    right_keyword,
    why_fixed,
)
from fastoptim.optimizers.rates import Rates
from fastoptim.optimizers.spec import STEP_DEFAULTS, Spec

_USUAL = ((), 2, False, False)  # the profile of a real matrix that no group matches


class Setup(NamedTuple):
    tree_step: TreeStep
    grouping: Grouping
    hyperparameters: Hyperparameters
    rates: Rates


def build(
    spec: Spec,
    kind: str,
    params: ArrayTree,
    groups: Iterable[Group] | None,
    values: Mapping[str, Any],
    rates: Rates,
    earlier: Setup | None = None,
    *,
    grouping: Grouping | None = None,
    rows: Mapping[str, Any] | None = None,
    updated: Container[str] | None = None,
) -> Setup:
    """Checks everything, and changes nothing that it is given.

    Args:
        kind: The class's name.
        earlier: What to carry the state over from, by `rows` where they are given.
        grouping: What the groups have answered so far, if there is no `earlier`.
        updated: For a load or a copy, the parameters that its run has updated. The groups' answers
            then stand.
    """
    _refuse_torch_groups(params)
    tree_step = TreeStep(params)
    arrays = _arrays_by_name(tree_step)
    before = earlier.grouping if earlier else grouping or Grouping()
    grouping = before.applied(groups, arrays, ask_again=updated is None)
    earlier_groups = set(before.groups)
    kept = [group in earlier_groups for group in grouping.groups if "lr" in group.overrides]
    if not all(kept):
        rates = rates.for_new_group_rates(keeps_others=any(kept))
    for key in {key for group in grouping.groups for key in group.overrides}:
        if key in STEP_DEFAULTS:
            raise ValueError(f"{key} applies to a whole step, so a group cannot override it")
        if key not in values and key not in GROUP_ONLY:
            hint = right_keyword(key, [*GROUP_ONLY, *values])
            raise TypeError(f"a group sets {key!r}, which {kind} does not take; {hint}")

    def profile_key(name: str, a: Array) -> tuple[Any, ...]:
        is_bfloat16 = a.dtype.itemsize == 2 and spec.variant is not None
        return grouping.answers[name], spec.rank(a.ndim), a.dtype.kind == "c", is_bfloat16

    keys = [profile_key(*item) for item in arrays.items()]
    # The optimizer's own values come first, and are checked even if groups override them all.
    numbers = {key: n for n, key in enumerate(dict.fromkeys([_USUAL, *sorted(keys)]))}
    profiles = [Profile(grouping.overrides(key[0]), *key[1:]) for key in numbers]
    given = Hyperparameters.checked(spec, values, profiles)
    rates = rates.with_profiles([profile.overrides for profile in profiles])

    origins = assignment.origins(tree_step, earlier and earlier.tree_step, rows)
    slots = [config.state for config in given.configs]
    flags = [(profile.frozen, profile.replicas) for profile in profiles]
    for record, profile, origin in zip(tree_step.records, keys, origins, strict=True):
        record.profile = n = numbers[profile]
        parameter = subject("parameter", record.name)
        if problem := given.why_not_complex(n):
            raise TypeError(f"{parameter} is complex, and {problem}")
        record.frozen, record.replicas = flags[n]
        has_count = bool(origin and origin.record.count)
        is_updated = has_count if updated is None else record.name in updated
        record.has_rule_state = is_updated or not record.frozen
        record.slots = tuple(s for s in slots[n] if record.has_rule_state or s is AVERAGE)
        if not (earlier and origin and has_count and is_updated):
            continue
        config = earlier.hyperparameters.configs[origin.record.profile]
        if config.fixed_options != given.configs[n].fixed_options:
            raise ValueError(f"for {parameter}, {why_fixed(config)}; nothing was changed")
        if origin.record.slots != record.slots:
            raise ValueError(
                f"these groups would change the state that is kept for {parameter}, which has been "
                "updated (to start it afresh, assign params without it first); nothing was changed"
            )
    tree_step.ignore_frozen_gradients()
    step_count = earlier.tree_step.engine.step_count if earlier else 0
    records.give_state(tree_step.records, origins, step_count)
    return Setup(tree_step, grouping, given, rates)


def _refuse_torch_groups(params: ArrayTree) -> None:
    for item in params if isinstance(params, list | tuple) else ():
        is_group = isinstance(item, dict) and "params" in item
        if is_group and any(isinstance(value, int | float) for value in item.values()):
            raise TypeError(
                "params holds parameter groups as torch takes them. Pass only the arrays, and give "
                "some their own settings with groups=[fastoptim.Group(select, lr=...)]"
            )


def _arrays_by_name(tree_step: TreeStep) -> dict[str, Array]:
    if not tree_step.records:
        raise ValueError("params holds no array")
    again = tree_step.tree.leaves(tree_step.params, "parameter")
    if any(record.leaf is not a for record, a in zip(tree_step.records, again, strict=True)):
        raise TypeError(
            "params makes a new array at each look-up, so updates would be lost; "
            "copy it with dict(params)"
        )
    return {record.name: record.leaf for record in tree_step.records}
