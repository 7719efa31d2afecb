"""Backward passes for `nn.Embedding` and `nn.EmbeddingBag` that keep the gradient as rows.

A forward hook reads the lookup's arguments from the node that autograd recorded for it, and gives
the output a node of ours instead. So it does not matter how the layer was called.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastoptim.torch._gradients import MOVES_ALL_ROWS
from fastoptim.torch.defer import _private, _waiting
from fastoptim.torch.defer._gradient import DTYPES, DeferredGradient
from fastoptim.torch.defer._private import Recorded
from fastoptim.torch.defer._terms import Lookup, Terms, are_rows_worth_keeping

# Below these numbers of elements, the Python calls cost more than they save. A lazy table gains
# from half the size.
SMALLEST_TABLE = 1_500_000
SMALLEST_SPARSE_GRADIENT = 500_000

# The attribute that a layer has after `defer_gradients(lazy=True)`.
IS_LAZY = "_fastoptim_is_lazy"

_MEAN, _MAX = 1, 2  # torch's numbers for these modes of a bag


# Pickled models refer to this function by its name. TorchScript needs these annotations.
def defer_rows(layer: nn.Embedding, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The forward hook, for bags too."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        output = _after_lookup(layer, output)
    return output


def is_large(weight_count: int, is_lazy: bool) -> bool:
    return weight_count * (2 if is_lazy else 1) >= SMALLEST_TABLE


def _gains(output: Tensor, table: Tensor, is_lazy: bool) -> bool:
    """Where torch keeps it sparse, deferring gains only if rows wait or many are pooled."""
    count = _private.rows_of_sparse_gradient(output)
    if not count or (is_lazy and vars(table).setdefault(MOVES_ALL_ROWS, True)):
        return is_large(table.numel(), is_lazy)
    is_repeated = _private.is_pooled(output) and count * table.shape[1] >= SMALLEST_SPARSE_GRADIENT
    return is_repeated and is_large(table.numel(), is_lazy)


def _after_lookup(layer: nn.Module, output: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or type(output) is not Tensor:
        return output
    weight, is_lazy = _private.table_behind(output), IS_LAZY in layer.__dict__
    if (
        type(weight) is nn.Parameter
        and _private.is_plain_autograd()  # first, since a trace would record what follows
        and _gains(output, weight, is_lazy)
        and weight.is_cpu
        and weight.dtype in DTYPES
        and weight.is_contiguous()
        and _private.sees_output_first(layer, defer_rows)
        and not _private.has_hooks(output)
    ):
        recorded = _private.recorded_lookup(output, weight)
        output = _lookup(weight, recorded.weights, recorded, [output])
    node = output.grad_fn  # It is ours already if the weight is hidden.
    if is_lazy and isinstance(getattr(node, "recorded", None), Recorded):
        node.is_lazy = True  # type: ignore[union-attr]
    return output


def _look_up_hidden(
    function: Callable[..., Tensor], ids: Any, table: Tensor, **options: Any
) -> Any:
    """Serves `embedding` or `embedding_bag` on a hidden table, or returns NotImplemented."""
    if not (
        type(ids) is Tensor
        and ids.dtype in (torch.int64, torch.int32)
        and ids.is_cpu
        and ids.layout is torch.strided
        and not ids.is_nested
        and _private.is_plain_autograd()
    ):
        return NotImplemented
    memory = _waiting.memory_with_current_rows(table, ids)
    if memory is None:
        return NotImplemented
    if not (table.requires_grad and torch.is_grad_enabled()):
        return function(ids, memory, **options)
    output = function(ids, memory.detach().requires_grad_(), **options)
    recorded = _private.recorded_lookup(output, table)
    return _lookup(table, recorded.weights, recorded, [output])


_waiting.ROW_READERS[nn.functional.embedding] = _look_up_hidden
_waiting.ROW_READERS[nn.functional.embedding_bag] = _look_up_hidden


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, weights: Tensor | None, recorded: Recorded, output: list[Tensor]
    ) -> Tensor:
        """Returns the output that torch has computed, which is in a list to hide it from autograd.

        It saves what torch does, so the same edits are allowed before the backward pass.
        """
        needs_table = weights is not None and weights.requires_grad
        ctx.save_for_backward(
            table if needs_table else None, recorded.ids, recorded.offsets, weights
        )
        ctx.recorded, ctx.is_lazy = recorded, False
        ctx.set_materialize_grads(False)
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        table = ctx.saved_tensors[0]  # This also checks that the others have not changed.
        recorded, leaf = ctx.recorded, ctx.next_functions[0][0]
        use = _private.use_of_gradient(leaf)
        for_table = for_weights = None
        if use == "accumulated" and _can_defer(recorded, grad, leaf):
            lookup = (_of_rows if recorded.offsets is None else _of_bags)(recorded, grad)
            terms = Terms((), (lookup,), recorded.is_sparse, ctx.is_lazy)
            for_table = DeferredGradient.of(terms, recorded.shape, grad.dtype)
        elif use is not None:
            for_table = _private.gradient_of_table(recorded, grad)
        if table is not None:
            memory = _waiting.memory_with_current_rows(table, recorded.ids)
            table = table if memory is None else memory
            for_weights = _private.gradient_of_weights(recorded, grad, table)
        return for_table, for_weights, None, None


_lookup: Callable[..., Tensor] = _LookUp.apply


def _can_defer(recorded: Recorded, grad: Tensor, leaf: Any) -> bool:
    ids, offsets = recorded.ids, recorded.offsets
    if not (
        type(grad) is type(ids) is Tensor
        and not (grad.is_sparse or recorded.scales_by_frequency)
        and not torch.is_grad_enabled()  # It is on with create_graph=True.
        and _private.is_plain_autograd()
    ):
        return False
    if offsets is not None and len(offsets) > len(grad) and offsets[-1] != len(ids):
        return False  # Leave it to torch what the ids past the last offset mean.
    if recorded.is_sparse:
        # DDP's reducer, and a hook that returns a sparse tensor, need a true sparse tensor.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return not (is_distributed or _private.has_hooks(leaf.variable))
    return are_rows_worth_keeping(ids.numel() if offsets is None else len(grad), recorded.shape)


def _copy(x: Tensor) -> Tensor:
    """The caller may reuse the memory of the ids or of the output's gradient before the step."""
    return x.clone(memory_format=torch.contiguous_format)


