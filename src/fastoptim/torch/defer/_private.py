"""The private names of torch that deferral uses. Look here first when torch changes."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks
from torch.utils._pytree import tree_map_only

Subclass = TypeVar("Subclass", bound=Tensor)

_CPU = torch.device("cpu")
_HAS_X86_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

foreach_zero_operator = torch.ops.aten._foreach_zero_.default
map_instances = tree_map_only
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_subclass_dispatch = torch._C._DisableTorchDispatch


@cache
def _watch_data_assignments(callback: Callable[[Tensor], bool]) -> tuple[Any, Any]:
    """Arranges for `callback(tensor)` to run before `other.data = tensor`, and say if it may go on.

    That assignment takes the tensor's storage without calling any method of its subclass. It does
    dispatch one operator, which checks that the two are compatible. We register our own version of
    that operator under the VmapMode dispatch key, which otherwise affects only random operations.

    Returns the key set that a tensor must carry, and the registration, which ends when it is freed.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(target: Tensor, source: Tensor) -> Any:
        has_storage = callback(source)
        with without_subclass_functions():
            return has_storage and check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl(check, checked, "VmapMode")  # type: ignore[no-untyped-call]
    key: Any = torch._C._parse_dispatch_key("VmapMode")
    return torch._C.DispatchKeySet(key), library


def tensor_without_storage(
    kind: type[Subclass], shape: torch.Size, dtype: torch.dtype, form: Callable[[Tensor], bool]
) -> Subclass:
    """A CPU tensor of class `kind` that has a shape but no memory.

    `form(tensor)` is called before `other.data = tensor`. An extension that asks for the tensor's
    address gets an error, and not a null pointer.
    """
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
    """The layer's weight, or None if a parametrization or pruning computes it or the bias."""
    weight = layer._parameters.get("weight") if "bias" in layer._parameters else None
    return weight if weight is not None and weight is layer.weight else None


def remove_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Finds the hook by identity, because a copied module has the hooks but not their handles."""
    for key in [key for key, value in module._forward_hooks.items() if value is hook]:
        del module._forward_hooks[key]


def sees_output_first(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Whether `hook` is the first forward hook to run, and the module has no backward hook."""
    first = next(iter(module._forward_hooks.values()), None)
    return first is hook and not (
        _global_forward_hooks or _global_backward_hooks or module._backward_hooks
    )


def has_hooks(tensor: Tensor) -> bool:
    """Whether a hook sees the tensor's gradient during the backward pass."""
    with without_subclass_functions():
        return bool(tensor._backward_hooks) or tensor.retains_grad


def is_plain_autograd() -> bool:
    """Whether nothing traces, transforms or replaces torch's operations, or hooks saved tensors.

    Activation checkpointing uses such hooks, and needs both of its forward passes to save the same
    tensors.
    """
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or nn.functional.linear is not torch._C._nn.linear
    )


def is_storing_gradient() -> bool:
    """Whether autograd is in the node that writes a leaf's `.grad`."""
    return isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def use_of_gradient(leaf_node: Any) -> Literal["accumulated", "returned"] | None:
    """What the backward pass in progress does with a leaf's gradient."""
    try:
        return "accumulated" if torch._C._will_engine_execute_node(leaf_node) else None
    except RuntimeError:  # torch raises for a leaf that is an input of `torch.autograd.grad`.
        return "returned"


# Lookups in a table

_ROWS_NODE = torch._C._functions.EmbeddingBackward0  # type: ignore[attr-defined]
_BAGS_NODE = torch._C._functions.EmbeddingBagBackward0  # type: ignore[attr-defined]


class Recorded(NamedTuple):
    """What autograd recorded of a call of `embedding`, or with `offsets` of `embedding_bag`."""

    shape: torch.Size  # the table's
    ids: Tensor
    padding: int  # the row that gets no gradient, or -1
    scales_by_frequency: bool
    is_sparse: bool
    offsets: Any = None
    mode: int = 0
    weights: Tensor | None = None  # one for each id
    bag_of_id: Any = None
    bag_sizes: Any = None
    largest: Any = None  # for each element of the output of mode "max", the row that it came from


def table_behind(output: Tensor) -> Any:
    """The leaf tensor that `output` was directly looked up in, or None."""
    node: Any = output.grad_fn
    if type(node) is not _ROWS_NODE and type(node) is not _BAGS_NODE:
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def rows_of_sparse_gradient(output: Tensor) -> int:
    """How many rows torch would store for a lookup's sparse gradient. 0 if it would be dense."""
    node: Any = output.grad_fn
    return int(node._saved_indices.numel()) if node._saved_sparse else 0


def is_pooled(output: Tensor) -> bool:
    return type(output.grad_fn) is _BAGS_NODE


def recorded_lookup(output: Tensor, table: Tensor) -> Recorded:
    node: Any = output.grad_fn
    shape, padding = table.shape, node._saved_padding_idx
    padding = padding if padding < shape[0] else -1  # The node gives -1 as an unsigned number.
    common = shape, node._saved_indices, padding, node._saved_scale_grad_by_freq, node._saved_sparse
    if type(node) is _ROWS_NODE:
        return Recorded(*common)
    arguments = node._saved_offsets, node._saved_mode, node._saved_per_sample_weights
    results = (x.detach() for x in (node._saved_result1, node._saved_result2, node._saved_result3))
    return Recorded(*common, *arguments, *results)


