"""Where torch's SGD differs from the rule: how its momentum starts, and that it can be sparse."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastoptim import optimizers
from fastoptim._types import Array
from fastoptim.optimizers.spec import Spec
from fastoptim.torch._private import sparse_indices, sparse_values
from fastoptim.torch._setup import Setup
from fastoptim.torch._tensors import FULL_PRECISION

_KEY = "momentum_buffer"

# An entry of a sparse buffer takes about as long to step as this many of a dense one. So a buffer
# with more than that share of its entries is made dense, unless it has very few.
_DENSE_RATIO, _ALWAYS_SPARSE = 24, 1024


def variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    """A scheduler may take the momentum to 0, and Nesterov's then has no effect."""
    check = optimizers.SGD._spec.variant
    return check(spec, options) if check and options["momentum"] else spec


def prepare(setup: Setup) -> None:
    """Momentum moves every entry that it holds, so the gradient must cover them all."""
    buffer = setup.state.get(_KEY)
    if buffer is None:  # The first gradient is not damped, however late momentum is switched on.
        setup.group["dampening"] = 0.0
    if (grad := setup.grad).is_sparse:
        if _stays_sparse(buffer, grad) and setup.why_not_compact() is None:
            setup.check_indices()
            grad = grad.to(FULL_PRECISION[setup.p.dtype])
            setup.grad, setup.state[_KEY] = _on_shared_indices(grad, buffer)
            return
        if grad.sparse_dim() != 1:  # The engine takes rows as the dense gradient by itself.
            setup.check_indices()
            setup.grad = grad.to(FULL_PRECISION[setup.p.dtype]).to_dense()
    if buffer is not None and buffer.is_sparse:
        setup.state[_KEY] = buffer.to_dense()


def _stays_sparse(buffer: Tensor | None, grad: Tensor) -> bool:
    if buffer is None:
        return True
    if not buffer.is_sparse or buffer.sparse_dim() != grad.sparse_dim():
        return False
    return sparse_values(buffer).numel() <= max(_ALWAYS_SPARSE, buffer.numel() // _DENSE_RATIO)


def _on_shared_indices(grad: Tensor, buffer: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two sparse tensors, coalesced, each with explicit zeros where only the other has entries.

    The buffer has far more entries than the gradient, so it is not sorted again, and is copied only
    if it must grow.
    """
    if buffer is None:
        grad = grad.coalesce()
        return grad, _coalesced(grad.indices().clone(), torch.zeros_like(grad.values()), grad)
    buffer = buffer.to(grad.dtype).coalesce()
    held, wanted = _flat_indices(buffer), _flat_indices(grad)
    distinct, first, places = np.unique(wanted, return_index=True, return_inverse=True)
    at = held.searchsorted(distinct)
    is_new = at == held.searchsorted(distinct, "right")
    if is_new.any():
        at += is_new.cumsum() - is_new
        buffer = _with_zeros(buffer, at[is_new], sparse_indices(grad).numpy()[:, first[is_new]])
    padded = torch.zeros_like(sparse_values(buffer))
    padded.index_add_(0, torch.from_numpy(at[places]), sparse_values(grad))
    return _coalesced(sparse_indices(buffer), padded, grad), buffer


def _flat_indices(x: Tensor) -> Array:
    flat = np.zeros(len(sparse_values(x)), np.int64)
    for index, length in zip(sparse_indices(x).numpy(), x.shape, strict=False):
        flat = flat * length + index
    return flat


def _with_zeros(buffer: Tensor, places: Array, new_indices: Array) -> Tensor:
    """A copy with more entries, which are zero, and have these places among all its entries."""
    old_indices, old_values = sparse_indices(buffer).numpy(), sparse_values(buffer)
    is_old = np.ones(len(old_values) + len(places), bool)
    is_old[places] = False
    (kept,) = is_old.nonzero()
    indices = np.empty((len(old_indices), len(is_old)), np.int64)
    for index, old, new in zip(indices, old_indices, new_indices, strict=True):
        index[kept], index[places] = old, new
    values = old_values.new_zeros(len(is_old), *old_values.shape[1:])
    values.index_copy_(0, torch.from_numpy(kept), old_values)
    return _coalesced(torch.from_numpy(indices), values, buffer)


def _coalesced(indices: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, like.shape, device="cpu", is_coalesced=True, check_invariants=False
    )
