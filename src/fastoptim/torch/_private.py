"""The private names of torch that the optimizers use. Look here first when torch changes."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Tensors and optimizers

LIBRARY = torch._C.__file__

# torch.autograd.graph.increment_version without its Python frame, where a signal could land.
increment_versions = torch._C._increment_version

# Autograd's stand-in for zeros, which has no storage.
is_zero_tensor = Tensor._is_zerotensor

# The public accessors refuse a sparse tensor that is not coalesced.
sparse_indices = Tensor._indices
sparse_values = Tensor._values


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_step_observed(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def load_pre_hooks(optimizer: Optimizer) -> Iterable[Callable[..., dict[str, Any] | None]]:
    return optimizer._optimizer_load_state_dict_pre_hooks.values()


def load_post_hooks(optimizer: Optimizer) -> Iterable[Callable[..., None]]:
    return optimizer._optimizer_load_state_dict_post_hooks.values()


def leave_unscaling_to_grad_scaler(optimizer: Optimizer) -> None:
    """With fused=True, torch's class tells GradScaler that it unscales and skips by itself."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def without_hooks(step: Any) -> Any:
    """torch wraps a class's `step` in its hooks when the class is first used."""
    return inspect.unwrap(step, stop=lambda function: not hasattr(function, "hooked"))


# Sharding. The public conversions of a DTensor go through autograd, and move offloaded shards to
# the mesh's device.


def is_dtensor(value: Any) -> bool:
    """By an attribute, because not every build of torch has the class."""
    return hasattr(value, "_local_tensor")


def local_of(value: Any) -> Any:
    """A DTensor's shard, after any pending communication. Anything else is returned as it is."""
    local = getattr(value, "_local_tensor", value)
    return local.trigger_wait() if hasattr(local, "trigger_wait") else local


def local_getter(p: Tensor) -> Callable[[], Tensor]:
    """Returns the parameter, or its shard of that time, and runs no Python code."""
    return partial(getattr, p, "_local_tensor", p)


def sharding_of(dtensor: Any) -> tuple[Any, tuple[Any, ...]]:
    spec = dtensor._spec
    return spec.mesh, spec.placements


def shards_of(p: Any, grad: Any, state: dict[str, Any], sharded_keys: set[str]) -> Any:
    """The shards of a DTensor, its gradient and its state, or None unless all are sharded alike.
    It runs for each parameter at every step, so it repeats the functions above to save calls."""
    kind, spec, state = type(p), p._spec, state.copy()
    tensors = [grad]
    for key in sharded_keys.intersection(state):
        tensors.append(state[key])
        state[key] = getattr(state[key], "_local_tensor", None)
    for tensor in tensors:
        if type(tensor) is not kind:
            return None
        if (tensor._spec.mesh, tensor._spec.placements) != (spec.mesh, spec.placements):
            return None
    return p._local_tensor, grad._local_tensor, state


def sharded_like(dtensor: Any, local: Tensor) -> Any:
    meta = dtensor._spec.tensor_meta._replace(dtype=local.dtype)
    spec = dataclasses.replace(dtensor._spec, tensor_meta=meta)
    return type(dtensor)(local, spec, requires_grad=False)


def root_of(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def is_flattened(p: Tensor) -> bool:
    """Whether FullyShardedDataParallel has made it a flat shard, or a piece of one."""
    return "_fsdp_flattened" in p.__dict__


def zero_building_in(frame: FrameType) -> Any:
    """The ZeroRedundancyOptimizer that builds its local optimizer in this frame, or None."""
    is_building = frame.f_code.co_qualname == "ZeroRedundancyOptimizer._init_local_optimizer"
    return frame.f_locals["self"] if is_building else None


def drop_gathered_weights() -> None:
    """After a forward pass with no backward, `fully_shard` keeps some weights gathered, and would
    not see a change of their shards."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(
            sys.modules["torch.distributed._composable_state"]._module_state_mapping
        ):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
