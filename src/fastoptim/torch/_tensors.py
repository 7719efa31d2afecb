"""The kinds of tensor that the engine does not take as they are."""

import torch
from torch import Tensor

# The dtypes that a parameter may have, and that of its state.
FULL_PRECISION = {
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


def why_unreadable(tensor: Tensor) -> str | None:
    """The end of a sentence about the tensor, or None if its values are plainly in memory."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which defines its own operations (use torch.optim)"
    if not tensor.is_cpu:
        return f"is on device '{tensor.device}', but fastoptim runs on the CPU (use torch.optim)"
    if tensor.is_nested:
        return "is a nested tensor (use torch.optim)"
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        return f"has layout {tensor.layout} (use a dense tensor)"
    return None


def why_unwritable(p: Tensor) -> str | None:
    if problem := why_unreadable(p):
        return problem
    if p.is_sparse:
        return "is sparse (use a dense tensor; its gradient may be sparse)"
    if p.dtype is torch.float16:
        return (
            "has dtype torch.float16, whose range is too small to train in (keep the weights in "
            "float32 or bfloat16, and use torch.autocast for float16 arithmetic)"
        )
    if p.dtype not in FULL_PRECISION:
        return f"has dtype {p.dtype} (convert it to float32, float64 or bfloat16)"
    if p.is_neg() or p.is_conj():
        return "is a lazily negated or conjugated view (use .resolve_neg().resolve_conj())"
    return None


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers are stepped as pairs of real ones, as in torch."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def on_shared_indices(gradient: Tensor, buffer: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two sparse tensors, coalesced, each with explicit zeros where only the other has entries."""
    parts = [gradient] if buffer is None else [gradient, buffer]
    indices = torch.cat([part._indices() for part in parts], dim=1)
    values = [part._values().to(gradient.dtype) for part in parts]

    def padded(kept: int) -> Tensor:
        chosen = torch.cat([v if i == kept else torch.zeros_like(v) for i, v in enumerate(values)])
        return torch.sparse_coo_tensor(
            indices, chosen, gradient.shape, check_invariants=True
        ).coalesce()

    return padded(0), padded(1)
