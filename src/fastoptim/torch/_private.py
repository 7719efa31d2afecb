"""The private names of torch that the optimizers use. Look here first when torch changes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Tensors and optimizers

LIBRARY = torch._C.__file__

# torch.autograd.graph.increment_version without its Python frame, where a signal could land.
increment_versions = torch._C._increment_version

foreach_zero = torch._foreach_zero_

# Autograd's stand-in for zeros, which has no storage.
is_zero_tensor = Tensor._is_zerotensor

# The public accessors refuse a sparse tensor that is not coalesced.
sparse_indices = Tensor._indices
sparse_values = Tensor._values


def version_of(tensor: Tensor) -> int:
    """torch's own operations in place raise it, and the engine's writes to state do not."""
    return 0 if tensor.is_inference() else tensor._version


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
