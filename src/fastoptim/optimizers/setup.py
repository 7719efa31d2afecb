"""Building all that follows from the parameters and groups, at first and when either changes."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from fastoptim._core.engine import TreeEngine
from fastoptim._core.tree import subject
from fastoptim._types import Array, ArrayTree
from fastoptim.optimizers.groups import Group, Grouping
from fastoptim.optimizers.hyperparameters import GROUP_ONLY, Combination, Hyperparameters
from fastoptim.optimizers.rates import Rates
from fastoptim.optimizers.spec import STEP_DEFAULTS, Spec
from fastoptim.optimizers.state import Parameter, State


class Setup(NamedTuple):
    params: ArrayTree
    grouping: Grouping
    hyperparameters: Hyperparameters
    rates: Rates
    state: State


def build(
    spec: Spec,
    kind: str,
    params: ArrayTree,
    groups: Iterable[Group] | None,
    values: Mapping[str, Any],
    rates: Rates,
    grouping: Grouping,
    earlier: State | None = None,
    with_state: Container[str] | None = None,
) -> Setup:
    """Checks everything, and changes nothing that it is given.

    Args:
        kind: The class's name.
        grouping: What the groups have answered so far.
        earlier: The state to carry over by name.
        with_state: The frozen parameters that need state. By default, those that have been updated.
    """
    engine = TreeEngine(params)
    arrays = _arrays_by_name(engine, params)
    earlier_groups, grouping = grouping.groups, grouping.applied(groups, arrays)
    kept = [group in earlier_groups for group in grouping.groups if "lr" in group.overrides]
    if not all(kept):
        rates = rates.for_new_group_rates(keeps_others=any(kept))
    for key in {key for group in grouping.groups for key in group.overrides}:
        if key in STEP_DEFAULTS:
            raise ValueError(f"{key} applies to a whole step, so a group cannot override it")
        if key not in values and key not in GROUP_ONLY:
            raise TypeError(f"a group sets {key!r}, which {kind} does not take")
    keys = [
        (grouping.matching(n), spec.rank(a.ndim), a.dtype.kind == "c") for n, a in arrays.items()
    ]
    # The optimizer's own values come first, and are checked even if groups override them all.
    numbers = {key: g for g, key in enumerate(dict.fromkeys([((), 2, False), *keys]))}
    combinations = [Combination(grouping.overrides(key[0]), *key[1:]) for key in numbers]
    hyperparameters = Hyperparameters(spec, values, combinations)
    rates = rates.with_groups([combination.overrides for combination in combinations])

    if with_state is None:
        with_state = earlier.updated() if earlier else ()
    slots = [config.state for config in hyperparameters.configs]
    parameters = []
    for (name, array), reals, g in zip(
        arrays.items(), engine.parameters(params), map(numbers.__getitem__, keys), strict=True
    ):
        if problem := hyperparameters.why_not_complex(g):
            raise TypeError(f"{subject('parameter', name)} is complex, and {problem}")
        frozen = hyperparameters.frozen[g]
        needed = slots[g] if not frozen or name in with_state else None
        parameters.append(Parameter(array, reals, g, frozen, needed))
    engine.set_groups(
        [parameter.group for parameter in parameters],
        hyperparameters.frozen,
        hyperparameters.replicas,
    )
    return Setup(params, grouping, hyperparameters, rates, State(engine, parameters, earlier))


def _arrays_by_name(engine: TreeEngine, params: ArrayTree) -> dict[str, Array]:
    leaves, again = (engine.tree.leaves(params, "parameter") for _ in range(2))
    if not leaves:
        raise ValueError("params holds no array")
    if any(a is not b for a, b in zip(leaves, again, strict=True)):
        raise TypeError(
            "params makes a new array at each look-up, so updates would be lost; "
            "copy it with dict(params)"
        )
    return dict(zip(engine.tree.names, leaves, strict=True))
