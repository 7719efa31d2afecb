"""Snapshots of a solver. Its arrays span all parameters, and are kept in the first one's entry."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastoptim import _checks
from fastoptim._checkpoint.npy import storable
from fastoptim._core.quasi_newton import Solver
from fastoptim._core.tree import subject
from fastoptim._state.old_formats import VERSION
from fastoptim._types import Array
from fastoptim.optimizers import restore
from fastoptim.quasi_newton._weights import Weights


class Plan(NamedTuple):
    """A checked load. Nothing that the user holds changes until the copies are made."""

    copies: list[tuple[restore.Fill, Array]]
    step_count: int
    unmatched: restore.Unmatched


def digest_of_bounds(weights: Weights) -> int | None:
    solver = weights.solver
    return zlib.crc32(solver.upper.data, zlib.crc32(solver.lower.data)) if weights.bounded else None


def arrays_of(solver: Solver) -> dict[str, Array]:
    """Views of all that a resumed run needs."""
    arrays = {"progress": np.array([value for _, value in sorted(solver.progress.items())])}
    if (triangle := solver.triangle()) is not None:
        arrays["inverse_hessian"] = triangle
    for k, pair in enumerate(solver.pairs()):
        arrays[f"step_{k}"], arrays[f"change_{k}"] = pair
    return arrays


def fill(solver: Solver, saved: Mapping[str, Any], source: restore.Source) -> None:
    """Gives a new solver what `arrays_of` found. A shorter history keeps the newest pairs."""

    def copy(key: str, array: Array) -> None:
        if key not in saved:
            raise ValueError(f"it lacks {key!r}")
        check = partial(restore.require_like, live=array, what=repr(key), any_float=True)
        restore.filler(source(saved[key], check))(array)

    if (triangle := solver.triangle()) is not None:
        copy("inverse_hessian", triangle)
    for k in range(sum(key.startswith("step_") for key in saved)):
        step, change = solver.add_pair()
        copy(f"step_{k}", step)
        copy(f"change_{k}", change)
    names = sorted(solver.progress)
    copy("progress", values := np.empty(len(names)))
    solver.progress = dict(zip(names, values.tolist(), strict=True))


def snapshot(weights: Weights, header: Mapping[str, Any], with_weights: bool) -> dict[str, Any]:
    """With the weights, its arrays are views; without, they are copies."""
    if weights.solver.searching:
        raise RuntimeError("cannot save from inside loss_and_grads; save in the callback instead")
    state: dict[str, Any] = {name: {} for name in weights.tree.names}
    for key, array in arrays_of(weights.solver).items():
        state[min(state)][key] = array if with_weights else array.copy()
    for entry, array in zip(state.values(), weights.arrays, strict=True) if with_weights else ():
        entry["weights"] = storable(array)
    return {"version": VERSION, **header, "shapes": weights.shapes(), "state": state}


def prepare(
    new: Weights,
    header: Mapping[str, Any],
    saved: Any,
    source: restore.Source,
    strict: bool,
    with_weights: bool,
) -> Plan:
    """Checks a snapshot, and fills in the solver of `new`, which is not yet in use."""
    entries = saved.get("state") if isinstance(saved, Mapping) else None
    if not isinstance(entries, Mapping) or not all(
        isinstance(e, Mapping) for e in entries.values()
    ):
        raise ValueError("it is not a snapshot of an optimizer")
    if (version := _checks.integer("its format version", saved.get("version", 1), 1)) > VERSION:
        raise ValueError(f"it has format version {version}, and needs a newer fastoptim")
    kind, names = saved.get("optimizer"), new.tree.names
    if strict:
        if kind != header["optimizer"]:
            raise ValueError(f"it was saved by {kind} but this optimizer is {header['optimizer']}")
        restore.require_keys(entries, names, "parameter", "the state")
        for key, noun in ("settings", "setting"), ("shapes", "the shape of parameter"):
            _require_same(saved.get(key), {**header, "shapes": new.shapes()}[key], noun)

    copies, missing = [], [name for name in names if name not in entries]
    for name, array in zip(names, map(storable, new.arrays), strict=True):
        if with_weights and name in entries:
            check = partial(restore.require_like, live=array, what=subject("parameter", name))
            try:
                copies.append((restore.filler(source(entries[name].get("weights"), check)), array))
            except restore.MisfitError:
                if strict:
                    raise
                missing.append(name)
    step_count = 0
    if kind == header["optimizer"] and saved.get("shapes") == new.shapes() and not missing:
        fill(new.solver, entries[min(names)], source)
        step_count = _checks.integer("step_count", saved.get("step_count"), 0)
    used = set(names).difference(missing)
    return Plan(
        copies, step_count, restore.Unmatched(missing, [n for n in entries if n not in used])
    )


def _require_same(saved: Any, live: Mapping[str, Any], noun: str) -> None:
    for key, value in live.items():
        if (before := saved.get(key) if isinstance(saved, Mapping) else None) != value:
            how = "differs" if key == "bounds" else f"was {before} and is {value} here"
            raise ValueError(f"{noun} {key!r} {how}; pass strict=False to keep this optimizer's")
