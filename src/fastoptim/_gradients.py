"""Gradients that are not stored whole: some rows, a product of two factors, and their sums."""

from typing import Any, Literal

import numpy as np

from fastoptim._types import Array


class _Term:
    """What can be added to an array or to another term, without forming either."""

    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        return _add(self, other)

    def __radd__(self, other: Any) -> Any:
        return _add(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy calls this for `array + term`, `array += term` and its other operations."""
        if ufunc is np.add and method == "__call__" and not options:
            return _add(*inputs)
        if ufunc is np.add and method == "__call__" and isinstance(inputs[1], Rows):
            out = np.positive(inputs[0], **options)
            return inputs[1]._add_to(out)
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
    rows keep their weights and state, and get no weight decay.

    It keeps read-only copies of its arguments, so you may refill them. With `copy=False` it borrows
    them, and they must stay as they are until the step.

    `Rows + Rows` is `Rows`. Added to an array or an `Outer`, it gives a gradient for every row.

    ```python
    table, tokens, d_embeddings = np.zeros((1000, 8)), [7, 3, 7], np.ones((3, 8))
    fastoptim.Adagrad(table).step(fastoptim.Rows(tokens, d_embeddings))
    ```
    """

    __slots__ = ("ids", "values")

    def __init__(self, ids: Any, values: Any, *, copy: bool = True) -> None:
        self.ids = _snapshot(ids, "C") if copy else ids
        self.values = _snapshot(values, "C") if copy else values

    def __repr__(self) -> str:
        return f"Rows({self.ids!r}, {self.values!r})"

    def _flat(self) -> tuple[Array, Array]:
        """One axis of ids, and their values."""
        ids, values = _plain(self.ids), _plain(self.values)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"Rows has ids of dtype {ids.dtype} (they must be plain integers)")
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"Rows has ids of shape {ids.shape} but values of shape {values.shape}"
            )
        return ids.astype(np.int64).ravel(), values.reshape(ids.size, *values.shape[ids.ndim :])

    def _add_to(self, dense: Array) -> Array:
        ids, values = self._flat()
        if not dense.ndim or values.shape[1:] != dense.shape[1:]:
            raise ValueError(
                f"cannot add rows of shape {values.shape[1:]} to an array of shape {dense.shape}"
            )
        if (bad := ids[(ids < 0) | (ids >= len(dense))]).size:
            raise IndexError(f"Rows has row id {bad[0]} but the array has {len(dense)} rows")
        np.add.at(dense, ids, values)
        return dense


class Outer(_Term):
    """The gradient `a.T @ b`, which the step forms a tile at a time and never stores.

    `a` is `(batch, m)`, `b` is `(batch, n)`, and the parameter is `(m, n)`. Leading axes are all
    batch, and two vectors are a batch of one. The factors may have any layout and real dtype.

    It keeps read-only copies of the factors, so you may refill them. With `copy=False` it borrows
    them: they must then stay as they are until the step ends, and cannot be its parameters.

    `+` adds another `Outer`, `Rows` or an array, and `np.asarray` gives the product.

    ```python
    W, x, delta = np.zeros((3, 2)), np.ones((4, 3)), np.ones((4, 2))
    fastoptim.Adam(W).step(fastoptim.Outer(x, delta))  # in place of x.T @ delta
    ```
    """

    __slots__ = ("a", "b")

    def __init__(self, a: Any, b: Any, *, copy: bool = True) -> None:
        self.a = _snapshot(a, "K") if copy else a
        self.b = _snapshot(b, "K") if copy else b

    def __repr__(self) -> str:
        return f"Outer({self.a!r}, {self.b!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an Outer has no array to share: its product must be computed")
        a, b = (x.astype(_sum_dtype(x), copy=False) for x in map(_plain, (self.a, self.b)))
        if not a.ndim or not b.ndim or a.shape[:-1] != b.shape[:-1]:
            raise ValueError(
                f"Outer has factors of shapes {a.shape} and {b.shape}, whose batches differ"
            )
        batch = list(range(a.ndim - 1))
        return np.asarray(np.tensordot(a, b, (batch, batch)), dtype)


