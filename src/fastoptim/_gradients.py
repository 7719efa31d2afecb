"""Gradients that are not stored whole: some rows, a product of two factors, and their sums."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fastoptim import _row_lists
from fastoptim._core.factors import kept_factors, leaves, product, small_sum, snapshot
from fastoptim._row_lists import RowList, flattened, is_sparse, joined, plain_array, sum_dtype
from fastoptim._types import Array

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class _Term:
    """What can be scaled, and added to an array or to another term, without forming either."""

    __slots__ = ()
    _is_term = True

    def _mapped(self, scale: Callable[[Any], Array]) -> Self:
        """The term that results from applying a linear function to its values."""
        raise NotImplementedError

    def _scaled(self, operation: Callable[[Any, Any], Any], number: Any) -> Any:
        if isinstance(number, (np.generic, np.ndarray)) and not number.ndim:
            number = number.item()  # A NumPy float64 would widen float32 values.
        if not isinstance(number, (int, float, complex)):
            return NotImplemented
        with _naming_the_gradient:
            return self._mapped(lambda values: operation(_widened(values), number))

    def __mul__(self, number: Any) -> Any:
        return self._scaled(operator.mul, number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> Any:
        return self._scaled(operator.truediv, number)

    def __neg__(self) -> Any:
        return self * -1

    def __add__(self, other: Any) -> Any:
        return _add(self, other)

    def __radd__(self, other: Any) -> Any:
        return _add(other, self)

    def __sub__(self, other: Any) -> Any:
        return _add(self, -1.0 * other)

    def __rsub__(self, other: Any) -> Any:
        return _add(other, -self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy calls this for `array + term`, `array += term` and its other operations."""
        is_call, first, last = method == "__call__", inputs[0], inputs[-1]
        if is_call and not options:
            if ufunc is np.add:
                return _add(first, last)
            if ufunc is np.multiply:
                scaled = self._scaled(operator.mul, last if first is self else first)
                if scaled is not NotImplemented:
                    return scaled
        if is_call and ufunc in (np.add, np.subtract) and not isinstance(first, _Term):
            with _naming_the_gradient:
                rows = as_rows(last)
            if rows is not None:
                rows = rows if ufunc is np.add else -rows
                return rows._add_to(np.positive(first, **options)) if options else first + rows
        if any(isinstance(x, Rows) for x in inputs) or any(
            x is self for x in options.get("out", ())
        ):
            return NotImplemented
        arrays = (np.asarray(x) if isinstance(x, _Term) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)


