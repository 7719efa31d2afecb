"""The state of one parameter, under torch's keys."""

import math
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor

from fastoptim.optimizers.buffers import _PAGE, _STAGGER
from fastoptim.optimizers.spec import Slot
from fastoptim.torch import _narrow, _shards
from fastoptim.torch._groups import GroupConfig, State, TorchSpec, plain
from fastoptim.torch._private import is_dtensor, local_of
from fastoptim.torch._tensors import FULL_PRECISION, is_aliased, why_unreadable

_LARGE = 1 << 22  # elements; below this, staggering showed no gain
_LAST_FLOAT32_COUNT = 1 << 24


def slot_dtype(config: GroupConfig, p: Tensor, slot: Slot | None = None) -> torch.dtype:
    full = FULL_PRECISION.get(p.dtype, p.dtype)
    if slot and slot.format == "full":
        return full if slot.extent == "element" else full.to_real()
    return _narrow.DTYPES.get(config.state_dtype or "", full)


def _slots(spec: TorchSpec, config: GroupConfig) -> dict[str, Slot]:
    """Every slot that a state may have, with those in use as the parameter's rank makes them."""
    return spec.slots | {s.name: s for s in config.slots if s and s.name in spec.slots}


@_shards.on_shards
def completed(spec: TorchSpec, config: GroupConfig, p: Tensor, state: State) -> State:
    """A copy of `state` with all that a step needs, in the dtypes that it needs."""
    given, state = state, dict(state)
    # Stochastic rounding needs the count, even where torch keeps none.
    rounds = config.state_dtype or p.dtype is torch.bfloat16 or "step" in state
    if spec.count != "group" and (spec.count != "none" or rounds):
        count = state.get("step", 0)
        as_int = spec.count == "int" and not isinstance(count, Tensor)
        state["step"] = int(count) if as_int else _scalar(count)
    for slot in (slot for slot in config.slots if slot and slot.name in spec.slots):
        value, dtype = state.get(slot.name), slot_dtype(config, p, slot)
        if slot.extent == "tensor":
            state[slot.name] = _scalar(slot.initial if value is None else value)
        elif value is None and dtype is torch.int8:
            state[slot.name] = _narrow.filled_int8(p, float(slot.initial))
        elif value is None and slot.initial == "weights":
            state[slot.name] = _empty(config, p, slot).copy_(p.detach())
        elif value is None:
            state[slot.name] = _empty(config, p, slot).fill_(_initial(slot, p))
        else:
            value = _narrow.convertible(p, given, slot, dtype).to(p.device, dtype)
            state[slot.name] = value if slot.extent == "element" else value.contiguous()
    return state


@_shards.on_shards
def loaded(spec: TorchSpec, config: GroupConfig, p: Tensor, saved: State) -> State:
    """An independent copy. torch's own load shares memory, and casts to the parameter's dtype."""
    state, slots = {}, _slots(spec, config)
    for key, value in saved.items():
        slot = slots.get(key)
        if not isinstance(value, Tensor):
            state[key] = deepcopy(value)
        elif key == "step" or (slot and slot.extent == "tensor"):
            state[key] = _scalar(value.detach().to("cpu", copy=True))
        elif slot and (not value.is_sparse or slot_dtype(config, p, slot) is torch.int8):
            value = _narrow.convertible(p, saved, slot, slot_dtype(config, p, slot))
            state[key] = _empty(config, p, slot).copy_(value.detach())
        else:
            dtype = slot_dtype(config, p, slot) if slot else None
            state[key] = value.detach().to(p.device, dtype, copy=True)
    return state


