"""A tensor that holds a gradient as its factors, and forms it when anything reads or writes it."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastoptim._gradients import Outer, Rows, Sum
from fastoptim.torch._private import sparse_indices, sparse_values
from fastoptim.torch.defer import _private

LARGEST_BATCH = 256
_WEIGHTS_PER_FACTOR_ELEMENT = 4

_aten = torch.ops.aten

# The calls that leave a gradient deferred. They are those that the step and `zero_grad` make.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_sparse")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.requires_grad_, Tensor.zero_),
    _private.foreach_zero,
}

# The calls that are given a plain tensor, because they refuse a subclass or record its name.
_NEEDS_PLAIN_TENSOR = {
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.apply_, Tensor.map_, Tensor.map2_),
}


def is_worth_deferring(batch: float, shape: torch.Size) -> bool:
    """Whether a step from factors is faster than torch's product and a dense step, and smaller."""
    rows, columns = shape
    is_small = _WEIGHTS_PER_FACTOR_ELEMENT * batch * (rows + columns) <= rows * columns
    return batch <= LARGEST_BATCH and is_small


class Terms(NamedTuple):
    """A gradient as a sum: `a.T @ b` for each pair in `products`, plus the sparse `rows`.

    The tensors are private copies, which nothing changes.
    """

    products: tuple[tuple[Tensor, Tensor], ...] = ()
    rows: tuple[Tensor, ...] = ()

    def plus(self, other: "Terms") -> "Terms":
        return Terms(self.products + other.products, self.rows + other.rows)

    def are_worth_keeping(self, shape: torch.Size) -> bool:
        row_count = sum(len(sparse_values(part)) for part in self.rows)
        batch = sum(len(a) for a, _ in self.products)
        has_few_rows = _WEIGHTS_PER_FACTOR_ELEMENT * row_count <= shape[0]
        return has_few_rows and is_worth_deferring(batch, shape)

    def add_to(self, dense: Tensor, beta: int = 1) -> Tensor:
        """Adds the sum to `dense`, or with `beta=0` overwrites it.

        It uses only in-place operations, because autocast would lower the precision of others.
        """
        if self.products:
            a, b = map(torch.cat, zip(*self.products, strict=True))
            dense.addmm_(a.T, b, beta=beta)
        elif not beta:
            dense.zero_()
        for part in self.rows:
            dense.add_(part)
        return dense


class DeferredGradient(Tensor):
    """A gradient that is kept as `terms`, without storage, until something needs its values.

    It is then formed: it gets storage, `terms` becomes None, and it acts as an ordinary tensor.

    Calls from Python come to `__torch_function__`, which forms it unless they need no values.
    Calls from C++ come to `__torch_dispatch__`, where autograd's sums keep it as terms.
    """

    terms: Terms | None
    _is_stored: bool  # whether autograd has put it in a `.grad`
    _lock: threading.RLock

    @staticmethod
    def of(terms: Terms, shape: torch.Size, dtype: torch.dtype) -> "DeferredGradient":
        self = _private.tensor_without_storage(DeferredGradient, shape, dtype, _form_all)
        self.terms, self._is_stored, self._lock = terms, False, threading.RLock()
        return self

    def for_step(self) -> Sum | Tensor:
        """The gradient as the engine reads it. The optimizers know this class by this method."""
        terms = self.terms
        if terms is None:
            return self.plain()
        rows = None
        if terms.rows:
            ids = torch.cat([sparse_indices(part)[0] for part in terms.rows])
            rows = Rows(ids.numpy(), torch.cat([*map(sparse_values, terms.rows)]), copy=False)
        products = terms.products or [[torch.empty(0, n, device="cpu") for n in self.shape]]
        return Sum(tuple(Outer(a, b, copy=False) for a, b in products), rows, None)

    def plain(self) -> Tensor:
        """A plain tensor over the same memory."""
        self._form()
        with _private.without_subclass_functions(), _private.without_subclass_dispatch():
            return self.detach()

    def _form(self) -> None:
        with self._lock:
            if self.terms is None:
                return
            with (
                torch.inference_mode(False),
                _private.without_subclass_functions(),
                _private.without_subclass_dispatch(),
            ):
                dense = torch.empty(self.shape, dtype=self.dtype, device="cpu")
                self.data = self.terms.add_to(dense, beta=0)
            self.terms = None

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _NEEDS_PLAIN_TENSOR:
            args = [x.plain() if isinstance(x, cls) else x for x in args]
        elif func not in _NEEDS_NO_VALUES:
            _form_all(args, kwargs)
        if len(types) > 1 and any(kind not in (cls, Tensor) for kind in types):
            args, kwargs = _private.map_instances(cls, cls.plain, (args, kwargs))
            return func(*args, **kwargs or {})
        with _private.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1:  # Another subclass is involved, so leave the operation to it.
            args, kwargs = _private.map_instances(cls, cls.plain, (args, kwargs))
            return func(*args, **kwargs or {})
        with _private.without_subclass_functions():
            if func in _ON_TERMS and not kwargs:
                result = _ON_TERMS[func](*args)
                if result is not NotImplemented:
                    return result
            _form_all(args, kwargs)
            with _private.without_subclass_dispatch():
                return func(*args, **kwargs or {})


def _form_all(*arguments: Any) -> None:
    _private.map_instances(DeferredGradient, DeferredGradient._form, arguments)


def _held_terms(x: Any) -> Terms | None:
    return x.terms if isinstance(x, DeferredGradient) else None


def _as_terms(x: Tensor) -> Terms | None:
    if x.is_sparse and x.sparse_dim() == 1:
        return Terms(rows=(x.detach().clone(),))
    return _held_terms(x)


def _are_alike(x: Any, y: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and isinstance(y, Tensor)
        and (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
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
    total = others.plus(terms)
    if total.are_worth_keeping(y.shape):
        result = DeferredGradient.of(total, y.shape, y.dtype)
        result._is_stored = _private.is_storing_gradient()  # The sum replaces a sparse `.grad`.
        return result
    return total.add_to(torch.empty(y.shape, dtype=y.dtype, device="cpu"), beta=0)


def _accumulate(x: Tensor, y: Any) -> Any:
    """Autograd adds a micro-batch to `.grad`."""
    if not _are_alike(x, y) or x.layout is not torch.strided or x is y:
        return NotImplemented
    if isinstance(x, DeferredGradient):
        with x._lock:
            if x.terms is not None and (terms := _as_terms(y)) is not None:
                x.terms = x.terms.plus(terms)
                if not x.terms.are_worth_keeping(x.shape):
                    x._form()
                return x
    terms = _held_terms(y)
    return NotImplemented if terms is None else terms.add_to(x)


def _zero(x: DeferredGradient) -> Any:
    with x._lock:
        if x.terms is None:
            return NotImplemented
        x.terms = Terms()
        return x


def _zero_each(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


_ON_TERMS = cast(
    "dict[Any, Callable[..., Any]]",
    {
        _aten.detach.default: _detach,
        _aten.add.Tensor: _add,
        _aten.add_.Tensor: _accumulate,
        _aten.zero_.default: _zero,
        _private.foreach_zero_operator: _zero_each,
    },
)