def gradient_of_table(call: Recorded, grad: Tensor) -> Any:
    """torch's own backward pass."""
    rows, scales, aten = call.shape[0], call.scales_by_frequency, torch.ops.aten
    if call.offsets is None:
        return aten.embedding_backward(grad, call.ids, rows, call.padding, scales, call.is_sparse)
    saved = call.ids, call.offsets, call.bag_of_id, call.bag_sizes, call.largest
    return aten._embedding_bag_backward(
        grad, *saved, rows, scales, call.mode, call.is_sparse, call.weights, call.padding
    )


def gradient_of_weights(call: Recorded, grad: Tensor, table: Tensor) -> Any:
    """torch's own backward pass for a bag's `per_sample_weights`. It reads only the rows used."""
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(
        grad, table, call.ids, call.offsets, call.bag_of_id, call.mode, call.padding
    )


# Hidden tensors

# torch reserves this dispatch key for a library that makes tensors on first use, and registers
# nothing for it. It comes before autograd and every other key that a plain tensor has.
_HIDDEN_KEY_NAME = "DeferredInit"
_HIDDEN_KEY: Any = torch._C._parse_dispatch_key(_HIDDEN_KEY_NAME)
_HIDDEN_KEYS = torch._C.DispatchKeySet(_HIDDEN_KEY)

# The compilation that this thread is running, or None. In older releases the public
# `torch.compiler.is_compiling` is true only in the code that is being compiled.
compilation = torch._guards.CompileContext.try_get


class _StandIn(Tensor):
    """Only a subclass that defines this method can be made with an extra dispatch key."""

    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


@cache
def _watch_operators(reveal: Callable[[Tensor], Any]) -> Any:
    """Returns the registrations, which end when they are freed."""

    def has_key(tensor: Tensor) -> bool:
        return torch._C._dispatch_keys(tensor).has(_HIDDEN_KEY)

    def reveal_or_refuse(tensor: Tensor) -> None:
        if has_key(tensor) and has_key(reveal(tensor)):
            raise RuntimeError(
                "this tensor wraps a table whose rows wait (pass `weight.detach()` instead, or "
                "call defer_gradients without lazy=True)"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def fallback(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # The call has been through that stage already.
            map_instances(Tensor, reveal_or_refuse, (args, kwargs))
            return operator(*args, **kwargs)

    library = torch.library.Library("_", "IMPL")  # type: ignore[no-untyped-call]
    library.fallback(fallback, _HIDDEN_KEY_NAME)  # type: ignore[no-untyped-call]
    # torch cannot run a fallback written in Python beside a subclass, such as jagged ids.
    by_name = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for operator in (torch.ops.aten.embedding.default, torch.ops.aten.linear.default):
        by_name.impl(operator, partial(fallback, operator), _HIDDEN_KEY_NAME)  # type: ignore[no-untyped-call]
    return library, by_name


def stand_in_for(tensor: Tensor, reveal: Callable[[Tensor], Any]) -> Tensor:
    """Data of the tensor's shape and dtype. An operator first calls `reveal` on whatever holds it.

    Native code that asks for its address gets an error, but torch has no such check for a
    read-only address. So it is one NaN with strides of 0, which code that follows the strides
    cannot take for a weight, and which `contiguous()` sends to the dispatcher.
    """
    _watch_operators(reveal)
    shape, dtype = tensor.shape, tensor.dtype
    with (
        torch.inference_mode(False),
        torch._C.DisableTorchFunction(),
        without_subclass_dispatch(),
        torch._C._ExcludeDispatchKeyGuard(_HIDDEN_KEYS),
    ):
        stand_in = Tensor._make_wrapper_subclass(
            _StandIn, shape, dtype=dtype, device=_CPU, _extra_dispatch_keys=_HIDDEN_KEYS
        )
        nan = torch.full((1,), torch.nan, dtype=dtype, device=_CPU)
        stand_in.set_(nan.untyped_storage(), 0, shape, (0,) * len(shape))
    torch._C._set_throw_on_mutable_data_ptr(stand_in)
    return stand_in


def assign_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, unseen by any subclass or mode. It copies the extra dispatch key."""
    with (
        torch._C.DisableTorchFunction(),
        without_subclass_dispatch(),
        torch._C._ExcludeDispatchKeyGuard(_HIDDEN_KEYS),
    ):
        tensor.data = data


def storage_of(tensor: Any) -> Any:
    """Unseen by any subclass or mode. None for a tensor without one, such as a sparse tensor."""
    with torch._C.DisableTorchFunction():
        return Tensor.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def alias_of(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, unseen by any subclass or mode."""
    with torch._C.DisableTorchFunction(), without_subclass_dispatch():
        return Tensor.detach(tensor)


def _holders(tensor: Tensor) -> tuple[int, int, int]:
    """Counts the references in C++ to the tensor, as from DLPack or TorchScript, those to its
    storage, as from each view, and those to that storage's one Python object."""
    # The node that accumulates a gradient holds its tensor. It may not exist, so it is made.
    with torch.inference_mode(False), torch._C.DisableTorchFunction(), without_subclass_dispatch():
        node = get_gradient_edge(tensor).node if tensor.requires_grad else None
        storage = tensor.untyped_storage()
        of_tensor = tensor._use_count() - (node is not None)  # type: ignore[attr-defined]
    return of_tensor, torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def has_alias(tensor: Tensor) -> bool:
    """Whether anything else can reach the tensor's memory. What the counts are without an alias
    depends on the releases of torch and Python, so they are compared with a new tensor's."""
    return _holders(tensor) != _holders(torch.empty(1, device=_CPU))
