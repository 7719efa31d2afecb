"""Matching a snapshot to an optimizer's parameters and state, before anything is written."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastoptim import _checks
from fastoptim._checkpoint.archive import Fill
from fastoptim._checkpoint.npy import BFLOAT16_BITS, Header
from fastoptim._core.tree import Tree, subject
from fastoptim._types import Array
from fastoptim.optimizers import narrow
from fastoptim.optimizers.spec import AVERAGE, Slot
from fastoptim.optimizers.state import ACCUMULATED, MAX_COUNT, State

VERSION = 2

_FIRST_KEYS = ("optimizer", "step_count", "skipped_steps", "lr", "lr_anchor", "state")
_KEYS = {1: _FIRST_KEYS, 2: (*_FIRST_KEYS, "lr_scale", "lr_scale_anchor", "schedule", "groups")}
_AVERAGE_COUNTS = ("average_count", "averaged_until")

# Given what a snapshot holds in an array's place and a check of its header, prepares the copy.
Source: TypeAlias = Callable[[Any, Callable[[Header], None]], Fill]


class Unmatched(NamedTuple):
    """What a load did not find, and what it did not use: parameters, or entries as `"W/m"`."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _MisfitError(ValueError):
    """A sound array of another shape or dtype."""


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Whatever is wrong with a snapshot becomes one kind of error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {what}: {error}; nothing was changed") from error


def from_memory(value: Any, check: Callable[[Header], None]) -> Fill:
    saved = np.asarray(value)
    check(Header(saved.shape, False, saved.dtype))
    return partial(np.copyto, src=saved)


def upgraded(snapshot: Any, tree: Tree) -> dict[str, Any]:
    """Checks a snapshot's version and keys, and gives its parameters their present names."""
    saved = dict(_mapping(snapshot, "it"))
    version = saved.pop("version", 1)  # A state dict of format 1 has none.
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"it has format version {version}, and needs a newer fastoptim")
    if version not in range(1, VERSION + 1):
        raise ValueError(f"it has an unknown format version, {version!r}")
    require_keys(saved, _KEYS[version], "entry", "it")
    for key in ("step_count", "skipped_steps"):
        saved[key] = _checks.integer(key, saved[key], 0, MAX_COUNT)
    entries = _mapping(saved["state"], "the state")
    if version == 1:  # It named a namedtuple's fields by position.
        names = dict(zip(tree.positional_names, tree.names, strict=True))
        saved["state"] = {names.get(name, name): entry for name, entry in entries.items()}
    return saved


def updated(entries: Mapping[str, Any]) -> set[str]:
    """The names with a count. `Restore` refuses an entry that is not sound."""
    counts = {name: e.get("count") for name, e in entries.items() if isinstance(e, Mapping)}
    return {name for name, count in counts.items() if np.any(count)}


def require_keys(
    saved: Collection[str], wanted: Collection[str], noun: str, place: str, optional: Any = ()
) -> None:
    problems = [f"lacks {noun} {k!r}" for k in wanted if k not in saved and k not in optional][:3]
    extra = [key for key in saved if key not in wanted and key not in optional]
    problems += [f"has an unexpected {noun} {key!r}" for key in extra[:3]]
    if problems:
        raise ValueError(f"{place} {', '.join(problems)}")


