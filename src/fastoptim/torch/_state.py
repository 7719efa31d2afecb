"""The state of one parameter, under torch's keys."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from fastoptim._core.int8 import int8_bytes
from fastoptim._core.records import CLOCK_KEY
from fastoptim._state.buffers import PAGE, STAGGER
from fastoptim._state.slots import AVERAGE, Slot
from fastoptim.optimizers.spec import Config
from fastoptim.torch import _narrow
from fastoptim.torch._groups import State, TorchSpec, as_python
from fastoptim.torch._private import foreach_zero
from fastoptim.torch._tensors import (
    FULL_PRECISION,
    READER,
    is_aliased,
    is_dtensor,
    local_of,
    shards,
    why_unreadable,
)

_LARGE = 1 << 22  # elements; below this, staggering showed no gain
_PLAIN = torch.nn.Parameter, Tensor
_REAL = torch.float32, torch.float64, torch.bfloat16
_LAST_FLOAT32_COUNT = 1 << 24


def slot_dtype(p: Tensor, slot: Slot) -> torch.dtype:
    full = FULL_PRECISION.get(p.dtype, p.dtype)
    return _narrow.DTYPES.get(slot.format) or (full if slot.extent == "element" else full.to_real())


def _slots(spec: TorchSpec, config: Config) -> dict[str, Slot]:
    """Every slot that a state may have, with those in use as the parameter's rank makes them."""
    return _slots_of(spec, config.state_dtype, config.state)


@lru_cache
def _slots_of(spec: TorchSpec, state_dtype: Any, in_use: tuple[Slot, ...]) -> dict[str, Slot]:
    possible = {key: slot.stored_as(state_dtype) for key, slot in spec.slots.items()}
    return possible | {AVERAGE.name: AVERAGE} | {s.name: s for s in in_use if s.name in possible}


def filled_in(
    spec: TorchSpec, config: Config, p: Tensor, given: State, is_idle: bool = False
) -> State:
    """A copy of a state with all that a step needs, in the dtypes that it needs."""
    if is_dtensor(p):
        local = filled_in(spec, config, local_of(p), shards().local_state(given), is_idle)
        return cast(State, shards().sharded_state(spec, p, given, local))
    state = dict(given)
    # Stochastic rounding needs the count, even where torch keeps none.
    rounds = config.state_dtype or p.dtype is torch.bfloat16 or "step" in state
    if spec.count != "group" and (spec.count != "none" or rounds):
        count = state.get("step", 0)
        as_int = spec.count == "int" and not isinstance(count, Tensor)
        state["step"] = int(count) if as_int else _scalar(count)
    for slot in (slot for slot in config.state if slot.name in spec.slots or slot is AVERAGE):
        value, dtype = state.get(slot.name), slot_dtype(p, slot)
        if slot.extent == "tensor":
            state[slot.name] = _scalar(slot.initial if value is None else value)
        elif value is not None:
            value = _narrow.convertible(p, given, slot, dtype).to(p.device, dtype)
            state[slot.name] = value if slot.extent == "element" else value.contiguous()
        elif is_idle and spec.count == "none" and slot.when and slot is not AVERAGE:
            continue  # SGD knows its first gradient by the absence of a buffer.
        elif dtype is torch.int8:
            state[slot.name] = _narrow.filled_int8(p, slot, float(slot.initial))
        elif slot.initial == "weights":
            state[slot.name] = _empty(config, p, slot).copy_(p.detach())
        else:
            state[slot.name] = _empty(config, p, slot).fill_(_initial(slot, p))
    if isinstance(until := state.get(CLOCK_KEY), Tensor):
        state[CLOCK_KEY] = until.long().contiguous() if until.ndim else int(until)
    return state


def starts_alike(config: Config) -> bool:
    """Whether every parameter's first state is the same numbers, in tensors of its own shape."""
    arrays = [slot for slot in config.state if slot.extent != "tensor"]
    return all(
        s.extent == "element" and s.initial != "weights" and s.format != "int8" for s in arrays
    )