def why_unfit(spec: TorchSpec, config: GroupConfig, p: Tensor, state: State) -> str | None:
    """What is wrong with a state that is not empty, as the end of a sentence about `p`."""
    if is_dtensor(p):
        problem = _shards.why_missharded(spec, p, state)
        return problem or why_unfit(spec, config, local_of(p), _shards.local_state(state))
    slots = _slots(spec, config)
    # A slot that an option switches on may be absent: the option can change during a run.
    needed = [key for key, slot in slots.items() if not slot.when]
    for key in needed + ["step"] * (spec.count in ("tensor", "int")):
        if state.get(key) is None:
            return f"has state without {key!r} (it has {', '.join(map(repr, state))})"
    for key, value in state.items():
        slot = slots.get(key)
        if key == "step" or (slot and slot.extent == "tensor"):
            if not (getattr(value, "is_meta", False) or _is_one_number(value)):
                return f"has state {key!r} that is not one number of at least 0"
        elif not (slot or key == "average") or value is None:
            continue
        elif not isinstance(value, Tensor):
            return f"has state {key!r} that is a {type(value).__name__} and not a tensor"
        elif value.shape != _shape(p, slot, value.dtype):
            return (
                f"has shape {tuple(p.shape)} but its state {key!r} has {tuple(value.shape)}, where "
                f"{tuple(_shape(p, slot, value.dtype))} is needed"
            )
        elif value.is_cpu and (problem := why_unreadable(value)):
            return f"has state {key!r} that {problem}"
    return None


def why_irreplaceable(old: State, new: State) -> str | None:
    """Whoever else sees a tensor's memory would not see the converted copy that replaces it."""
    for key, value in old.items():
        if isinstance(value, Tensor) and new[key] is not value and is_aliased(value):
            remedy = ", or pass state_dtype" if value.ndim and value.itemsize < 4 else ""
            return (
                f"has state {key!r} in shared memory, whose dtype {value.dtype} cannot be updated "
                f"in place (make it {new[key].dtype}{remedy})"
            )
    return None


def _shape(p: Tensor, slot: Slot | None, dtype: torch.dtype) -> tuple[int, ...]:
    if slot and slot.format == "full":
        return slot.shape(tuple(p.shape))
    return _narrow.stored_shape(p, dtype)


def _is_one_number(value: Any) -> bool:
    value = plain(value)
    return isinstance(value, int | float) and 0 <= value < math.inf


def _initial(slot: Slot, p: Tensor) -> Any:
    initial = float(slot.initial)
    is_complex = p.is_complex() and slot.extent == "element"
    return complex(initial, initial) if is_complex and initial else initial


def _empty(config: GroupConfig, p: Tensor, slot: Slot) -> Tensor:
    """Laid out like `p`. Large tensors all start at one offset within a page, where their streams
    evict each other from the cache, so large slots are staggered."""
    dtype = slot_dtype(config, p, slot)
    if dtype is torch.int8:
        return _narrow.filled_int8(p, 0)
    if slot.extent != "element":
        return torch.empty(slot.shape(tuple(p.shape)), dtype=dtype, device=p.device)
    if p.numel() < _LARGE or why_unreadable(p):
        return torch.empty_like(p, dtype=dtype)
    padded = torch.empty(p.numel() + _PAGE // dtype.itemsize, dtype=dtype, device="cpu")
    stream = 1 + sum(s is not None and s.name < slot.name for s in config.slots)
    start = (stream * _STAGGER - padded.data_ptr()) % _PAGE // dtype.itemsize
    padded[:start] = padded[start + p.numel() :] = 0  # torch.save writes the whole storage
    return padded.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start).detach()


def _scalar(value: Any) -> Tensor:
    """In torch's dtype, until a count reaches the value at which float32 would stop."""
    wide = float(value) >= _LAST_FLOAT32_COUNT
    usable = (torch.float64,) if wide else (torch.float32, torch.float64)
    is_usable = isinstance(value, Tensor) and value.is_cpu and value.dtype in usable
    if is_usable and value.data_ptr() % value.itemsize == 0:
        return cast(Tensor, value)
    wide = wide or torch.get_default_dtype() is torch.float64
    return torch.tensor(float(value), dtype=torch.float64 if wide else torch.float32, device="cpu")
