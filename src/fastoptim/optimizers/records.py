"""The state in the NumPy classes' records: making it, carrying it over, and listing it."""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from fastoptim._core.records import CLOCK_KEY
from fastoptim._core.tree_step import TreeRecord
from fastoptim._state import buffers, narrow
from fastoptim._state.old_formats import AWAITS_WEIGHTS, take_in_weights
from fastoptim._state.slots import AVERAGE, Slot
from fastoptim._types import Array
from fastoptim.optimizers.assignment import Origin

ACCUMULATED = ("accumulated", "accumulated_ids", "accumulated_rows")

# From this many elements a parameter's state has a buffer of its own. It can then pass to a new
# record without a copy, and is freed with its parameter.
_OWN_BUFFER = 2**21

_SCALAR = np.empty(())


def give_state(
    records: Sequence[TreeRecord], origins: Sequence[Origin | None], step_count: int
) -> None:
    """Makes each record's slots, from those of its origin if it has one. That stays usable."""
    small = [record for record in records if record.weight.size < _OWN_BUFFER]
    packed = dict(zip(small, buffers.zeros_like([*map(_requests, small)]), strict=True))
    for record, origin in zip(records, origins, strict=True):
        digest = blake2b(record.name.encode(errors="surrogatepass"), digest_size=8).digest()
        record.rounding_key = int.from_bytes(digest, "little")
        if record not in packed and origin and _can_share(record, origin):
            record.state = {slot.name: origin.record.state[slot.name] for slot in record.slots}
        else:
            made = (
                packed[record] if record in packed else buffers.zeros_like([_requests(record)])[0]
            )
            record.state = {slot.name: a for slot, a in zip(record.slots, made, strict=True)}
            for slot in (slot for slot in record.slots if slot.initial):
                _start(record, slot)
        if origin:
            _carry_over(record, origin, step_count)


def _requests(record: TreeRecord) -> list[buffers.Request]:
    requests, precision = [], "float64" if record.precision.itemsize == 8 else "float32"
    for slot in record.slots:
        name, like = slot.dtype_name(precision), record.weight
        if slot.extent != "element" or name == "int8":
            like = np.broadcast_to(_SCALAR, slot.shape(record.shape))
        requests.append((like, narrow.DTYPES.get(name) or np.dtype(name)))
    return requests


def _start(record: TreeRecord, slot: Slot) -> None:
    """Gives a slot its first value."""
    array = record.state[slot.name]
    if isinstance(slot.initial, str):
        array[...] = record.weight
    else:
        array[...] = narrow.filled(slot.initial, record.shape, array.dtype)


def _can_share(record: TreeRecord, origin: Origin) -> bool:
    old = origin.record
    return origin.rows is None and (old.slots, old.weight.strides) == (
        record.slots,
        record.weight.strides,
    )


def _carry_over(record: TreeRecord, origin: Origin, step_count: int) -> None:
    old, index = origin
    if index is not None:
        take_in_weights(old)
    starts_fresh = index is not None and not (index >= 0).any()
    for slot in (slot for slot in record.slots if slot in old.slots and not starts_fresh):
        array, saved = record.state[slot.name], old.state[slot.name]
        if index is None or not slot.has_rows(len(record.shape)):
            if array is not saved:
                array[...] = saved
        elif slot.format == "int8":
            values = narrow.widened(array, record.shape)
            _take_rows(values, narrow.widened(saved, old.shape), index)
            array[...] = narrow.rounded(values, narrow.INT8)
        else:
            _take_rows(array, saved, index)
    if record.has_rule_state and not starts_fresh:
        record.count = old.count
        if AWAITS_WEIGHTS in old.state:
            record.state[AWAITS_WEIGHTS] = True

    if AVERAGE in record.slots and AVERAGE not in old.slots:
        record.average_steps = step_count  # It has had these weights so far.
    elif AVERAGE in record.slots and not starts_fresh:
        record.average_steps, record.last_ema = old.average_steps, old.last_ema
        if (until := old.state.get(CLOCK_KEY)) is not None:
            if isinstance(until, np.ndarray) and index is not None:
                until = _take_rows(np.full(len(index), old.average_steps, np.int64), until, index)
            record.state[CLOCK_KEY] = until

    dense, ids, values = old.sum.parts()
    if dense is not None and index is not None:
        dense = _take_rows(np.zeros(record.shape, dense.dtype), dense, index)
    if ids is not None and index is not None:
        ids, values = _moved_rows(ids, values, index)
    record.sum.set_parts(record, dense, ids, values)


def _take_rows(array: Array, old: Array, index: Array) -> Array:
    """Copies the old rows that `index` names, a piece at a time, and leaves the other rows."""
    height = 1 + 2**18 // (1 + array[:1].nbytes)
    # `take` is the quicker, but it would first copy all of an array with any other layout.
    take = partial(old.take, axis=0) if old.flags.c_contiguous else old.__getitem__
    for start in range(0, len(index), height):
        piece, rows = array[start : start + height], index[start : start + height]
        if (kept := rows >= 0).all():
            piece[...] = take(rows)
        else:
            piece[kept] = take(rows[kept])
    return array


def _moved_rows(ids: Array, values: Array, index: Array) -> tuple[Array, Array]:
    """A sparse gradient with new ids. An old row may have become several, or none."""
    order = np.argsort(index, kind="stable")
    first, last = np.searchsorted(index[order], [ids, ids + 1])
    source = np.repeat(np.arange(len(ids)), last - first)
    within = np.arange(len(source)) - np.searchsorted(source, source)
    return order[first[source] + within], values[source]


def entry(record: TreeRecord) -> dict[str, Any]:
    """A parameter's counts and state, as a snapshot has them. The arrays are not copies."""
    found: dict[str, Any] = {"count": record.count}
    for slot in record.slots:
        array = record.state[slot.name]
        found[slot.name] = float(array) if slot.extent == "tensor" else array
    if any(slot.format == "int8" for slot in record.slots):
        found["shape"] = list(record.shape)
    if AWAITS_WEIGHTS in record.state:
        found[AWAITS_WEIGHTS] = True
    if AVERAGE in record.slots:
        if record.average_steps != record.count:
            found["average_count"] = record.average_steps
        if CLOCK_KEY in record.state:
            found["averaged_until"] = record.state[CLOCK_KEY]
            if not np.isnan(record.last_ema):
                found["last_ema"] = record.last_ema
    pending = zip(ACCUMULATED, record.sum.parts(), strict=True)
    return found | {key: array for key, array in pending if array is not None}