def are_like(p: Tensor, state: State, keys: Iterable[str]) -> bool:
    """Whether these entries are plain tensors that the engine takes as they are beside `p`."""
    return type(p) in _PLAIN and READER.are_like(p, state, keys)


def start_alike(spec: TorchSpec, config: Config, params: list[Tensor]) -> list[State]:
    """The first states, for a config that `starts_alike`. That of a parameter is left empty unless
    it is plain, small and real. One of each dtype is made in the usual way, as an example."""
    states: list[State] = [{} for _ in params]
    for first, *others in READER.group_by_dtype(params, _PLAIN, _LARGE):
        if (dtype := params[first].dtype) not in _REAL:
            continue
        like = [params[i] for i in others]
        with torch.inference_mode(False):
            states[first] = filled_in(spec, config, params[first], {})
            for key, example in states[first].items() if others else ():
                if key not in spec.elementwise:
                    tensors = [example.clone() for _ in like]
                elif (initial := _slots(spec, config)[key].initial) or example.dtype is not dtype:
                    tensors = [
                        torch.full_like(p, float(initial), dtype=example.dtype) for p in like
                    ]
                else:  # The usual case is quicker without arguments to parse.
                    foreach_zero(tensors := [*map(torch.empty_like, like)])
                for i, tensor in zip(others, tensors, strict=True):
                    states[i][key] = tensor
    return states


def usual_copier(spec: TorchSpec, config: Config) -> Callable[[Tensor, State], State | None]:
    """A function that does the work of `loaded` and of its checks quickly, for a saved state that
    is exactly what a step would use. For any other it returns None."""
    slots = [slot for slot in config.state if slot.name in spec.slots]
    arrays = [slot.name for slot in slots if slot.extent != "tensor"]
    counts = [slot.name for slot in slots if slot.extent == "tensor"]
    counts += ["step"] * (spec.count == "tensor")
    size = len(arrays) + len(counts)

    def copied(p: Tensor, saved: State) -> State | None:
        is_usual = len(saved) == size and are_like(p, saved, arrays) and p.numel() < _LARGE
        if is_usual and READER.are_counts(saved, counts):
            return {key: value.clone() for key, value in saved.items()}
        return None

    has_usual_states = arrays and not (config.state_dtype or spec.by_rank or spec.count == "group")
    return copied if has_usual_states and {*arrays} <= spec.elementwise else lambda *_: None


def loaded(spec: TorchSpec, config: Config, p: Tensor, saved: State) -> State:
    """An independent copy. torch's own load shares memory, and casts to the parameter's dtype."""
    if is_dtensor(p):
        local = loaded(spec, config, local_of(p), shards().local_state(saved))
        return cast(State, shards().sharded_state(spec, p, saved, local))
    state, slots = {}, _slots(spec, config)
    for key, value in saved.items():
        slot = slots.get(key)
        if not isinstance(value, Tensor):
            state[key] = deepcopy(value)
        elif key == "step" or (slot and slot.extent == "tensor"):
            state[key] = _scalar(value.detach().to("cpu", copy=True))
        elif slot and (not value.is_sparse or slot.format == "int8"):
            value = _narrow.convertible(p, saved, slot, slot_dtype(p, slot))
            state[key] = _empty(config, p, slot).copy_(value.detach())
        else:
            state[key] = value.detach().to(p.device, slot and slot_dtype(p, slot), copy=True)
    return state


def why_incomplete(spec: TorchSpec, config: Config, state: State) -> str | None:
    """What a state that is not empty lacks, as the end of a sentence about its parameter."""
    # A slot that an option switches on may be absent: the option can change during a run.
    needed = [s.name for s in config.state if s.name in spec.slots and not s.when]
    needed = [key for key in needed if key not in spec.optional]
    for key in needed + ["step"] * (spec.count in ("tensor", "int") and config.uses_count):
        if state.get(key) is None:
            return f"has state without {key!r} (it has {', '.join(map(repr, state))})"
    return None


