"""DTensors. Each process steps its own shard, and state is sharded as its parameter is."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from fastoptim._core.engine import Engine
from fastoptim._core.records import AVERAGE_KEY
from fastoptim.torch import _fallback
from fastoptim.torch._groups import Group, State, TorchSpec
from fastoptim.torch._tensors import READER
from fastoptim.torch.distributed._private import shard_of, sharded_like

if TYPE_CHECKING:
    from fastoptim.torch._adapter import Adapter

# The axis over which a slot of each extent is a mean, so that it cannot be sharded there.
_REDUCED_AXES = {"matrix_row": -1, "matrix_column": -2}


def local_of(value: Any) -> Any:
    """A DTensor's shard, after any pending communication. Anything else is returned as it is."""
    local = shard_of(value) if isinstance(value, DTensor) else value
    return local.trigger_wait() if hasattr(local, "trigger_wait") else local


def is_sharded_as(p: Any, other: Any) -> bool:
    return isinstance(other, DTensor) and (
        (other.device_mesh, other.placements) == (p.device_mesh, p.placements)
    )


def why_missharded(spec: TorchSpec, p: Tensor, state: State) -> str | None:
    """The end of a sentence about the DTensor `p`."""
    for key, value in state.items():
        if key in spec.elementwise and value is not None and not is_sharded_as(p, value):
            return (
                f"is a DTensor, but its state {key!r} is not sharded as it is (load with "
                "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict)"
            )
    return None


def local_state(state: State) -> State:
    return {key: local_of(value) for key, value in state.items()}


def sharded_state(spec: TorchSpec, p: Tensor, old: State, local: State) -> State:
    """Undoes `local_state(old)`, after a change. What has not changed keeps its DTensor."""
    state = dict(local)
    for key, value in local.items():
        if value is local_of(old.get(key)):
            state[key] = old.get(key)
        elif key in spec.elementwise:
            state[key] = sharded_like(p, value)
        elif isinstance(old.get(key), DTensor):
            state[key] = sharded_like(old[key], value)
    return state


@torch.inference_mode(False)
@torch.no_grad()
def step_gathered(optimizer: "Adapter", group: Group, p: Any, grad_scale: float) -> None:
    """Every process steps a whole copy of one parameter, and keeps its shard of the result."""
    mesh, slots, state = p.device_mesh, optimizer._spec.slots, optimizer.state.get(p, {})

    def whole(value: Any) -> Any:
        # Offloaded shards are on the CPU, but their mesh's backend may take only its own device.
        is_sharded = isinstance(value, DTensor)
        return value.to(mesh.device_type).full_tensor().cpu().detach() if is_sharded else value

    def sharded(value: Tensor, extent: str = "element") -> Tensor:
        axis = p.ndim + _REDUCED_AXES.get(extent, 0)
        kept = [Replicate() if getattr(x, "dim", None) == axis else x for x in p.placements]
        return distribute_tensor(value, mesh, kept, src_data_rank=None).cpu().clone()

    weight = whole(p)
    weight.grad = (whole(p.grad) * grad_scale).to(weight.dtype)
    whole_state = {key: whole(value) for key, value in state.items()}
    unchecked = {"params": [weight], "clip_norm": None, "nonfinite": "propagate"}
    stand_in = _fallback.stand_in(optimizer, [group | unchecked], {weight: whole_state})
    stand_in._engine = Engine(READER)  # The optimizer's own keeps the whole model's norm.
    stand_in._step()
    shard_of(p).copy_(shard_of(sharded(weight)))
    for key, value in whole_state.items():
        if isinstance(value, Tensor) and (key in slots or key == AVERAGE_KEY):
            value = sharded(value, slots[key].extent if key in slots else "element")
        state[key] = value
    optimizer.state[p] = state
