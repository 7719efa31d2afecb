"""The arrays that the engine updates beside the parameters."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from fastoptim._fastoptim import TreeEngine
from fastoptim._types import Array
from fastoptim.optimizers import buffers, narrow
from fastoptim.optimizers.spec import AVERAGE, Config, Slot

MAX_COUNT = 2**53

_SCALAR = np.empty(())
_T = TypeVar("_T")


def _rounding_key(name: str) -> int:
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _request(slot: Slot, weights: Array) -> buffers.Request:
    if slot.format == "int8":
        length = narrow.stored_shape(weights.shape, narrow.INT8)
        return np.broadcast_to(_SCALAR, length), narrow.INT8
    if slot.format == "bfloat16":
        dtype = narrow.DTYPES[slot.format]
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
        self.engine = engine
        self._reader: int | None = None
        by_group = [config.state for config in configs]
        in_use = [[slot for slot in slots if slot] for slots in by_group]
        self.slots = [in_use[g] for g in groups]
        self.shapes = [weights.shape for weights in leaves]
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
                        array[...] = narrow.filled(slot.initial, leaves[i].shape, array.dtype)
            engine.bind_state(
                i, groups[i], _rounding_key(engine.tree.names[i]), made[:-1], made[-1]
            )
            self.arrays.append(arrays)

    def entries(self) -> dict[str, dict[str, Any]]:
        """Each parameter's counts and state, as a snapshot has them. The arrays are not copies."""
        entries = {}
        for i, name in enumerate(self.engine.tree.names):
            count, average_count, averaged_until = self.engine.progress(i)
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