def why_unfit(spec: TorchSpec, config: Config, p: Tensor, state: State) -> str | None:
    """What is wrong with the entries of a state, as the end of a sentence about `p`."""
    if is_dtensor(p):
        problem: str | None = shards().why_missharded(spec, p, state)
        return problem or why_unfit(spec, config, local_of(p), shards().local_state(state))
    slots, shape = _slots(spec, config), tuple(p.shape)
    for key, value in state.items():
        slot = slots.get(key)
        if key == "step" or (slot and slot.extent == "tensor"):
            if not (getattr(value, "is_meta", False) or _is_one_number(value)):
                return f"has state {key!r} that is not one number of at least 0"
            continue
        if not slot or value is None:
            continue
        if not isinstance(value, Tensor):
            return f"has state {key!r} that is a {type(value).__name__} and not a tensor"
        if slot.extent == "element":
            needed = (int8_bytes(shape),) if value.dtype is torch.int8 else shape
        else:
            needed = slot.shape(shape)
        if value.shape != needed:
            found = f"{tuple(value.shape)}, where {needed} is needed"
            return f"has shape {shape} but its state {key!r} has {found}"
        if tuple(made_for := getattr(value, "parameter_shape", shape)) != shape:
            return f"has shape {shape} but its int8 state {key!r} is for shape {made_for}"
        if value.is_cpu and (problem := why_unreadable(value)):
            return f"has state {key!r} that {problem}"
    return None


def why_irreplaceable(old: State, new: State) -> str | None:
    """Whoever else sees a tensor's memory would not see the converted copy that replaces it."""
    for key, value in old.items():
        if (
            key != CLOCK_KEY
            and new[key] is not value
            and isinstance(value, Tensor)
            and is_aliased(value)
        ):
            remedy = ", or pass state_dtype" if value.ndim and value.itemsize < 4 else ""
            return (
                f"has state {key!r} in shared memory, whose dtype {value.dtype} cannot be updated "
                f"in place (make it {new[key].dtype}{remedy})"
            )
    return None


def _is_one_number(value: Any) -> bool:
    value = as_python(value)
    return isinstance(value, int | float) and 0 <= value < math.inf


def _initial(slot: Slot, p: Tensor) -> Any:
    initial = float(slot.initial)
    is_complex = p.is_complex() and slot.extent == "element"
    return complex(initial, initial) if is_complex and initial else initial


def _empty(config: Config, p: Tensor, slot: Slot) -> Tensor:
    """Laid out like `p`. Large tensors all start at one offset within a page, where their streams
    evict each other from the cache, so large slots are staggered."""
    dtype = slot_dtype(p, slot)
    if dtype is torch.int8:
        return _narrow.filled_int8(p, slot, 0)
    if slot.extent != "element":
        return torch.empty(slot.shape(tuple(p.shape)), dtype=dtype, device=p.device)
    if p.numel() < _LARGE or why_unreadable(p):
        return torch.empty_like(p, dtype=dtype)
    padded = torch.empty(p.numel() + PAGE // dtype.itemsize, dtype=dtype, device="cpu")
    stream = 1 + sum(s.name < slot.name for s in config.state)
    start = (stream * STAGGER - padded.data_ptr()) % PAGE // dtype.itemsize
    padded[:start] = padded[start + p.numel() :] = 0  # torch.save writes the whole storage
    return padded.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start).detach()


def _scalar(value: Any) -> Tensor:
    """A 0-d tensor of torch's dtype, or of float64 once a float32 count would no longer grow."""
    wide = float(value) >= _LAST_FLOAT32_COUNT
    usable = (torch.float64,) if wide else (torch.float32, torch.float64)
    is_usable = isinstance(value, Tensor) and value.is_cpu and value.dtype in usable
    if is_usable and value.data_ptr() % value.itemsize == 0:
        return cast(Tensor, value)
    wide = wide or torch.get_default_dtype() is torch.float64
    return torch.tensor(float(value), dtype=torch.float64 if wide else torch.float32, device="cpu")
