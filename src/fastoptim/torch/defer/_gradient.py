"""A tensor that holds a gradient as its terms, and forms it when anything needs its values."""

import math
import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from fastoptim._core.records import Record
from fastoptim._gradients import Rows, Sum
from fastoptim.optimizers.spec import Config
from fastoptim.torch._private import foreach_zero, sparse_indices, sparse_values
from fastoptim.torch._setup import Commit
from fastoptim.torch.defer import _private, _waiting
from fastoptim.torch.defer._terms import Lookup, Terms

DTYPES = (torch.float32, torch.float64, torch.bfloat16)  # of the weights that may be deferred

_aten = torch.ops.aten

# The calls that leave a gradient deferred. They are those that the step and `zero_grad` make.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cpu", "requires_grad", "grad_fn")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.requires_grad_, Tensor.zero_),
    foreach_zero,
}

# The calls of `clip_grad_norm_`. They go on to `_ON_TERMS`, which forms the gradient if it must.
_CLIPPING = {torch.linalg.vector_norm, torch.norm, Tensor.norm, Tensor.mul_}

# The calls that are given a plain tensor, because they refuse a subclass or record its name.
_NEEDS_PLAIN_TENSOR = {
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.apply_, Tensor.map_, Tensor.map2_),
}


class DeferredGradient(Tensor):
    """A gradient that is kept as `terms`, without storage, until something needs its values.

    It is then formed, and `terms` becomes None. A dense gradient gets storage, and acts as an
    ordinary tensor. A sparse one cannot, so it makes a sparse tensor and passes every call to that.

    Calls from Python come to `__torch_function__`, which forms it unless they need no values.
    Calls from C++ come to `__torch_dispatch__`, where autograd's sums keep it as terms.
    """

    terms: Terms | None
    _sparse: Tensor | None = None
    _is_stored = False  # whether autograd has put it in a `.grad`
    _lock: threading.RLock

    @staticmethod
    def of(terms: Terms, shape: torch.Size, dtype: torch.dtype) -> "DeferredGradient":
        self = _private.tensor_without_storage(DeferredGradient, shape, dtype, _form_with_storage)
        self.terms, self._lock = terms, threading.RLock()
        return self

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        terms = self.terms
        return self._sparse is not None if terms is None else terms.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.is_sparse else torch.strided

    def sparse_dim(self) -> int:
        return self.formed().sparse_dim() if self.terms is None else int(self.terms.is_sparse)

    def data_ptr(self) -> int:
        """`torch.export` calls this with `__torch_function__` turned off."""
        return self.formed().data_ptr()

    def for_engine(self) -> Rows | Sum | Tensor:
        """The gradient as the engine reads it. The optimizers know this class by this method."""
        terms = self.terms
        if terms is None:
            return self.formed()
        with _private.without_subclass_functions():
            return terms.for_engine(self.shape)

    def let_rows_wait(self, record: Record, config: Config) -> list[Commit]:
        """For a step that moves every row."""
        if (terms := self.terms) and terms.is_lazy and not terms.products:
            return _waiting.let_rows_wait(record, config, terms.id_count())
        return []

    def formed(self) -> Tensor:
        """A plain tensor over the same memory."""
        self._form()
        if self._sparse is not None:
            return self._sparse
        with _private.without_subclass_functions(), _private.without_subclass_dispatch():
            return self.detach()

    def _form(self) -> None:
        with self._lock:
            if (terms := self.terms) is None:
                return
            with (
                torch.inference_mode(False),
                _private.without_subclass_functions(),
                _private.without_subclass_dispatch(),
            ):
                if terms.is_sparse:
                    self._sparse = terms.as_sparse(self.shape, self.dtype)
                else:
                    self.data = _dense(terms, self)
            self.terms = None

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _NEEDS_NO_VALUES:
            needs_plain = getattr(args[0], "_sparse", None) is not None
        elif func in _CLIPPING and args and type(args[0]) is cls and not args[0].is_sparse:
            needs_plain = False
        else:
            _form_all(args, kwargs)
            args, kwargs = _private.map_instances(cls, _sparse_or_same, (args, kwargs))
            needs_plain = func in _NEEDS_PLAIN_TENSOR
        if needs_plain or (len(types) > 1 and any(kind not in (cls, Tensor) for kind in types)):
            args, kwargs = _private.map_instances(cls, cls.formed, (args, kwargs))
            return func(*args, **kwargs or {})
        with _private.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1:  # Another subclass is involved, so leave the operation to it.
            args, kwargs = _private.map_instances(cls, cls.formed, (args, kwargs))
            return func(*args, **kwargs or {})
        with _private.without_subclass_functions():
            if not kwargs and (on_terms := _ON_TERMS.get(func)):
                result = on_terms(*args)
                if result is not NotImplemented:
                    return result
            _form_all(args, kwargs)
            args, kwargs = _private.map_instances(cls, _sparse_or_same, (args, kwargs))
            with _private.without_subclass_dispatch():
                return func(*args, **kwargs or {})


