"""Where torch's SGD differs from the rule: how its momentum starts, and that it can be sparse."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastoptim import optimizers
from fastoptim._gradients import as_dense
from fastoptim.optimizers.spec import Spec
from fastoptim.torch._gradients import as_rows
from fastoptim.torch._private import sparse_indices, sparse_values
from fastoptim.torch._setup import Setup
from fastoptim.torch._tensors import FULL_PRECISION

_KEY = "momentum_buffer"

# A buffer is made dense once that is quicker to step. Counted in elements of a dense step, a sparse
# one has a fixed cost and a cost for each entry, which is lower where dense steps miss the cache.
_FIXED_COST, _ENTRY_COST, _ENTRY_COST_BEYOND_CACHE = 1 << 18, 24, 8
_CACHED = 1 << 22
_ALWAYS_SPARSE = 1024  # A parameter this small keeps torch's form of state, whatever it costs.


def variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    """A scheduler may take the momentum to 0, and Nesterov's then has no effect."""
    check = optimizers.SGD._spec.variant
    return check(spec, options) if check and options["momentum"] else spec


def is_dense(state: Mapping[str, Any]) -> bool:
    return isinstance(buffer := state.get(_KEY), Tensor) and not buffer.is_sparse


def prepare(setup: Setup) -> None:
    """Momentum moves every entry that it holds, so the gradient must cover them all."""
    buffer = setup.state.get(_KEY)
    if buffer is None:  # Momentum may be switched on at any step.
        setup.group |= setup.spec.first_step
    if (grad := setup.grad).is_sparse:
        if _stays_sparse(buffer, grad) and setup.why_not_compact() is None:
            _widen_buffer(setup, buffer)
            return
        if grad.sparse_dim() != 1:  # The engine takes rows as the dense gradient by itself.
            setup.check_indices()
            setup.grad = grad.to(FULL_PRECISION[setup.p.dtype]).to_dense()
    if buffer is not None and buffer.is_sparse:
        setup.state[_KEY] = buffer.to_dense()


def _stays_sparse(buffer: Tensor | None, grad: Tensor) -> bool:
    held, size = grad if buffer is None else buffer, grad.numel()
    if not (held.is_sparse and held.sparse_dim() == grad.sparse_dim() > 0):
        return False
    per_entry = _ENTRY_COST if size <= _CACHED else _ENTRY_COST_BEYOND_CACHE
    return size <= _ALWAYS_SPARSE or _FIXED_COST + per_entry * sparse_values(held).numel() <= size


def _widen_buffer(setup: Setup, buffer: Tensor | None) -> None:
    """Gives the buffer a zero wherever only the gradient has an entry, and has the step taken in a
    compact copy of the buffer's entries. The buffer is copied only if it must grow."""
    setup.check_indices()
    grad, dtype = setup.grad, FULL_PRECISION[setup.p.dtype]
    axes, values = grad.shape[: grad.sparse_dim()], sparse_values(grad)
    wanted = np.ravel_multi_index(tuple(sparse_indices(grad).numpy()), axes)
    held = wanted[:0]
    if buffer is not None:
        buffer = buffer.to(dtype).coalesce()
        held = np.ravel_multi_index(tuple(sparse_indices(buffer).numpy()), axes)
    both = np.concatenate((held, np.sort(wanted)))
    both.sort(kind="stable")  # This merges the two sorted runs in one pass.
    both = np.concatenate((both[:1], both[1:][both[1:] != both[:-1]]))
    if buffer is None or len(both) > len(held):
        wider = torch.zeros(len(both), *values.shape[1:], dtype=dtype, device="cpu")
        if buffer is not None:
            wider.index_copy_(0, torch.from_numpy(both.searchsorted(held)), sparse_values(buffer))
        indices = torch.from_numpy(np.array(np.unravel_index(both, axes), np.int64))
        buffer = torch.sparse_coo_tensor(
            indices, wider, grad.shape, device="cpu", is_coalesced=True, check_invariants=False
        )
    setup.state[_KEY], setup.entries = buffer, sparse_indices(buffer)
    setup.grad = as_dense(as_rows(both.searchsorted(wanted), values))
