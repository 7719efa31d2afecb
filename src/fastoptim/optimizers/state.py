"""The arrays that the engine updates beside the parameters, and their move to a new engine."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastoptim._core.engine import TreeEngine
from fastoptim._core.tree import subject
from fastoptim._types import Array
from fastoptim.optimizers import buffers, narrow
from fastoptim.optimizers.spec import AVERAGE, Slot

MAX_COUNT = 2**53
ACCUMULATED = ("accumulated", "accumulated_ids", "accumulated_rows")

# From this many elements a parameter's state has a buffer of its own. It can then pass to a new
# engine without a copy, and is freed with its parameter.
_OWN_BUFFER = 2**21

_SCALAR = np.empty(())
_T = TypeVar("_T")


class Parameter(NamedTuple):
    """What the state of one parameter depends on.

    Attributes:
        reals: The array, or its pairs of reals if it is complex.
        slots: The rule's, then the average, with None for those not in use. None for no state.
    """

    array: Array
    reals: Array
    group: int
    frozen: bool
    slots: tuple[Slot | None, ...] | None


def _rounding_key(name: str) -> int:
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def full_precision(reals: Array) -> np.dtype[Any]:
    return np.dtype(np.float64 if reals.itemsize == 8 else np.float32)


def _request(slot: Slot, weights: Array) -> buffers.Request:
    if slot.format in narrow.DTYPES:
        dtype = narrow.DTYPES[slot.format]
    else:
        dtype = np.dtype(np.float64) if slot.format == "float64" else full_precision(weights)
    if slot.extent == "element" and slot.format != "int8":
        return weights, dtype
    return np.broadcast_to(_SCALAR, narrow.stored_shape(slot.shape(weights.shape), dtype)), dtype


def _rows(array: Array) -> Any:
    """An index for as many rows as this array has."""
    return slice(len(array)) if array.ndim else ...


class State:
    """Each parameter's slots and their arrays, in the order of the engine's tree."""

    def __init__(
        self, engine: TreeEngine, parameters: Sequence[Parameter], earlier: "State | None"
    ) -> None:
        """It takes over what `earlier` has under the same names, and leaves that usable."""
        self.engine, names = engine, engine.tree.names
        self._reader: int | None = None
        self._index = {name: i for i, name in enumerate(names)}
        self._kinds = [(p.array.shape, p.array.dtype, p.reals.strides) for p in parameters]
        self.groups = {name: p.group for name, p in zip(names, parameters, strict=True)}
        self.frozen = {name for name, p in zip(names, parameters, strict=True) if p.frozen}
        self.stateless = {n for n, p in zip(names, parameters, strict=True) if p.slots is None}
        self.slots = [[slot for slot in p.slots or () if slot] for p in parameters]
        self.shapes = [p.reals.shape for p in parameters]
        self.precisions = [full_precision(p.reals) for p in parameters]
        self.arrays: list[dict[str, Array]] = []

        sources = [self._source(i, earlier) if earlier else None for i in range(len(names))]
        small = [p for p in parameters if p.reals.size < _OWN_BUFFER]
        packed = iter(buffers.zeros_like([self._requests(p) for p in small]))
        for i, (p, j) in enumerate(zip(parameters, sources, strict=True)):
            shared = False
            if p.reals.size < _OWN_BUFFER:
                made = next(packed)
            elif earlier and j is not None and earlier._kinds[j] == self._kinds[i]:
                made = [slot and earlier.arrays[j][slot.name] for slot in p.slots or ()]
                shared = True
            else:
                made = buffers.zeros_like([self._requests(p)])[0]
            pairs = zip(p.slots or (), made, strict=True)
            self.arrays.append({slot.name: a for slot, a in pairs if slot and a is not None})
            if p.slots is not None:
                engine.bind_state(i, _rounding_key(names[i]), made[:-1], made[-1])
            if not shared:
                self._initialize(i, p.reals)
            if earlier and j is not None:
                self._carry_over(i, p, earlier, j, copy=not shared)
            elif earlier and names[i] in earlier._index:
                # It has stood still so far, and its average is that of a run without gradients.
                engine.set_progress(i, 0, earlier.engine.step_count, 0)
            if earlier and names[i] in earlier._index and not p.frozen:
                self._carry_accumulated(i, earlier, earlier._index[names[i]])

    @staticmethod
    def _requests(p: Parameter) -> list[buffers.Request | None]:
        return [slot and _request(slot, p.reals) for slot in p.slots or ()]

    def _initialize(self, i: int, weights: Array) -> None:
        for slot in self.slots[i]:
            array = self.arrays[i][slot.name]
            if isinstance(slot.initial, str):
                array[...] = weights
            elif slot.initial:
                array[...] = narrow.filled(slot.initial, weights.shape, array.dtype)

    def _source(self, i: int, earlier: "State") -> int | None:
        """The index of the earlier parameter whose state this one takes."""
        name = self.engine.tree.names[i]
        if (j := earlier._index.get(name)) is None:
            return None
        (shape, dtype, _), (before, dtype_before, _) = self._kinds[i], earlier._kinds[j]
        parameter, unchanged = subject("parameter", name), "; nothing was changed"
        if dtype != dtype_before:
            raise TypeError(f"{parameter} has dtype {dtype} but had {dtype_before}{unchanged}")
        if len(shape) != len(before) or shape[1:] != before[1:] or shape < before:
            raise ValueError(
                f"{parameter} has shape {shape} but had shape {before}, and may only grow along "
                f"axis 0 (to start it afresh, assign params without it first){unchanged}"
            )
        if name in self.stateless or name in earlier.stateless:
            return None
        if self.slots[i] == earlier.slots[j]:
            return j
        if earlier.engine.progress(j)[0]:
            raise ValueError(
                f"these groups would change the state that is kept for {parameter}, which has "
                f"been updated (to start it afresh, assign params without it first){unchanged}"
            )
        return None

    def _carry_over(self, i: int, p: Parameter, earlier: "State", j: int, copy: bool) -> None:
        grew = self.shapes[i] != earlier.shapes[j]
        for slot in self.slots[i] if copy else ():
            array, old = self.arrays[i][slot.name], earlier.arrays[j][slot.name]
            if grew and slot is AVERAGE:
                array[len(old) :] = p.reals[len(old) :]
            if grew and slot.format == "int8":
                values = narrow.widened(array, self.shapes[i])
                values[: earlier.shapes[j][0]] = narrow.widened(old, earlier.shapes[j])
                old = narrow.rounded(values, narrow.INT8)
            array[_rows(old)] = old
        count, average_count, until = earlier.engine.progress(j)
        if isinstance(until, np.ndarray):
            until = np.pad(until, (0, len(p.reals) - len(until)), constant_values=average_count)
        self.engine.set_progress(i, count, average_count, until)

    def _carry_accumulated(self, i: int, earlier: "State", j: int) -> None:
        dense, ids, rows = earlier.engine.accumulated(j)
        if dense is not None and dense.shape != self.shapes[i]:
            dense, old = np.zeros(self.shapes[i], dense.dtype), dense
            dense[: len(old)] = old
        self.engine.set_accumulated(i, dense, ids, rows)

    def updated(self) -> set[str]:
        return {name for name, i in self._index.items() if self.engine.progress(i)[0]}

    def entries(self) -> dict[str, dict[str, Any]]:
        """Each parameter's counts and state, as a snapshot has them. The arrays are not copies."""
        entries: dict[str, dict[str, Any]] = {}
        for i, name in enumerate(self.engine.tree.names):
            count, average_count, averaged_until = self.engine.progress(i)
            if name in self.frozen and not count:
                entries[name] = {"count": 0}
                continue
            entry: dict[str, Any] = {"count": count, **self.arrays[i]}
            for slot in self.slots[i]:
                if slot.extent == "tensor":
                    entry[slot.name] = float(entry[slot.name])
            if AVERAGE.name in entry:
                if average_count != count:
                    entry["average_count"] = average_count
                if np.count_nonzero(averaged_until != average_count):
                    entry["averaged_until"] = averaged_until
            pending = zip(ACCUMULATED, self.engine.accumulated(i), strict=True)
            entries[name] = entry | {key: array for key, array in pending if array is not None}
        return entries

    def locked(self, action: Callable[[], _T], only_reads: bool = False) -> _T:
        """Runs `action` under the step lock. One that only reads may run inside another.

        So a signal handler can save while the code that it interrupts is saving too.
        """
        thread = get_ident()
        if only_reads and self._reader == thread:
            return action()
        with self.engine:
            try:
                self._reader = thread
                return action()
            finally:
                self._reader = None
