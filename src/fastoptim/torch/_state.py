"""The state of one parameter, under torch's keys."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fastoptim.optimizers.buffers import _PAGE, _STAGGER
from fastoptim.torch._rule import Plan, Rule
from fastoptim.torch._tensors import FULL_PRECISION, why_unreadable

State = dict[str, Any]

_LARGE = 1 << 22  # elements; below this, staggering showed no gain

# These belong to options that can be switched on during a run, and then start at zero.
_OPTIONAL_SLOTS = ("momentum_buffer", "grad_avg", "max_exp_avg_sq")


def slot_dtype(plan: Plan, p: Tensor) -> torch.dtype:
    return torch.bfloat16 if plan.narrow else FULL_PRECISION.get(p.dtype, p.dtype)


def new_slot(plan: Plan, p: Tensor, key: str, initial: float) -> Tensor:
    """Laid out like `p`. Large tensors all start at one offset within a page, where their streams
    evict each other from the cache, so large slots are staggered."""
    dtype = slot_dtype(plan, p)
    value = complex(initial, initial) if p.is_complex() and not plan.narrow else initial
    if p.numel() < _LARGE or key not in plan.slots or why_unreadable(p):
        return torch.full_like(p, value, dtype=dtype)
    padded = torch.full((p.numel() + _PAGE // dtype.itemsize,), value, dtype=dtype, device="cpu")
    start = ((plan.slots.index(key) + 1) * _STAGGER - padded.data_ptr()) % _PAGE // dtype.itemsize
    return padded.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start).detach()


def complete_slots(plan: Plan, p: Tensor, state: State, initial: float) -> None:
    """Adds the slots that are missing. The others follow a change of the parameter's dtype."""
    dtype = slot_dtype(plan, p)
    for key in plan.slots:
        slot = state.get(key)
        state[key] = new_slot(plan, p, key, initial) if slot is None else slot.to(p.device, dtype)


def with_scalars(rule: Rule, plan: Plan, p: Tensor, state: State) -> State:
    """A copy of `state` whose count and running scalar have the form that a step needs."""
    state = dict(state)
    rounds = plan.narrow or p.dtype is torch.bfloat16
    if rule.count == "int":
        state["step"] = int(state.get("step", 0))
    elif rule.count == "tensor" or rounds or "step" in state:
        # Stochastic rounding draws on the count, which in float32 would stop at 2**24.
        state["step"] = _scalar(state.get("step", 0), wide=rounds)
    if rule.running:
        state[rule.running] = _scalar(state.get(rule.running, 1), wide=False)
    return state


def _scalar(value: Any, wide: bool) -> Tensor:
    usable = (torch.float64,) if wide else (torch.float32, torch.float64)
    if isinstance(value, Tensor) and value.is_cpu and value.dtype in usable:
        return value
    wide = wide or torch.get_default_dtype() is torch.float64
    return torch.tensor(float(value), dtype=torch.float64 if wide else torch.float32, device="cpu")


def why_unfit(rule: Rule, plan: Plan, p: Tensor, state: State) -> str | None:
    """What is wrong with a state that is not empty, as the end of a sentence about `p`."""
    needed = [key for key in plan.slots if key not in _OPTIONAL_SLOTS]
    if needed and rule.count != "none":
        needed += filter(None, ("step", rule.running))
    for key in needed:
        if state.get(key) is None:
            return f"has state without {key!r} (it has {', '.join(map(repr, state))})"
    for key in rule.slots:
        slot = state.get(key)
        if slot is not None and not isinstance(slot, Tensor):
            return f"has state {key!r} that is a {type(slot).__name__} and not a tensor"
        if slot is not None and slot.shape != p.shape:
            return f"has shape {tuple(p.shape)} but its state {key!r} has {tuple(slot.shape)}"
    return None


def loaded(rule: Rule, plan: Plan, p: Tensor, saved: State) -> State:
    """An independent copy. torch's own load shares memory, and casts to the parameter's dtype."""
    state = {}
    for key, value in saved.items():
        if not isinstance(value, Tensor):
            state[key] = deepcopy(value)
        elif key not in rule.slots:
            state[key] = value.detach().to("cpu", copy=True)
        elif value.is_sparse:
            state[key] = value.detach().to(p.device, slot_dtype(plan, p), copy=True)
        else:
            state[key] = new_slot(plan, p, key, 0).copy_(value.detach())
    return with_scalars(rule, plan, p, state) if state else state