def _mapping(value: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{place} should be a dict, not {type(value).__name__}")
    return value


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16 (as uint16)" if dtype == BFLOAT16_BITS else dtype.name


def _require_like(header: Header, live: Array, what: str) -> None:
    if header.shape != live.shape:
        shapes = f"shape {header.shape} but the optimizer's has shape {live.shape}"
        raise _MisfitError(f"{what} has {shapes}")
    if header.dtype != live.dtype and (native := header.dtype.newbyteorder("=")) != live.dtype:
        dtypes = f"dtype {_dtype_name(native)} but the optimizer's has {_dtype_name(live.dtype)}"
        raise _MisfitError(f"{what} has {dtypes}")


class Restore:
    """The checked copies and counts of one load. Only `apply` writes.

    Args:
        foreign_slots: The slots of the class that saved the snapshot, unless it is this one.
    """

    def __init__(
        self, state: State, source: Source, strict: bool, foreign_slots: Sequence[Slot] | None
    ) -> None:
        self._state, self._source, self._strict = state, source, strict
        self._foreign_slots = foreign_slots
        self._copies: list[tuple[Fill, Array]] = []
        self._progress: list[tuple[int, int, int, Any]] = []
        self._accumulated: list[tuple[int, Any, Any, Any]] = []
        self._restarted: list[tuple[int, Array]] = []
        self.unmatched = Unmatched([], [])
        self.same_parameters = True

    def match(self, entries: Mapping[str, Any], weights: Mapping[str, Array] | None) -> None:
        left_over = dict.fromkeys(entries)
        for i, name in enumerate(self._state.engine.tree.names):
            if name in entries and self._match(i, name, entries[name], weights and weights[name]):
                del left_over[name]
            else:
                self.unmatched.missing_keys.append(name)
                self.same_parameters = False
        self.unmatched.unexpected_keys.extend(left_over)
        self.same_parameters &= not left_over

    def apply(self, reals: Callable[[], list[Array]]) -> None:
        """`reals` gives the parameters, as the engine has them."""
        for fill, array in self._copies:
            fill(array)
        leaves = reals() if self._restarted else []
        for i, array in self._restarted:
            array[...] = leaves[i]
        for progress in self._progress:
            self._state.engine.set_progress(*progress)
        for accumulated in self._accumulated:
            self._state.engine.set_accumulated(*accumulated)

    def _match(self, i: int, name: str, entry: Any, weights: Any) -> bool:
        """Returns False if the entry belongs to a parameter of another shape or dtype."""
        parameter = subject("parameter", name)
        entry = dict(_mapping(entry, f"the state of {parameter}"))
        if weights is not None:
            if "weights" not in entry:
                raise ValueError(f"it lacks the weights of {parameter}")
            if not (fill := self._array(entry.pop("weights"), weights, parameter)):
                return False
            self._copies.append((fill, weights))

        takes_sums = self._foreign_slots is None and name not in self._state.frozen
        dense, ids, rows = self._sums(i, entry if takes_sums else {}, parameter)
        self._accumulated.append((i, dense, ids, rows))

        slots, arrays = self._state.slots[i], self._state.arrays[i]
        count = _checks.integer(f"the count of {parameter}", entry.pop("count", None), 0, MAX_COUNT)
        if not count:  # Format 1 has no scalar state until the first update.
            entry = {slot.name: slot.initial for slot in slots if slot.extent == "tensor"} | entry
        if self._strict:
            optional = _AVERAGE_COUNTS if AVERAGE.name in arrays else ()
            require_keys(entry, arrays, "entry", f"the state of {parameter}", optional)
        fills = {}
        for slot in slots:
            if slot.name in entry and self._means_the_same(slot):
                what = f"{slot.name!r} of {parameter}"
                if fill := self._slot(i, slot, entry, what):
                    fills[slot.name] = fill

        # A rule's state and count go together: a first moment without the second gives wild steps.
        kept = self._state.engine.progress(i)
        rule_slots = [slot for slot in slots if slot is not AVERAGE]
        fits = [slot.name in fills for slot in rule_slots]
        whole = all(slot.when or slot.name in fills for slot in rule_slots)
        needs_none = self._foreign_slots is None and name not in self._state.stateless
        if whole and (any(fits) if fits else needs_none):
            new_count = count
        else:
            new_count, fills = kept[0], {k: f for k, f in fills.items() if k == AVERAGE.name}
        if AVERAGE.name in fills:
            averaged = self._average_counts(entry, count, arrays[AVERAGE.name], parameter)
        else:
            averaged = kept[1:] if weights is None else (0, 0)
        self._progress.append((i, new_count, *averaged))
        self._copies += [(fill, arrays[key]) for key, fill in fills.items()]

        if weights is not None:  # An old iterate or average would bring the old weights back.
            copies = (s.name for s in slots if s.initial == "weights" or s is AVERAGE)
            self._restarted += [(i, arrays[key]) for key in copies if key not in fills]

        if not self._strict:
            for keys, found in zip(self.unmatched, (arrays, entry), strict=True):
                unused = (key for key in found if key not in fills and key not in _AVERAGE_COUNTS)
                keys.extend(f"{name}/{key}" if name else key for key in unused)
        return True

    def _sums(self, i: int, entry: dict[str, Any], parameter: str) -> list[Array | None]:
        """Takes the pending micro-batches out of the entry: a dense sum, row ids and rows."""
        shape, dtype = self._state.shapes[i], self._state.precisions[i]

        def read(key: str, shape: tuple[int, ...] | None, dtype: Any) -> Array:
            def check(header: Header) -> None:
                wanted = (math.prod(header.shape),) if shape is None else shape
                like = np.broadcast_to(np.empty((), dtype), wanted)
                _require_like(header, like, f"{key!r} of {parameter}")

            return self._read(entry[key], check)

        dense_key, ids_key, rows_key = ACCUMULATED
        dense = ids = rows = None
        try:
            if dense_key in entry:
                dense = read(dense_key, shape, dtype)
            if ids_key in entry and rows_key in entry and shape:
                ids = read(ids_key, None, np.int64)
                rows = read(rows_key, ids.shape + shape[1:], dtype)
                if ((ids < 0) | (ids >= shape[0])).any():
                    raise _MisfitError(f"{ids_key!r} of {parameter} lies outside its rows")
        except _MisfitError:
            if self._strict:
                raise
            return [None, None, None]
        for key, array in zip(ACCUMULATED, (dense, ids, rows), strict=True):
            if array is not None:
                del entry[key]
        return [dense, ids, rows]

    def _means_the_same(self, slot: Slot) -> bool:
        """Rules reuse letters, as in Adam's `v` and Momentum's. torch's keys tell them apart."""
        return self._foreign_slots is None or any(
            (slot.name, slot.torch_key) == (other.name, other.torch_key)
            for other in (*self._foreign_slots, AVERAGE)
        )

    def _slot(self, i: int, slot: Slot, entry: Mapping[str, Any], what: str) -> Fill | None:
        value, live = entry[slot.name], self._state.arrays[i][slot.name]
        if slot.extent != "tensor":
            try:
                return self._source(value, lambda header: _require_like(header, live, what))
            except _MisfitError:
                return self._converted(i, slot, entry) or self._array(value, live, what)
        number = _checks.number(what, value)
        if not math.isfinite(number):
            raise ValueError(f"{what} is not finite")
        return lambda array: array.fill(number)

    def _converted(self, i: int, slot: Slot, entry: Mapping[str, Any]) -> Fill | None:
        """For state of another `state_dtype`. It is converted now, since that takes memory."""
        shape, dtype = self._state.shapes[i], self._state.arrays[i][slot.name].dtype

        def check(header: Header) -> None:
            fits = header.shape == narrow.stored_shape(shape, header.dtype)
            if not (fits and narrow.can_convert(header.dtype.newbyteorder("="), dtype)):
                raise _MisfitError

        if slot is AVERAGE or slot.extent != "element":
            return None
        means = (s.name for s in self._state.slots[i] if s.torch_key == slot.mean)
        try:
            saved = self._read(entry[slot.name], check)
            mean = next((self._read(entry[name], check) for name in means if name in entry), None)
        except _MisfitError:
            return None
        return partial(np.copyto, src=narrow.converted(saved, shape, dtype, mean))

    def _read(self, value: Any, check: Callable[[Header], None]) -> Array:
        """A copy of a saved array in native byte order, if `check` accepts its header."""
        headers: list[Header] = []

        def check_and_keep(header: Header) -> None:
            check(header)
            headers.append(header)

        fill = self._source(value, check_and_keep)
        fill(array := np.empty(headers[0].shape, headers[0].dtype.newbyteorder("=")))
        return array

    def _array(self, value: Any, live: Array, what: str) -> Fill | None:
        try:
            return self._source(value, lambda header: _require_like(header, live, what))
        except _MisfitError:
            if self._strict:
                raise
            return None

    def _average_counts(
        self, entry: Mapping[str, Any], count: int, average: Array, parameter: str
    ) -> tuple[int, Any]:
        total = entry.get("average_count", count)
        total = _checks.integer(f"'average_count' of {parameter}", total, 0, MAX_COUNT)
        until, what = entry.get("averaged_until", total), f"'averaged_until' of {parameter}"
        if isinstance(until, int):
            return total, _checks.integer(what, until, 0, total)
        rows = np.empty(average.shape[:1], np.int64)
        self._source(until, lambda header: _require_like(header, rows, what))(rows)
        if ((rows < 0) | (rows > total)).any():
            raise ValueError(f"{what} lies outside 0 to its count")
        return total, rows