class Sum(_Term):
    """What `+` gives where a term is an `Outer`."""

    __slots__ = ("dense", "outers", "rows")

    def __init__(self, outers: tuple[Outer, ...], rows: Rows | None, dense: Any) -> None:
        self.outers, self.rows, self.dense = outers, rows, dense

    def __repr__(self) -> str:
        return " + ".join(repr(x) for x in (*self.outers, self.rows, self.dense) if x is not None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        total = self.outers[0].__array__(copy=copy)
        for term in (*self.outers[1:], self.dense):
            if term is not None:
                total = _add_arrays(total, np.asarray(term))
        return np.asarray(total if self.rows is None else _add(total, self.rows), dtype)


def _snapshot(value: Any, order: Literal["C", "K"]) -> Any:
    """A read-only copy. Anything but an array is returned as it is, for the step to refuse."""
    if type(value) is np.ndarray:
        if not value.flags.c_contiguous and 0 in value.strides:
            # A broadcast array repeats its elements without storing them, and so does its copy.
            stored = value[tuple(slice(None) if step else slice(1) for step in value.strides)]
            return np.broadcast_to(stored.copy(order), value.shape)
        array = value.copy(order)
    elif isinstance(value, _Term):
        return value
    else:
        try:
            if hasattr(value, "untyped_storage"):  # torch's, whose dtype NumPy may lack
                # as_strided refuses a storage that has shrunk, which clone would read past.
                return value.detach().as_strided(value.shape, value.stride()).clone()
            array = np.asanyarray(value).copy(order)
        except (TypeError, ValueError, RuntimeError):
            return value
        if array.dtype == object:
            return value
    array.setflags(write=False)
    return array


def _plain(value: Any) -> Array:
    if np.ma.is_masked(value):
        raise TypeError("a gradient has masked elements (fill them, as with .filled(0))")
    return np.asarray(value)


def _sum_dtype(*arrays: Array) -> np.dtype[Any]:
    """At least float32. Each is widened first, since bfloat16 and float16 have no common type."""
    return np.result_type(*(np.promote_types(x.dtype, np.float32) for x in arrays))


def _add_arrays(x: Any, y: Any) -> Array:
    x, y = _plain(x), _plain(y)
    if x.shape != y.shape:
        raise ValueError(f"cannot add gradients of shapes {x.shape} and {y.shape}")
    total: Array = np.add(x, y, dtype=_sum_dtype(x, y))
    return total


def _add_rows(x: Rows, y: Rows) -> Rows:
    parts = [part for part in (x._flat(), y._flat()) if part[0].size]
    if len({values.shape[1:] for _, values in parts}) > 1:
        raise ValueError(
            f"cannot add rows of shapes {parts[0][1].shape[1:]} and {parts[1][1].shape[1:]}"
        )
    return Rows(*map(np.concatenate, zip(*parts, strict=True)), copy=False) if parts else x


def _as_sum(x: Any) -> Sum:
    if isinstance(x, Sum):
        return x
    if isinstance(x, Outer):
        return Sum((x,), None, None)
    return Sum((), x, None) if isinstance(x, Rows) else Sum((), None, x)


def _add(first: Any, second: Any) -> Any:
    for zero, other in ((first, second), (second, first)):
        if isinstance(zero, int | float) and zero == 0:  # as `sum` starts with
            return other
    if first is None or second is None:
        return NotImplemented
    x, y = _as_sum(first), _as_sum(second)
    rows = _add_rows(x.rows, y.rows) if x.rows and y.rows else x.rows or y.rows
    dense = y.dense if x.dense is None else x.dense
    if x.dense is not None and y.dense is not None:
        dense = _add_arrays(x.dense, y.dense)
    elif (x.outers or y.outers) and (dense is first or dense is second):
        dense = _snapshot(dense, "K")
    if x.outers or y.outers:
        return Sum(x.outers + y.outers, rows, dense)
    if rows is None or dense is None:
        return rows
    dense = _plain(dense)
    return rows._add_to(dense.astype(_sum_dtype(dense, rows._flat()[1])))