def _of_rows(recorded: Recorded, grad: Tensor) -> Lookup:
    ids, width = recorded.ids, recorded.shape[1]
    if recorded.padding >= 0:
        is_kept = ids != recorded.padding
        return Lookup(ids[is_kept].view(-1), grad[is_kept].view(-1, width))
    if ids.ndim == 1:
        return Lookup(_copy(ids), _copy(grad))
    return Lookup(_copy(ids).view(-1), _copy(grad).view(-1, width))


def _of_bags(recorded: Recorded, grad: Tensor) -> Lookup:
    ids, weights = recorded.ids, recorded.weights
    bounds = torch.full((len(grad) + 1,), len(ids), device="cpu")
    bounds[:-1] = recorded.offsets[: len(grad)]
    if recorded.padding >= 0:
        (kept,) = (ids != recorded.padding).nonzero(as_tuple=True)
        ids, bounds = ids[kept], torch.searchsorted(kept, bounds)
        weights = None if weights is None else weights[kept]
    if recorded.mode == _MAX:
        # Each element of a bag's gradient goes to the row that held the largest value.
        is_used = bounds.diff() > 0
        ids, places = recorded.largest[is_used].long().unique(return_inverse=True)
        values = grad.new_zeros(len(ids), grad.shape[1]).scatter_add_(0, places, grad[is_used])
        return Lookup(ids, values)
    values = grad / bounds.diff().clamp_(min=1)[:, None] if recorded.mode == _MEAN else _copy(grad)
    return Lookup(_copy(ids), values, bounds, None if weights is None else _copy(weights))
