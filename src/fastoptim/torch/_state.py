"""The state of one parameter, under torch's keys."""

import math
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor

from fastoptim.optimizers.buffers import _PAGE, _STAGGER
from fastoptim.optimizers.spec import Slot
from fastoptim.torch import _narrow, _shards
from fastoptim.torch._groups import GroupConfig, TorchSpec, plain
from fastoptim.torch._private import is_dtensor, local_of
from fastoptim.torch._tensors import FULL_PRECISION, is_aliased, why_unreadable

State = dict[str, Any]

_LARGE = 1 << 22  # elements; below this, staggering showed no gain
_LAST_FLOAT32_COUNT = 1 << 24


def slot_dtype(config: GroupConfig, p: Tensor) -> torch.dtype:
    return _narrow.DTYPES.get(config.state_dtype or "", FULL_PRECISION.get(p.dtype, p.dtype))


@_shards.on_shards
def completed(spec: TorchSpec, config: GroupConfig, p: Tensor, state: State) -> State:
    """A copy of `state` with all that a step needs, in the dtypes that it needs."""
    given, state, dtype = state, dict(state), slot_dtype(config, p)
    # Stochastic rounding draws on the count, even where torch keeps none.
    if spec.count != "none" or config.state_dtype or p.dtype is torch.bfloat16 or "step" in state:
        count = state.get("step", 0)
        as_int = spec.count == "int" and not isinstance(count, Tensor)
        state["step"] = int(count) if as_int else _scalar(count)
    for slot in filter(None, config.slots):
        value = state.get(slot.name)
        if slot.extent == "tensor":
            state[slot.name] = _scalar(slot.initial if value is None else value)
        elif value is None and dtype is torch.int8:
            state[slot.name] = _narrow.filled_int8(p, float(slot.initial))
        elif value is None:
            state[slot.name] = _empty(config, p, slot).fill_(_initial(slot, p))
        else:
            state[slot.name] = _narrow.convertible(p, given, slot, dtype).to(p.device, dtype)
    return state


@_shards.on_shards
def loaded(spec: TorchSpec, config: GroupConfig, p: Tensor, saved: State) -> State:
    """An independent copy. torch's own load shares memory, and casts to the parameter's dtype."""
    state = {}
    for key, value in saved.items():
        slot = spec.slots.get(key)
        if not isinstance(value, Tensor):
            state[key] = deepcopy(value)
        elif key == "step" or (slot and slot.extent == "tensor"):
            state[key] = _scalar(value.detach().to("cpu", copy=True))
        elif slot and (not value.is_sparse or slot_dtype(config, p) is torch.int8):
            value = _narrow.convertible(p, saved, slot, slot_dtype(config, p))
            state[key] = _empty(config, p, slot).copy_(value.detach())
        else:
            dtype = slot_dtype(config, p) if slot else None
            state[key] = value.detach().to(p.device, dtype, copy=True)
    return state


def why_unfit(spec: TorchSpec, p: Tensor, state: State) -> str | None:
    """What is wrong with a state that is not empty, as the end of a sentence about `p`."""
    if is_dtensor(p):
        local = _shards.local_state(state)
        return _shards.why_missharded(spec, p, state) or why_unfit(spec, local_of(p), local)
    # A slot that an option switches on may be absent: the option can change during a run.
    needed = [key for key, slot in spec.slots.items() if not slot.when]
    for key in needed + ["step"] * (spec.count != "none"):
        if state.get(key) is None:
            return f"has state without {key!r} (it has {', '.join(map(repr, state))})"
    for key, value in state.items():
        slot = spec.slots.get(key)
        if key == "step" or (slot and slot.extent == "tensor"):
            if not (getattr(value, "is_meta", False) or _is_one_number(value)):
                return f"has state {key!r} that is not one number of at least 0"
        elif not (slot or key == "average") or value is None:
            continue
        elif not isinstance(value, Tensor):
            return f"has state {key!r} that is a {type(value).__name__} and not a tensor"
        elif value.shape != _narrow.stored_shape(p, value.dtype):
            return f"has shape {tuple(p.shape)} but its state {key!r} has {tuple(value.shape)}"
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


def _is_one_number(value: Any) -> bool:
    value = plain(value)
    return isinstance(value, int | float) and 0 <= value < math.inf


def _initial(slot: Slot, p: Tensor) -> Any:
    initial = float(slot.initial)
    return complex(initial, initial) if p.is_complex() and initial else initial


def _empty(config: GroupConfig, p: Tensor, slot: Slot) -> Tensor:
    """Laid out like `p`. Large tensors all start at one offset within a page, where their streams
    evict each other from the cache, so large slots are staggered."""
    dtype = slot_dtype(config, p)
    if dtype is torch.int8:
        return _narrow.filled_int8(p, 0)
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
