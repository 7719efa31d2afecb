"""The groups and parameters that the engine cannot step, and torch's own implementation does."""

import inspect
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastoptim._tensors import is_truncated
from fastoptim.torch import _narrow
from fastoptim.torch._groups import EXTRAS, Group, GroupConfig, State, TorchSpec, as_python
from fastoptim.torch._private import without_hooks
from fastoptim.torch._tensors import (
    is_deferred,
    is_dtensor,
    is_plain,
    local_of,
    why_unreadable,
    why_unwritable,
)

if TYPE_CHECKING:
    from fastoptim.torch._adapter import Adapter

TORCH_CLASSES = tuple(
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
)


def unknown_options(theirs: Any, spec: TorchSpec) -> Group:
    """The options of torch's class that the engine lacks, with their defaults. They are read from
    the signature, so they include those that a later release of torch adds."""
    known = {"params", "lr", "foreach", "fused", *spec.keys} - {*spec.fixed}
    options = inspect.signature(theirs).parameters.values() if theirs else ()
    unknown = {option.name: option.default for option in options if option.name not in known}
    return {"capturable": False, "differentiable": False} | unknown


@lru_cache
def _accepts(theirs: Any, options: tuple[tuple[str, Any], ...]) -> bool:
    """Whether torch's constructor takes these values. It overlooks NaN in some options."""
    try:
        theirs([torch.empty(0, 0, device="cpu")], **dict(options))
    except (TypeError, ValueError):
        return False
    return all(value == value for _, value in options)


def config_of(optimizer: "Adapter", group: Group) -> GroupConfig | None:
    """The engine's settings for a group with its defaults, or None if torch steps all of it."""
    spec = optimizer._spec
    for name, default in optimizer._unknown_options.items():
        if (value := group.get(name, default)) is not default and as_python(value) != as_python(
            default
        ):
            check(optimizer, group, f"a group has {name}={value!r}")
            return None
    try:
        return spec.configure(group)
    except ValueError:
        # torch allows some values that we do not, such as a momentum above 1.
        names = [key for key in spec.keys if key in optimizer.defaults and key not in EXTRAS]
        options = tuple((name, as_python(group[name])) for name in names)
        if _our_keyword(spec, group) or not optimizer._replaced:
            raise
        if not _accepts(optimizer._replaced, options):
            raise
        return None


def why_parameter(optimizer: "Adapter", group: Group, p: Tensor) -> str | None:
    """Why torch steps a parameter, as the end of a sentence about it. What torch would get wrong
    is not handed over, so that the engine refuses it."""
    if not p.is_cpu:
        return f"is on device '{p.device}'"
    if not optimizer._replaced:
        return None
    grad: Any = p.grad
    p = local_of(p)
    if not is_plain(type(p)):
        return f"is a {type(p).__name__}"
    is_ours = grad is None or is_dtensor(grad) or is_deferred(grad)
    if not (is_ours or is_plain(type(grad))):
        return f"has a gradient that is a {type(grad).__name__}"
    if p.is_nested or p.layout is not torch.strided:
        return "is a nested tensor" if p.is_nested else f"has layout {p.layout}"
    if p.dtype is torch.float16:
        # An eps that rounds to 0 makes torch divide by 0 wherever a small square does too.
        is_safe = not isinstance(eps := group.get("eps"), float) or eps > 2.0**-25
        reason = "has dtype torch.float16" if is_safe else None
    else:
        reason = "is a lazily negated or conjugated view" if p.is_neg() or p.is_conj() else None
    if not reason or is_truncated(p) or (not is_ours and why_unreadable(grad)):
        return None
    return reason


def tied(optimizer: "Adapter", groups: list[Group]) -> set[int]:
    """The ids of distinct parameters whose memory overlaps. torch adds each one's update to it."""
    params = [p for group in groups for p in group["params"] if p.grad is not None]
    if not optimizer._replaced or len({*map(id, params)}) < len(params):
        return set()
    params = [p for p in params if not (why_unwritable(p) or why_unreadable(p.grad)) and p.numel()]
    found, reach, furthest = set(), 0, 0
    for p in sorted(params, key=Tensor.data_ptr):
        if p.data_ptr() < reach:
            found |= {id(p), furthest}
        if (end := p[(-1,) * p.ndim].data_ptr() + p.itemsize) > reach:
            reach, furthest = end, id(p)
    return found


def _our_keyword(spec: TorchSpec, group: Group) -> str | None:
    ours = EXTRAS | spec.rule_extras
    return next((name for name in ours if group.get(name, ours[name]) != ours[name]), None)


def check(optimizer: "Adapter", group: Group, subject: str) -> None:
    """Refuses what torch would ignore. `subject` starts the message, and says why torch steps."""
    if without_hooks(optimizer._their_step()) is Optimizer.step:
        raise TypeError(f"{subject}, but torch has no implementation of this optimizer")
    name, theirs = _our_keyword(optimizer._spec, group), optimizer._replaced
    adjustment = group["adjust_lr_fn"] if theirs is torch.optim.Muon else None
    if adjustment and not _accepts(theirs, (("adjust_lr_fn", adjustment),)):
        name = f"adjust_lr_fn={adjustment!r}"
    if name:
        raise ValueError(
            f"{subject}, so it goes to torch's own implementation, which has no {name} (leave "
            f"{name} out, at least for that group)"
        )


def stand_in(optimizer: "Adapter", groups: list[Group], state: Any) -> "Adapter":
    """The optimizer, with other groups and state."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), defaults=optimizer.defaults)
    other.param_groups, other.state = groups, state
    return other


def step(optimizer: "Adapter", groups: list[Group], params: list[Tensor]) -> None:
    chosen = set(map(id, params))
    groups = [g | {"params": [p for p in g["params"] if id(p) in chosen]} for g in groups]
    groups = [group for group in groups if group["params"]]
    without_hooks(optimizer._their_step())(stand_in(optimizer, groups, optimizer.state))


def loaded(spec: TorchSpec, group: Group, p: Tensor, saved: State) -> State:
    """A copy, on the devices and in the dtypes that torch's step needs."""
    state = dict(saved)
    for key, value in saved.items():
        if not isinstance(value, Tensor):
            continue
        slot = spec.slots.get(key)
        if key == "step" or (slot and slot.extent == "tensor"):
            beside_p = group.get("capturable") or group.get("fused")
            place: tuple[Any, Any] = (p.device, torch.float32) if beside_p else ("cpu", None)
        else:
            place = p.device, p.dtype if slot else None
            if value.dtype is torch.int8 and slot:
                value = _narrow.convertible(p, saved, slot, p.dtype)
        state[key] = value.detach().to(*place, copy=True)
    return state