class Rows(_Term):
    """A gradient for some rows of a parameter, such as the looked-up rows of an embedding table.

    `values[i]` is the gradient of row `ids[i]`, and repeated ids are summed. `ids` is an integer
    array of any shape, and `values` has the shape `ids.shape + parameter.shape[1:]`. The other
    rows keep their weights and state, and get no weight decay. A rule that must move every row
    gives them a gradient of zero.

    It keeps copies of its arguments, so you may refill them. With `copy=False` it borrows
    them, and they must stay as they are until the step.

    `Rows + Rows` is `Rows`, and so is its product with a number. Added to an array or a dense
    `Outer`, it gives a gradient for every row.

    ```python
    table, tokens, d_embeddings = np.zeros((1000, 8)), [7, 3, 7], np.ones((3, 8))
    fastoptim.Adagrad(table).step(fastoptim.Rows(tokens, d_embeddings))
    ```
    """

    # `_tree` is a RowList, or a tuple of trees. A sum only pairs two trees, so it copies nothing.
    # `_is_shared` says that another gradient holds the same arrays.
    __slots__ = ("_as_dense", "_is_shared", "_tree")

    def __init__(self, ids: Any, values: Any, *, copy: bool = True) -> None:
        if copy:
            ids, values = snapshot(ids, "C"), snapshot(values, "C")
        self._tree: Any = RowList(ids, values)
        self._as_dense = self._is_shared = False

    @property
    def ids(self) -> Any:
        """The ids. Those of a sum have one axis."""
        return self._own_list().ids

    @ids.setter
    def ids(self, ids: Any) -> None:
        self._tree = self._own_list()._replace(ids=ids)

    @property
    def values(self) -> Any:
        """The gradient of each id."""
        return self._own_list().values

    @values.setter
    def values(self, values: Any) -> None:
        self._tree = self._own_list()._replace(values=values)

    def __repr__(self) -> str:
        return " + ".join(
            f"Rows({x.ids!r}, {x.values!r}{'' if x.offsets is None else ', in bags'})"
            for x in leaves(self._tree)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return rows_of, (tuple(leaves(self._shared_tree())), self._as_dense)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError(
            "Rows does not know how many rows its parameter has, so it has no array (add it to "
            "np.zeros_like(parameter) for the dense gradient)"
        )

    def _own_list(self) -> RowList:
        """One plain list, whose arrays may be written without changing another gradient."""
        rows: RowList = self._tree
        if self._is_shared:
            if type(rows) is tuple or rows.offsets is not None:
                rows = self._joined()
                rows = RowList(rows.ids, _row_lists.values_by_id(rows), height=rows.height)
            ids, values = snapshot(rows.ids, "C"), snapshot(rows.values, "C")
            self._tree = rows = rows._replace(ids=ids, values=values)
            self._is_shared = False
        return rows

    def _shared_tree(self) -> Any:
        self._is_shared = True
        return self._tree

    def _joined(self) -> RowList:
        with _naming_the_gradient:
            return joined([flattened(part) for part in leaves(self._tree)])

    def _mapped(self, scale: Callable[[Any], Array]) -> Any:
        parts = [part._replace(values=scale(part.values)) for part in leaves(self._shared_tree())]
        return rows_of(tuple(parts) if len(parts) > 1 else parts[0], self._as_dense)

    def _add_to(self, dense: Array) -> Array:
        rows = self._joined()
        with _naming_the_gradient:
            return _row_lists.add_to(dense, rows)


class Outer(_Term):
    """The gradient `a.T @ b`, which is stored only where that is quicker.

    `a` is `(batch, m)`, `b` is `(batch, n)`, and the parameter is `(m, n)`. If `b` is `(batch,)`,
    the parameter is `(m,)`. Leading axes are all batch, and two vectors are a batch of one. The
    factors may have any layout and real dtype.

    If `a` is a `scipy.sparse` matrix, the gradient is the `Rows` of the columns in which it stores
    an element. That serves a linear model on CSR batches, and pooled bags of embeddings.

    It keeps read-only copies of the factors, or their product if that is no larger, so you may
    refill them. With `copy=False` it borrows them: they must then stay as they are until the step
    ends, and cannot be its parameters.

    `+` adds another `Outer`, `Rows` or an array, `*` and `/` take a number, and `np.asarray` gives
    the product.

    ```python
    W, x, delta = np.zeros((3, 2)), np.ones((4, 3)), np.ones((4, 2))
    fastoptim.Adam(W).step(fastoptim.Outer(x, delta))  # in place of x.T @ delta
    ```
    """

    # Once the product is formed, the factors are an `Identity` and that product.
    __slots__ = ("_a", "_b")

    def __init__(self, a: Any, b: Any, *, copy: bool = True) -> None:
        self._a, self._b = kept_factors(a, b) if copy else (a, b)

    def __repr__(self) -> str:
        return f"Outer({self._a!r}, {self._b!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an Outer has no array to share: its product must be computed")
        if (formed := product(self._a, self._b)) is not None:
            return np.asarray(formed, dtype)
        with _naming_the_gradient:
            if is_sparse(self._a):
                rows = flattened(_row_lists.product_rows(self._a, self._b))
                shape = (self._a.shape[-1], *rows.values.shape[1:])
                zeros = np.zeros(shape, sum_dtype(rows.values, rows.weights))
                return np.asarray(_row_lists.add_to(zeros, rows), dtype)
            a, b = _widened(self._a), _widened(self._b)
        if not a.ndim or not b.ndim or a.shape[:-1] not in (b.shape[:-1], b.shape):
            raise ValueError(
                f"Outer has factors of shapes {a.shape} and {b.shape}, whose batches differ"
            )
        batch = list(range(a.ndim - 1))
        return np.asarray(np.tensordot(a, b, (batch, batch)), dtype)

    def _mapped(self, scale: Callable[[Any], Array]) -> Any:
        return Outer(self._a, scale(self._b), copy=False)


