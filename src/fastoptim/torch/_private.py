"""Every private name of torch that this package uses. Look here first when torch changes."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FrameType
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only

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


# Deferred gradients

Subclass = TypeVar("Subclass", bound=Tensor)

_CPU = torch.device("cpu")
_HAS_X86_ONEDNN = torch._C.has_mkl and torch._C._has_mkldnn

foreach_zero = torch._foreach_zero_
foreach_zero_operator = torch.ops.aten._foreach_zero_.default
map_instances = tree_map_only
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_subclass_dispatch = torch._C._DisableTorchDispatch


@cache
def _watch_data_assignments(callback: Callable[[Tensor], None]) -> tuple[Any, Any]:
    """`other.data = tensor` takes the tensor's storage, and asks its subclass nothing. It does
    dispatch one check, which we implement under the VmapMode key: only random operations use it.

    Returns the key for such tensors, and the registration, which lasts while it is held.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(target: Tensor, source: Tensor) -> Any:
        callback(source)
        with without_subclass_functions():
            return check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl(check, checked, "VmapMode")  # type: ignore[no-untyped-call]
    key: Any = torch._C._parse_dispatch_key("VmapMode")
    return torch._C.DispatchKeySet(key), library


def tensor_without_storage(
    kind: type[Subclass], shape: torch.Size, dtype: torch.dtype, form: Callable[[Tensor], None]
) -> Subclass:
    """`form(tensor)` is called before another tensor takes its storage. An extension that asks for
    its address gets an error, and not a null pointer."""
    keys, _ = _watch_data_assignments(form)
    tensor = Tensor._make_wrapper_subclass(
        kind, shape, dtype=dtype, device=_CPU, _extra_dispatch_keys=keys
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def multiply_few_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`. On x86 `mm` goes to MKL, which takes up to twice oneDNN's time for this."""
    if (
        _HAS_X86_ONEDNN
        and torch.backends.mkldnn.enabled
        and rows.dtype is torch.float32
        and len(rows) > 1
    ):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.t(), None, "none", [], "")
        return product
    return rows @ matrix


def own_weight(layer: nn.Linear) -> Tensor | None:
    """None if the weight or the bias is computed, as by a parametrization or by pruning."""
    weight = layer._parameters.get("weight") if "bias" in layer._parameters else None
    return weight if weight is not None and weight is layer.weight else None


def remove_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """By identity, because the copy of a module has its hooks but no handles."""
    for key in [key for key, value in module._forward_hooks.items() if value is hook]:
        del module._forward_hooks[key]


def sees_output_first(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Whether no hook comes before this one, and none looks at the module's backward pass."""
    first = next(iter(module._forward_hooks.values()), None)
    return first is hook and not (
        _global_forward_hooks or _global_backward_hooks or module._backward_hooks
    )


def is_plain_autograd() -> bool:
    """Whether nothing traces, transforms or replaces torch's operations, or packs what they save.

    Checkpointing packs saved tensors, and needs both of its forward passes to save the same ones.
    """
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or nn.functional.linear is not torch._C._nn.linear
    )


def is_storing_gradient() -> bool:
    """Whether autograd is in the node that writes a leaf's `.grad`."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def use_of_gradient(leaf_node: Any) -> Literal["accumulated", "returned"] | None:
    """What the backward pass in progress does with a leaf's gradient."""
    try:
        return "accumulated" if torch._C._will_engine_execute_node(leaf_node) else None
    except RuntimeError:  # torch's answer for a leaf that `torch.autograd.grad` was asked for
        return "returned"
