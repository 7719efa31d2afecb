"""Where torch's SGD differs from the rule: how its momentum starts, and that it can be sparse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastoptim import optimizers
from fastoptim.optimizers.spec import Spec
from fastoptim.torch._private import sparse_indices, sparse_values
from fastoptim.torch._repair import Repair
from fastoptim.torch._tensors import FULL_PRECISION

_KEY = "momentum_buffer"


def variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    """A scheduler may take the momentum to 0, and Nesterov's then has no effect."""
    check = optimizers.SGD._spec.variant
    return check(spec, options) if check and options["momentum"] else spec


def prepare(repair: Repair) -> None:
    """Momentum moves every entry that it holds, so the gradient must cover them all."""
    buffer = repair.state.get(_KEY)
    if buffer is None:  # The first gradient is not damped, however late momentum is switched on.
        repair.group["dampening"] = 0.0
    if repair.grad.is_sparse:
        repair.check_indices()
        grad = repair.grad.to(FULL_PRECISION[repair.p.dtype])
        sparse = buffer is None or (buffer.is_sparse and buffer.sparse_dim() == grad.sparse_dim())
        if sparse and repair.why_not_compact() is None:
            repair.grad, repair.state[_KEY] = _on_shared_indices(grad, buffer)
            return
        repair.grad = grad.to_dense()
    if buffer is not None and buffer.is_sparse:
        repair.state[_KEY] = buffer.to_dense()


def _on_shared_indices(grad: Tensor, buffer: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two sparse tensors, coalesced, each with explicit zeros where only the other has entries."""
    parts = [grad] if buffer is None else [grad, buffer]
    indices = torch.cat([sparse_indices(part) for part in parts], dim=1)
    values = [sparse_values(part).to(grad.dtype) for part in parts]

    def padded(kept: int) -> Tensor:
        chosen = torch.cat([v if i == kept else torch.zeros_like(v) for i, v in enumerate(values)])
        return torch.sparse_coo_tensor(
            indices, chosen, grad.shape, check_invariants=True
        ).coalesce()

    return padded(0), padded(1)