class Sum(_Term):
    """What `+` gives where a term is an `Outer` with dense factors. It borrows its arguments."""

    # `_tree` is a tuple of products and of such tuples, so that a sum takes constant time.
    __slots__ = ("_tree", "dense", "rows")

    def __init__(self, outers: tuple[Any, ...], rows: Rows | None, dense: Any) -> None:
        self._tree, self.rows, self.dense = outers, rows, dense

    @property
    def outers(self) -> list[Outer]:
        return leaves(self._tree)

    def __repr__(self) -> str:
        return " + ".join(repr(x) for x in (*self.outers, self.rows, self.dense) if x is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sum, (tuple(self.outers), self.rows, self.dense)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        first, *others = self.outers
        total = first.__array__(copy=copy)
        with _naming_the_gradient:
            for term in (*others, self.dense):
                if term is not None:
                    total = add_arrays(total, term)
        return np.asarray(total if self.rows is None else _add(total, self.rows), dtype)

    def _mapped(self, scale: Callable[[Any], Array]) -> Any:
        return Sum(
            tuple(outer._mapped(scale) for outer in self.outers),
            self.rows and self.rows._mapped(scale),
            None if self.dense is None else scale(self.dense),
        )


def rows_of(tree: Any, as_dense: bool = False) -> Rows:
    """Borrows a `RowList`, or nested tuples of them."""
    rows = object.__new__(Rows)
    rows._tree, rows._as_dense, rows._is_shared = tree, as_dense, True
    return rows


def pooled_rows(ids: Any, offsets: Any, values: Any, weights: Any = None) -> Rows:
    """The gradient of a pooled lookup. It borrows its arguments, which may be torch tensors.

    Bag `k` holds `ids[offsets[k] : offsets[k + 1]]`, and each of them gets the gradient `values[k]`
    times its entry in `weights`.
    """
    return rows_of(RowList(ids, values, offsets, weights))


def as_dense(rows: Rows) -> Rows:
    """The same rows, standing for the dense gradient that is zero elsewhere. So does any sum that
    has them as a term. The step moves every row, and stores no such gradient."""
    return rows_of(rows._shared_tree(), as_dense=True)


def as_rows(gradient: Any) -> Rows | None:
    """Any kind of sparse gradient as `Rows`, and None for others. An error ends a sentence."""
    if isinstance(gradient, Rows):
        return gradient
    if isinstance(gradient, Outer):
        a, b = gradient._a, gradient._b
        return rows_of(_row_lists.product_rows(a, b)) if is_sparse(a) else None
    return rows_of(_row_lists.stored_rows(gradient)) if is_sparse(gradient) else None


class _NamingTheGradient:
    """Outside a step, a gradient has no name with which to begin the message of an error."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (TypeError, ValueError, IndexError)) and str(error).startswith(
            ("has ", "is ", "adds ", "cannot be ")
        ):
            error.args = (f"the gradient {error}",)


_naming_the_gradient = _NamingTheGradient()


def _widened(value: Any) -> Array:
    array = plain_array(value)
    return array if array.dtype in _FLOATS else array.astype(sum_dtype(array), copy=False)


def add_arrays(x: Any, y: Any) -> Array:
    """The message of an error ends a sentence that names the gradient."""
    x, y = plain_array(x), plain_array(y)
    if x.shape != y.shape:
        raise ValueError(f"adds gradients of shapes {x.shape} and {y.shape}")
    is_plain = x.dtype == y.dtype and x.dtype in _FLOATS
    total: Array = x + y if is_plain else np.add(x, y, dtype=sum_dtype(x, y))
    return total


def _add_rows(x: Rows, y: Rows) -> Rows:
    return rows_of((x._shared_tree(), y._shared_tree()), x._as_dense or y._as_dense)


def _parts(x: Any) -> tuple[tuple[Any, ...], Rows | None, Any]:
    """A gradient's products, its rows and its array."""
    if type(x) is np.ndarray:
        return (), None, x
    if isinstance(x, Sum):
        return x._tree, x.rows, x.dense
    if isinstance(x, Outer) and not is_sparse(x._a):
        return (x,), None, None
    with _naming_the_gradient:
        rows = as_rows(x)
    if rows is None:
        return (), None, x
    return (), rows_of(rows._shared_tree(), rows._as_dense), None


def _add(first: Any, second: Any) -> Any:
    outer, other = (first, second) if type(first) is Outer else (second, first)
    if type(outer) is Outer and (total := small_sum(outer._a, outer._b, other)) is not None:
        return total
    if isinstance(first, Rows) and isinstance(second, Rows):
        return _add_rows(first, second)
    if isinstance(first, (int, float)) and first == 0:  # as `sum` starts with
        return second
    if isinstance(second, (int, float)) and second == 0:
        return first
    if first is None or second is None:
        return NotImplemented
    (x_tree, x_rows, x_dense), (y_tree, y_rows, y_dense) = _parts(first), _parts(second)
    rows = _add_rows(x_rows, y_rows) if x_rows and y_rows else x_rows or y_rows
    dense = y_dense if x_dense is None else x_dense
    if x_dense is not None and y_dense is not None:
        with _naming_the_gradient:
            dense = add_arrays(x_dense, y_dense)
    if x_tree or y_tree:
        is_callers = dense is first or dense is second
        tree = (x_tree, y_tree) if x_tree and y_tree else x_tree or y_tree
        return Sum(tree, rows, snapshot(dense, "K") if is_callers else dense)
    if rows is None or dense is None:
        return rows
    with _naming_the_gradient:
        dense, added = plain_array(dense), rows._joined()
        inputs = [x for x in (dense, added.values, added.weights) if x is not None]
        return _row_lists.add_to(dense.astype(sum_dtype(*inputs)), added)
