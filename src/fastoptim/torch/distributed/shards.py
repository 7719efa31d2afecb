"""DTensors. Each process steps its own shard, and state is sharded as its parameter is."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fastoptim.torch._groups import State, TorchSpec
from fastoptim.torch.distributed._private import shard_of, sharded_like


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
        elif key in spec.elementwise or isinstance(old.get(key), DTensor):
            state[key] = sharded_like(p, value)
    return state
