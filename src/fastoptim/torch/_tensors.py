"""The kinds of tensor that the engine does not take as they are."""

import sys
from typing import Any

import torch
from torch import Tensor

from fastoptim._core.tensors import TensorReader
from fastoptim._tensors import is_truncated
from fastoptim.torch._private import is_view, sparse_indices, sparse_values

# The dtypes that a parameter may have, and that of its state.
FULL_PRECISION = {
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


def is_dtensor(value: Any) -> bool:
    """Importing the class takes long, and there is no DTensor until someone has."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(value: Any) -> Any:
    """A DTensor's shard. Anything else is returned as it is."""
    return shards().local_of(value) if is_dtensor(value) else value


def shards() -> Any:
    """The module that handles DTensors."""
    from fastoptim.torch.distributed import shards

    return shards


def is_plain(kind: type[Tensor]) -> bool:
    """Whether a subclass leaves its operations to torch."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


READER = TensorReader(
    Tensor,
    is_plain=is_plain,
    is_lazy=Tensor.is_neg,
    is_shared=Tensor.is_shared,
    offset_of=Tensor.storage_offset,
    storage_of=Tensor.untyped_storage,
    size_of=torch.UntypedStorage.nbytes,
)


def is_deferred(grad: Any) -> bool:
    """Whether it is a `DeferredGradient`, whose module is imported only on first use."""
    return hasattr(type(grad), "for_engine")


def why_unreadable(tensor: Tensor) -> str | None:
    """The end of a sentence about the tensor, or None if its values are plainly in memory."""
    if not is_plain(type(tensor)):
        return f"is a {type(tensor).__name__}, which defines its own operations"
    if not tensor.is_cpu:
        return f"is on device '{tensor.device}', and not on the CPU"
    if tensor.is_nested:
        return "is a nested tensor"
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        return f"has layout {tensor.layout} (use a dense tensor)"
    parts = (sparse_indices(tensor), sparse_values(tensor)) if tensor.is_sparse else (tensor,)
    for part in parts:
        # torch's own operations would read past the storage too. The first test is the quick one.
        if not READER.is_intact(part) and is_truncated(part):
            return "cannot be used in place (its storage is missing, or shorter than its shape)"
    return None


def why_unwritable(p: Tensor) -> str | None:
    if problem := why_unreadable(p):
        return problem
    if p.is_sparse:
        return "is sparse (use a dense tensor; its gradient may be sparse)"
    if p.dtype is torch.float16:
        return (
            "has dtype torch.float16, whose range is too small for this rule (keep the weights in "
            "float32 or bfloat16, and use torch.autocast for float16 arithmetic)"
        )
    if p.dtype not in FULL_PRECISION:
        return f"has dtype {p.dtype} (convert it to float32, float64 or bfloat16)"
    if p.is_neg() or p.is_conj():
        return "is a lazily negated or conjugated view (use .resolve_neg().resolve_conj())"
    return None


def as_real(tensor: Tensor) -> Tensor:
    """The real tensor that the engine reads. Complex numbers are pairs of reals, as in torch."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def is_aliased(tensor: Tensor) -> bool:
    """Whether another process, tensor or library may be looking at its memory."""
    if tensor.is_sparse or why_unreadable(tensor):
        return False
    # torch marks a storage that it shares with NumPy, a buffer or a file as not resizable.
    storage = tensor.untyped_storage()
    return is_view(tensor) or storage.is_shared() or not storage.resizable()


def drop_gathered_weights(params: list[Tensor]) -> None:
    """Tells a host that keeps whole copies of sharded weights that the shards have changed."""
    if any(map(is_dtensor, params)):
        from fastoptim.torch.distributed._private import drop_gathered_weights

        drop_gathered_weights()
