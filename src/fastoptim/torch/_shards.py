"""DTensors. Each process steps its own shard, and state is sharded as its parameter is."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastoptim.torch._groups import GroupConfig, State, TorchSpec
from fastoptim.torch._private import is_dtensor, local_of, sharded_like, sharding_of

StateChange = Callable[[TorchSpec, GroupConfig, Tensor, State], State]


def is_sharded_as(p: Tensor, other: Any) -> bool:
    return is_dtensor(other) and sharding_of(other) == sharding_of(p)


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
        elif key in spec.elementwise or is_dtensor(old.get(key)):
            state[key] = sharded_like(p, value)
    return state


def on_shards(change: StateChange) -> StateChange:
    """Extends to DTensors a function that makes a plain parameter's state."""

    @functools.wraps(change)
    def extended(spec: TorchSpec, config: GroupConfig, p: Tensor, state: State) -> State:
        if not is_dtensor(p):
            return change(spec, config, p, state)
        return sharded_state(spec, p, state, change(spec, config, local_of(p), local_state(state)))

    return extended
