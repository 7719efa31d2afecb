"""The state of an optimizer's parameters: its arrays, its counts, and snapshots of them."""

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, Self

import numpy as np

from fastoptim import _checks
from fastoptim._fastoptim import TreeEngine, subject
from fastoptim._types import Array
from fastoptim.optimizers import buffers
from fastoptim.optimizers.spec import Config

MAX_COUNT = 2**53
BFLOAT16_BITS = np.dtype(np.uint16)


class StateLayout(NamedTuple):
    slots: tuple[str | None, ...]
    initial: Any
    narrow: bool
    averaged: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        slots = [s for s in config.slots if not s or s.extent == "element"]
        names = tuple(s.name if s else None for s in slots)
        initial = slots[0].initial if slots[0] else 0.0
        return cls(names, initial, bool(config.state_dtype), config.ema is not None)


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16 (as uint16)" if dtype == BFLOAT16_BITS else dtype.name


def require_same_keys(saved: Any, live: Mapping[str, Any], noun: str, place: str) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{place} should be a dict, not {type(saved).__name__}")
    problems = [f"lacks {noun} {key!r}" for key in live if key not in saved][:3]
    problems += [f"has an unexpected {noun} {key!r}" for key in saved if key not in live][:3]
    if problems:
        raise ValueError(f"{place} {', '.join(problems)}")


def require_like(shape: tuple[int, ...], dtype: np.dtype[Any], live: Array, what: str) -> None:
    if shape != live.shape:
        raise ValueError(f"{what} has shape {shape} but the optimizer's has shape {live.shape}")
    if (native := dtype.newbyteorder("=")) != live.dtype:
        raise ValueError(
            f"{what} has dtype {dtype_name(native)} but the optimizer's has "
            f"{dtype_name(live.dtype)}"
        )


def _rounding_key(name: str) -> int:
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _nearest_bfloat16(x: float) -> int:
    bits = int(np.float32(x).view(np.uint32))
    return min((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7F7F)


def _requests(leaf: Array, layout: StateLayout, slot_count: int) -> list[buffers.Request | None]:
    full = np.dtype(np.float64 if leaf.dtype == np.float64 else np.float32)
    slots = [*layout.slots, *[None] * (slot_count - len(layout.slots))]
    state = [(leaf, BFLOAT16_BITS if layout.narrow else full) if slot else None for slot in slots]
    return [*state, (leaf, full) if layout.averaged else None]


class State:
    """Owns the arrays that the engine updates beside the parameters."""

    def __init__(
        self,
        engine: TreeEngine,
        leaves: Sequence[Array],
        groups: Sequence[int],
        layouts: Sequence[StateLayout],
    ) -> None:
        self._engine = engine
        self._arrays: dict[str, dict[str, Array]] = {}
        slot_count = max(len(layout.slots) for layout in layouts)
        wanted = [_requests(p, layouts[g], slot_count) for p, g in zip(leaves, groups, strict=True)]
        made = zip(*buffers.zeros_like(list(zip(*wanted, strict=True))), strict=True)
        for i, (name, (*slots, average)) in enumerate(zip(engine.tree.names, made, strict=True)):
            layout = layouts[groups[i]]
            engine.adopt(i, groups[i], _rounding_key(name), slots, average)
            arrays = {
                k: a for k, a in zip(layout.slots, slots, strict=False) if k and a is not None
            }
            for array in arrays.values() if layout.initial else ():
                array.fill(_nearest_bfloat16(layout.initial) if layout.narrow else layout.initial)
            self._arrays[name] = arrays if average is None else arrays | {"average": average}

    def live(self) -> dict[str, dict[str, Any]]:
        """Each parameter's count and state. The arrays are not copies."""
        entries = {}
        for i, (name, arrays) in enumerate(self._arrays.items()):
            count, running, averaged_until = self._engine.progress(i)
            entry: dict[str, Any] = {"count": count, **arrays}
            if running is not None:
                entry["running"] = running
            if averaged_until is not None and (averaged_until != count).any():
                entry["averaged_until"] = averaged_until
            entries[name] = entry
        return entries

    def expected(self, name: str, saved: Any) -> dict[str, Array]:
        """Arrays like those that a saved entry must hold. Raises if it has other keys."""
        arrays = dict(self._arrays[name])
        keys: dict[str, Any] = {"count": None}
        if isinstance(saved, Mapping):
            if "running" in saved:
                keys["running"] = None
            if "averaged_until" in saved and "average" in arrays and arrays["average"].ndim:
                arrays["averaged_until"] = np.broadcast_to(np.int64(0), len(arrays["average"]))
        require_same_keys(
            saved, keys | arrays, "entry", f"the state of {subject('parameter', name)}"
        )
        return arrays

    def checked(self, saved: Any) -> list[dict[str, Any]]:
        """The saved entries in our order, ready for `restore`."""
        require_same_keys(saved, self._arrays, "parameter", "the state")
        entries = []
        for name in self._arrays:
            parameter = subject("parameter", name)
            entry: dict[str, Any] = {}
            for key, like in self.expected(name, saved[name]).items():
                entry[key] = array = np.asarray(saved[name][key])
                require_like(array.shape, array.dtype, like, f"{key!r} of {parameter}")
            count = _checks.integer(f"the count of {parameter}", saved[name]["count"], 0, MAX_COUNT)
            until = entry.get("averaged_until")
            if until is not None and ((until < 0) | (until > count)).any():
                raise ValueError(f"'averaged_until' of {parameter} lies outside 0 to its count")
            if "running" in saved[name]:
                entry["running"] = _checks.number("running", saved[name]["running"])
                if not math.isfinite(entry["running"]):
                    raise ValueError(f"'running' of {parameter} is not finite")
            entries.append(entry | {"count": count})
        return entries

    def restore(self, entries: Sequence[Mapping[str, Any]]) -> None:
        for i, (arrays, entry) in enumerate(zip(self._arrays.values(), entries, strict=True)):
            for key, array in arrays.items():
                array[...] = entry[key]
            self._engine.set_progress(
                i, entry["count"], entry.get("running"), entry.get("averaged_until")
            )

    def write_average(self, i: int, weights: Array, beta: float) -> None:
        """Replaces parameter i's weights by their average, if it has had an update."""
        count, _, until = self._engine.progress(i)
        if not count:
            return
        average = self._arrays[self._engine.tree.names[i]]["average"]
        weights = np.asarray(weights)
        if until is None:
            weights[...] = average
            return
        # While a row rested, its average closed in on its weights.
        lag = beta ** (count - until) * (1 - beta**until) / (1 - beta**count)
        lag = lag.astype(average.dtype).reshape(-1, *[1] * (weights.ndim - 1))
        weights[...] = np.where(lag == 1, average, weights + lag * (average - weights))
