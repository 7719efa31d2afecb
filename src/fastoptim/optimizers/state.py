"""The arrays that the engine updates beside the parameters."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from fastoptim._checkpoint.npy import BFLOAT16_BITS
from fastoptim._fastoptim import TreeEngine
from fastoptim._types import Array
from fastoptim.optimizers import buffers
from fastoptim.optimizers.spec import AVERAGE, Config, Slot

MAX_COUNT = 2**53

_SCALAR = np.empty(())
_T = TypeVar("_T")


def _rounding_key(name: str) -> int:
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _nearest_bfloat16(x: float) -> int:
    bits = int(np.float32(x).view(np.uint32))
    return min((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7F7F)


def _request(slot: Slot, weights: Array) -> buffers.Request:
    if slot.format == "bfloat16":
        dtype: np.dtype[Any] = BFLOAT16_BITS
    else:
        dtype = np.dtype(np.float64 if slot.format == "float64" or weights.itemsize == 8 else "f")
    return weights if slot.extent == "element" else _SCALAR, dtype


class State:
    """Each parameter's slots and their arrays, in the order of the engine's tree."""

    def __init__(
        self,
        engine: TreeEngine,
        leaves: Sequence[Array],
        groups: Sequence[int],
        configs: Sequence[Config],
    ) -> None:
        self._engine = engine
        self._reader: int | None = None
        by_group = [config.state for config in configs]
        in_use = [[slot for slot in slots if slot] for slots in by_group]
        self.slots = [in_use[g] for g in groups]
        self.arrays: list[dict[str, Array]] = []
        requests = [
            [slot and _request(slot, weights) for slot in by_group[g]]
            for weights, g in zip(leaves, groups, strict=True)
        ]
        for i, made in enumerate(buffers.zeros_like(requests)):
            arrays = {}
            for slot, array in zip(by_group[groups[i]], made, strict=True):
                if slot and array is not None:
                    arrays[slot.name] = array
                    if isinstance(slot.initial, str):
                        array[...] = leaves[i]
                    elif slot.initial:
                        narrow = slot.format == "bfloat16"
                        array.fill(_nearest_bfloat16(slot.initial) if narrow else slot.initial)
            *slots, average = made
            slots = [
                a
                for a, s in zip(slots, by_group[groups[i]], strict=False)
                if not s or s.extent == "element"
            ]
            engine.adopt(i, groups[i], _rounding_key(engine.tree.names[i]), slots, average)
            self.arrays.append(arrays)

    def entries(self) -> dict[str, dict[str, Any]]:
        """Each parameter's counts and state, as a snapshot has them. The arrays are not copies."""
        entries = {}
        for i, name in enumerate(self._engine.tree.names):
            count, running, averaged_until = self._engine.progress(i)
            average_count, averaged_until = (
                count,
                count if averaged_until is None else averaged_until,
            )
            if running is not None:
                self.arrays[i]["running"][...] = running
            entry: dict[str, Any] = {"count": count, **self.arrays[i]}
            for slot in self.slots[i]:
                if slot.extent == "tensor":
                    entry[slot.name] = float(entry[slot.name])
            if AVERAGE.name in entry:
                if average_count != count:
                    entry["average_count"] = average_count
                if np.count_nonzero(averaged_until != average_count):
                    entry["averaged_until"] = averaged_until
            entries[name] = entry
        return entries

    def progress(self, i: int) -> Any:
        count, _, until = self._engine.progress(i)
        return count, count, count if until is None else until

    def set_progress(self, i: int, count: int, _: int, until: Any) -> None:
        running = float(self.arrays[i]["running"]) if "running" in self.arrays[i] else None
        self._engine.set_progress(i, count, running, until if np.ndim(until) else None)

    def locked(self, action: Callable[[], _T], only_reads: bool = False) -> _T:
        """Runs `action` under the step lock. One that only reads may run inside another.

        So a signal handler can save while the code that it interrupts is saving too.
        """
        thread = get_ident()
        if only_reads and self._reader == thread:
            return action()
        with self._engine:
            try:
                self._reader = thread
                return action()
            finally:
                self._reader = None

    def write_average(self, i: int, weights: Array, beta: float) -> None:
        """Replaces parameter i's weights by their average, if it has had an update."""
        count, _, until = self._engine.progress(i)
        if not count:
            return
        average = self.arrays[i]["average"]
        weights = np.asarray(weights)
        if until is None:
            weights[...] = average
            return
        # While a row rested, its average closed in on its weights.
        lag = beta ** (count - until) * (1 - beta**until) / (1 - beta**count)
        lag = lag.astype(average.dtype).reshape(-1, *[1] * (weights.ndim - 1))
        weights[...] = np.where(lag == 1, average, weights + lag * (average - weights))
