"""When `params` is assigned: which old parameter each new one is, and where its rows were."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastoptim._core.tree import subject
from fastoptim._core.tree_step import TreeRecord, TreeStep
from fastoptim._types import Array

_UNCHANGED = "; nothing was changed"


class Origin(NamedTuple):
    """The old record, and for each new row its old one or -1. None if the rows are the same."""

    record: TreeRecord
    rows: Array | None


def origins(
    new: TreeStep, old: TreeStep | None, rows: Mapping[str, Any] | None
) -> list[Origin | None]:
    """An array is matched by its memory first, and else by a name that no known array claims."""
    if old is None:
        return [None] * len(new.records)
    if rows is not None and not isinstance(rows, Mapping):
        raise TypeError(f"rows must be {{name: index}}, where a lone array is named ''{_UNCHANGED}")
    by_memory = {_memory_of(record.array): record for record in old.records}
    known = [by_memory.pop(_memory_of(record.array), None) for record in new.records]
    unclaimed = {record.name: record for record in by_memory.values()}
    unused, found = dict(rows or {}), []
    # Since the last step, the user may have put other arrays in the old container.
    in_container: dict[str, Any] = {}
    with suppress(TypeError, ValueError):
        in_container.update(zip(old.tree.names, old.tree.leaves(old.params, ""), strict=True))
    for record, same in zip(new.records, known, strict=True):
        earlier = same or unclaimed.get(record.name)
        if earlier is not None:
            index = _index(record, earlier, unused.pop(record.name, None), in_container)
        found.append(earlier and Origin(earlier, index))
    for name in unused:
        raise ValueError(f"rows names {name!r}, which is not a parameter that stays{_UNCHANGED}")
    return found


def _memory_of(array: Array) -> Hashable:
    address = array.__array_interface__["data"][0]
    strides = tuple([s for s, n in zip(array.strides, array.shape, strict=True) if n > 1])
    return (address, array.shape, strides, array.dtype) if array.size else id(array)


def _index(
    record: TreeRecord, old: TreeRecord, given: Any, in_container: Mapping[str, Any]
) -> Array | None:
    array, parameter = record.array, subject("parameter", record.name)
    shape, before = array.shape, old.shape[:-1] if old.is_complex else old.shape
    if array.dtype != old.dtype:
        raise TypeError(f"{parameter} has dtype {array.dtype} but had {old.dtype}{_UNCHANGED}")
    remedy = "say where each row was with opt.assign(params, rows={name: index})"
    if given is None and shape == before:
        if _memory_of(array) != _memory_of(old.array) and np.shares_memory(array, old.array):
            raise ValueError(f"{parameter} is its old array, rearranged ({remedy}){_UNCHANGED}")
        return None
    changed = f"{parameter} has shape {shape} but had shape {before}"
    if not shape or len(shape) != len(before) or shape[1:] != before[1:]:
        raise ValueError(
            f"{changed}, and only axis 0 may change (to start it afresh, assign params without it "
            f"first){_UNCHANGED}"
        )
    if given is not None:
        return _checked_index(np.asarray(given), shape[0], before[0], parameter)
    height = before[0]
    if len(array) < height:
        raise ValueError(f"{changed} ({remedy}){_UNCHANGED}")
    # An array that was resized in place is its own old array.
    candidates: tuple[Any, Any] = (old.array, in_container.get(old.name))
    if array is not old.array and not any(
        getattr(a, "shape", None) == before and np.array_equal(a, array[:height], equal_nan=True)
        for a in candidates
    ):
        raise ValueError(f"{changed}, and does not begin with its old rows ({remedy}){_UNCHANGED}")
    return np.pad(np.arange(height), (0, len(array) - height), constant_values=-1)


def _checked_index(index: Array, height: int, old_height: int, parameter: str) -> Array:
    what = f"the index of {parameter}"
    if index.dtype == bool and index.shape == (old_height,):
        index = np.flatnonzero(index)
    if index.size and index.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, or a mask of the old rows{_UNCHANGED}")
    if index.shape != (height,):
        raise ValueError(f"{what} has shape {index.shape}, but there are {height} rows{_UNCHANGED}")
    if (bad := index[(index < -1) | (index >= old_height)]).size:
        raise IndexError(f"{what} has {bad[0]}, but there were {old_height} rows{_UNCHANGED}")
    return index.astype(np.int64)
