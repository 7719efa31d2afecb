"""Parameters that torch's own implementation steps: those on other devices, and those of groups
that are `capturable` or `differentiable`."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastoptim.torch import _narrow
from fastoptim.torch._groups import EXTRAS, Group, State, TorchSpec
from fastoptim.torch._private import without_hooks

_UNKNOWN_TO_TORCH = EXTRAS | {"rowwise": False}

TORCH_CLASSES = tuple(
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
)


def takes_all(group: Group) -> bool:
    return bool(group["capturable"] or group["differentiable"])


def takes(group: Group, p: Tensor) -> bool:
    return not p.is_cpu or takes_all(group)


def check(their_step: Any, group: Group, subject: str) -> None:
    """Refuses what torch would ignore. `subject` starts the message, and says why torch steps."""
    if without_hooks(their_step) is Optimizer.step:
        raise TypeError(f"{subject}, but torch has no implementation of this optimizer")
    for name, default in _UNKNOWN_TO_TORCH.items():
        if group.get(name, default) != default:
            raise ValueError(
                f"{subject}, so it goes to torch's own implementation, which has no {name} (leave "
                f"{name} out, at least for that group)"
            )


def step(their_step: Any, optimizer: Optimizer, groups: list[Group], params: list[Tensor]) -> None:
    """Steps `params` through a stand-in for the optimizer, which shares its state."""
    chosen = set(map(id, params))
    groups = [g | {"params": [p for p in g["params"] if id(p) in chosen]} for g in groups]
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), defaults=optimizer.defaults, state=optimizer.state)
    stand_in.param_groups = [group for group in groups if group["params"]]
    without_hooks(their_step)(stand_in)


def loaded(spec: TorchSpec, group: Group, p: Tensor, saved: State) -> State:
    """A copy, on the devices and in the dtypes that torch's step needs."""
    state = dict(saved)
    for key, value in saved.items():
        if not isinstance(value, Tensor):
            continue
        slot = spec.slots.get(key)
        if key == "step" or (slot and slot.extent == "tensor"):
            beside_p = group["capturable"] or group.get("fused")
            place: tuple[Any, Any] = (p.device, torch.float32) if beside_p else ("cpu", None)
        else:
            place = p.device, p.dtype if slot else None
            if value.dtype is torch.int8 and slot:
                value = _narrow.convertible(p, saved, slot, p.dtype)
        state[key] = value.detach().to(*place, copy=True)
    return state