def _dense(terms: Terms, like: Tensor) -> Tensor:
    return terms.add_to(torch.empty(like.shape, dtype=like.dtype, device="cpu"), beta=0)


def _form_all(*arguments: Any) -> None:
    _private.map_instances(DeferredGradient, DeferredGradient._form, arguments)


def _form_with_storage(x: Tensor) -> bool:
    """Whether `x` has storage for another tensor to take."""
    _form_all(x)
    return not x.is_sparse


def _sparse_or_same(x: DeferredGradient) -> Tensor:
    return x if x._sparse is None else x._sparse


def _held_terms(x: Any) -> Terms | None:
    return x.terms if type(x) is DeferredGradient else None


def _as_terms(x: Tensor) -> Terms | None:
    """None for a tensor that is dense, or sparse in more than its rows."""
    if (terms := _held_terms(x)) is not None or not x.is_sparse:
        return terms
    x = x.formed() if isinstance(x, DeferredGradient) else x.detach()
    if x.sparse_dim() != 1:
        return None
    lookup = Lookup(sparse_indices(x)[0].clone(), sparse_values(x).clone())
    return Terms(lookups=(lookup,), is_sparse=True)


def _are_alike(x: Any, y: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and isinstance(y, Tensor)
        and (x.shape, x.dtype, x.is_cpu) == (y.shape, y.dtype, y.is_cpu)
    )


def _detach(x: DeferredGradient) -> Any:
    """Autograd stores a new gradient in `.grad` by detaching it, and then drops the original.

    So the first detach can stay deferred. A later one must share memory, and forms the gradient.
    """
    terms = x.terms
    if terms is None or x._is_stored:
        return NotImplemented
    stored = DeferredGradient.of(terms, x.shape, x.dtype)
    stored._is_stored = True
    return stored


def _add(x: Any, y: Any) -> Any:
    """Autograd sums the gradients of a weight that is used more than once."""
    if _held_terms(y) is None:
        x, y = y, x
    terms = _held_terms(y)
    if terms is None or not _are_alike(x, y):
        return NotImplemented
    if (others := _as_terms(x)) is None:
        return terms.add_to(x.clone()) if x.layout is torch.strided else NotImplemented
    total, shape = others.plus(terms), y.shape
    if not total.are_worth_keeping(shape):
        return _dense(total, y)
    result = DeferredGradient.of(total, shape, y.dtype)
    result._is_stored = _private.is_storing_gradient()  # The sum replaces a sparse `.grad`.
    return result


def _accumulate(x: Tensor, y: Any) -> Any:
    """Autograd adds a micro-batch to `.grad`."""
    if not _are_alike(x, y) or x is y:
        return NotImplemented
    if isinstance(x, DeferredGradient):
        with x._lock:
            if x.terms is not None or x.is_sparse:
                held, terms = _as_terms(x), _as_terms(y)
                if held is not None:
                    # Adding a dense gradient to a sparse one makes it dense, as in autograd.
                    x.terms, x._sparse = held.plus(terms or Terms(is_sparse=y.is_sparse)), None
                    if terms is not None:
                        if not x.terms.are_worth_keeping(x.shape):
                            x._form()
                        return x
    terms = _held_terms(y)
    return NotImplemented if terms is None or x.layout is not torch.strided else terms.add_to(x)


def _zero(x: DeferredGradient) -> Any:
    with x._lock:
        if x.terms is None:
            return NotImplemented
        x.terms = x.terms._replace(products=(), lookups=())
        return x


def _zero_each(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


def _norm(x: DeferredGradient, order: float = 2, *axes: Any) -> Any:
    terms = x.terms
    if terms is None or terms.is_sparse or order != 2 or axes not in ((), (None,)):
        return NotImplemented
    return terms.norm(x.shape, x.dtype)


def _scale(x: Any, factor: Any) -> Any:
    if isinstance(factor, Tensor) and not (factor.ndim or factor.requires_grad):
        factor = factor.item()
    # A factor that is not finite would also change the zeros, which the terms leave out.
    if not (isinstance(factor, int | float) and math.isfinite(factor)):
        return NotImplemented
    if not isinstance(x, DeferredGradient):
        return NotImplemented
    with x._lock:
        if (terms := x.terms) is None:
            return NotImplemented
        x.terms = terms if factor == 1 else terms.times(factor)
        return x


_ON_TERMS = cast(
    "dict[Any, Callable[..., Any]]",
    {
        _aten.detach.default: _detach,
        _aten.add.Tensor: _add,
        _aten.add_.Tensor: _accumulate,
        _aten.zero_.default: _zero,
        _private.foreach_zero_operator: _zero_each,
        _aten.linalg_vector_norm.default: _norm,
        _aten.mul_.Tensor: _scale,
    },
)
