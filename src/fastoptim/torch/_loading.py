"""Reading a state dict. Nothing here changes the optimizer."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastoptim._core.tree import subject
from fastoptim.torch import _averages, _fallback, _state
from fastoptim.torch._groups import (
    ALL_SPECS,
    EXTRAS,
    RULE_EXTRAS,
    Group,
    State,
    TorchSpec,
    given_extras,
    name_of,
)

if TYPE_CHECKING:
    from fastoptim.torch._adapter import Adapter

# DistributedDataParallel and torch.compile put these in the names of the model that they wrap.
_WRAPPERS = ("module", "_orig_mod")
_NOT_COPIED = {"params", *EXTRAS}


def matched(saved: list[Group], groups: list[Group]) -> tuple[list[Group], list[Any]]:
    """The groups to load, and the saved id of each of their parameters."""
    if len(saved) != len(groups):
        raise ValueError(
            "the state dict has a different number of parameter groups; nothing was loaded"
        )
    saved = _in_order_of(groups, saved)
    if [len(group["params"]) for group in saved] != [len(group["params"]) for group in groups]:
        raise ValueError(
            "the state dict has a parameter group that doesn't match the size of the optimizer's "
            "group; nothing was loaded"
        )
    loaded = []
    for theirs, ours in zip(saved, groups, strict=True):
        # An extra keyword at its default counts as not given, so it cannot turn ours off.
        group = {key: value for key, value in theirs.items() if key not in _NOT_COPIED}
        kept = {key: ours[key] for key in ("params", "param_names", *EXTRAS) if key in ours}
        kept |= {key: ours[key] for key in RULE_EXTRAS if key in ours and key not in theirs}
        if ours.get("rowwise"):
            kept["rowwise"] = True
        loaded.append(deepcopy(group) | kept | given_extras(theirs))
        if "state_dtype" in ours:  # The saved state is converted.
            loaded[-1]["state_dtype"] = ours["state_dtype"]
    return loaded, [i for group in saved for i in group["params"]]


def check_rule(
    spec: TorchSpec,
    groups: list[Group],
    states: dict[Any, State],
    own_keys: set[str],
    owner: str,
    is_torchs: bool,
) -> None:
    """Refuses the dict of another rule. `own_keys` are those of the optimizer's present groups."""
    # Dicts of older releases of torch lack some of the flags.
    needed = ["lr", *(name for name in spec.options if name not in {*spec.flags, *RULE_EXTRAS})]
    needed += ["weight_decay"] * (not is_torchs)
    signs = [f"groups have no {name!r}" for group in groups for name in needed if name not in group]
    foreign = {key for other in ALL_SPECS for key in other.elementwise} - {*spec.slots, "average"}
    found = foreign & set().union(*[s for s in states.values() if isinstance(s, dict)])
    signs += [f"state has {key!r}" for key in sorted(found)]
    if not is_torchs:  # torch's classes take each other's groups.
        foreign = {name for other in ALL_SPECS for name in other.options}
        foreign -= {*own_keys, *spec.rule_extras}
        signs += [f"groups have {name!r}" for group in groups for name in group if name in foreign]
    elif not _are_lambs(own_keys) and any(map(_are_lambs, groups)):
        signs.append("groups are LAMB's")
    if signs:
        raise ValueError(
            f"the state dict's {signs[0]}, so it is not that of {owner}; nothing was loaded"
        )


def _are_lambs(keys: Iterable[str]) -> bool:
    """LAMB's state has Adam's keys, so only its group tells them apart. Each of torch's classes
    with `betas` and `weight_decay` had `amsgrad` or `foreach` before it had `maximize`."""
    keys = set(keys)
    return keys >= {"betas", "weight_decay", "maximize"} and keys.isdisjoint({"amsgrad", "foreach"})


def copied_states(
    optimizer: "Adapter", groups: list[Group], ids: list[Any], saved: dict[Any, State]
) -> dict[Any, State]:
    """By parameter. `groups` have every hyperparameter."""
    spec, states, unclaimed = optimizer._spec, {}, dict(saved)
    position = -1
    for group in groups:
        config = _fallback.config_of(optimizer, group)
        copy_usual = config and _state.usual_copier(spec, config.config)
        for p in group["params"]:
            position += 1
            if not (state := unclaimed.pop(ids[position], None)):
                continue
            if not copy_usual:
                states[p] = _fallback.loaded(spec, group, p, state)
                continue
            name = partial(name_of, groups, position)
            states[p] = copy_usual(p, state) or _copied(optimizer, group, p, state, name)
    return states | unclaimed  # torch keeps entries that belong to no parameter


def _copied(
    optimizer: "Adapter", group: Group, p: Tensor, saved: State, name: Callable[[], str]
) -> State:
    spec = optimizer._spec
    config = spec.configure(group, p.ndim).config
    problem = _state.why_incomplete(spec, config, saved)
    if problem := problem or _state.why_unfit(spec, config, p, saved):
        raise ValueError(f"{subject('parameter', name())} {problem}; nothing was loaded")
    if _fallback.why_parameter(optimizer, group, p):
        return _fallback.loaded(spec, group, p, saved)
    state = _state.loaded(spec, config, p, saved)
    _averages.after_load(state, group)
    optimizer._after_load(p, saved, state)
    return state


def _in_order_of(groups: list[Group], saved: list[Group]) -> list[Group]:
    """The saved groups, with their ids in the order of the optimizer's names."""
    ours, theirs = _names(groups), _names(saved)
    places = [(g, i) for g, group in enumerate(saved) for i in group["params"]]
    # torch.distributed.checkpoint has matched by name already if the ids are names. It leaves
    # `param_names` in the saved order.
    if not ours or not theirs or any(isinstance(i, str) for _, i in places):
        return saved
    place_of = dict(zip(theirs, places, strict=True))
    moved = [a for a, b in zip(ours, theirs, strict=False) if a != b and a in place_of]
    if not moved:  # Renamed parameters match by position, as in torch.
        return saved
    if len(place_of) != len(theirs) or sorted(ours) != sorted(theirs):
        raise ValueError(
            f"the state dict has {moved[0]!r} at another position, and its names do not match the "
            "optimizer's one to one; nothing was loaded"
        )
    found = [[place_of[name] for name in _names([group])] for group in groups]
    # Hyperparameters follow groups that have moved whole, and otherwise stay by position.
    sources = [{source for source, _ in members} or {g} for g, members in enumerate(found)]
    order = [g for each in sources for g in each]
    if sorted(order) == list(range(len(saved))):
        saved = [saved[g] for g in order]
    return [saved[g] | {"params": [i for _, i in members]} for g, members in enumerate(found)]


def _names(groups: list[Group]) -> list[str]:
    """The parameters' names, or an empty list if any has none."""
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in groups):
        return []
    names = [str(name).split(".") for group in groups for name in group.get("param_names", ())]
    return [".".join(part for part in name if part not in _WRAPPERS) for name in names]
