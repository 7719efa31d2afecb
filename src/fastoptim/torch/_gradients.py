"""A parameter's `.grad` as the engine reads it. A new kind of gradient is a case here."""

from typing import Any

import torch
from torch import Tensor

from fastoptim._gradients import Rows, as_dense
from fastoptim._types import Array
from fastoptim.torch._groups import Group, TorchSpec
from fastoptim.torch._private import is_zero_tensor, sparse_indices, sparse_values
from fastoptim.torch._tensors import as_real, is_deferred

_IN_NUMPY = torch.float32, torch.float64

# An attribute of a lazy table's weight: whether its last sparse gradient moved every row. If not,
# no row has a step to wait for, and `defer` leaves the next gradient to torch.
MOVES_ALL_ROWS = "_fastoptim_moves_all_rows"


def why_wrong_kind(spec: TorchSpec, group: Group, is_sparse: bool) -> str | None:
    """Why torch's class refuses a gradient, as the end of a sentence about it."""
    if not is_sparse:
        return None if "dense" in spec.gradients else "is dense (use Adam)"
    # Row-wise Adagrad follows FBGEMM instead, and decays the rows that have a gradient.
    if "sparse" in spec.gradients and group["weight_decay"] and not group.get("rowwise"):
        return "is sparse, which weight_decay does not support"
    return None


def moves_all_rows(spec: TorchSpec, group: Group, is_sparse: bool) -> bool:
    """Whether a gradient that is held as rows must step the other rows too, with zeros."""
    if "sparse" not in spec.gradients or ("momentum" in spec.options and group["momentum"]):
        return True
    has_stages = group["weight_decay"] or group["ema"] is not None or group["state_dtype"]
    return not is_sparse and bool(has_stages or not spec.rests_at_zero)


def for_engine(grad: Any, is_for_all_rows: bool) -> Any:
    """It shares the gradient's memory where it can. The engine addresses rows only, so a tensor
    that is sparse in another way is returned as it is."""
    if is_deferred(grad):
        grad = grad.for_engine()
    if isinstance(grad, Tensor):
        if not grad.is_sparse:
            return as_values(grad)
        if grad.sparse_dim() != 1:
            return grad
        grad = as_rows(sparse_indices(grad).numpy()[0], sparse_values(grad))
    return as_dense(grad) if is_for_all_rows and type(grad) is Rows else grad


def as_rows(ids: Array, values: Tensor) -> Rows:
    """It borrows `values`, which must be readable. The engine reads an array sooner."""
    readable = values.numpy(force=True) if values.dtype in _IN_NUMPY else as_values(values)
    return Rows(ids, readable, copy=False)


def as_values(dense: Tensor) -> Tensor:
    """A real tensor whose values are in its memory. torch negates and conjugates lazily, and
    autograd has a tensor of zeros without storage."""
    if is_zero_tensor(dense):
        dense = torch.zeros(dense.shape, dtype=dense.dtype, device="cpu")
    return as_real(dense.resolve_neg().resolve_conj())
