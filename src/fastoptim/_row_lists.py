"""The one form of every sparse gradient, and the reading of `scipy.sparse` matrices into it.

Nothing here imports SciPy. The message of each error ends a sentence that names the gradient.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastoptim._tensors import as_ndarray, is_tensor
from fastoptim._types import Array

_EXPANDED_ELEMENTS = 1 << 16  # of pooled rows at a time, when they are added to an array


class RowList(NamedTuple):
    """Row ids with their gradients.

    Attributes:
        values: A row for each id or, if there are offsets, for each bag of ids.
        offsets: Bag `k` has the ids from `offsets[k]` up to `offsets[k + 1]`.
        weights: For bags, a factor for each id.
        height: The number of rows that the parameter must have, if the gradient tells.
    """

    ids: Any
    values: Any
    offsets: Any = None
    weights: Any = None
    height: int | None = None


def plain_array(value: Any) -> Array:
    """Converts anything that stands for an array, without a copy where that is possible."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return as_ndarray(value)
    if is_sparse(value):
        rows = stored_rows(value)
        return add_to(np.zeros(value.shape, sum_dtype(rows.values)), flattened(rows))
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise TypeError("has masked elements (fill them, as with .filled(0))")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"is not an array ({error})") from error


def sum_dtype(*arrays: Array) -> np.dtype[Any]:
    """At least float32. Each is widened first, since bfloat16 and float16 have no common type."""
    return np.result_type(*(np.promote_types(x.dtype, np.float32) for x in arrays))


def integers(value: Any, name: str) -> Array:
    array = plain_array(value)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"has {name} of dtype {array.dtype} (they must be plain integers)")
    return array.astype(np.int64, copy=False)


def flattened(rows: RowList) -> RowList:
    """Checks all but the range of the ids, and returns arrays with one axis of ids."""
    ids, values = integers(rows.ids, "ids"), plain_array(rows.values)
    if rows.offsets is not None:
        offsets = integers(rows.offsets, "offsets")
        weights = None if rows.weights is None else plain_array(rows.weights).ravel()
        if not values.ndim or not _are_offsets(offsets, len(values)) or offsets[-1] != ids.size:
            raise ValueError("has offsets that do not divide its ids among its rows of values")
        if weights is not None and weights.size != ids.size:
            raise ValueError(f"has {weights.size} weights for {ids.size} ids")
        return RowList(ids.ravel(), values, offsets, weights, rows.height)
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"has ids of shape {ids.shape} but values of shape {values.shape}")
    count, bags = ids.size, None
    if values.size and ids.ndim and not values.strides[ids.ndim - 1]:
        # The values are broadcast along the last axis of the ids, so that axis is a bag.
        count, bags = ids.size // ids.shape[-1], np.arange(0, ids.size + 1, ids.shape[-1])
        values = values[(slice(None),) * (ids.ndim - 1) + (slice(1),)]
    values = values.reshape(count, *values.shape[ids.ndim :])
    return RowList(ids.ravel(), values, bags, None, rows.height)


def _are_offsets(offsets: Array, count: int) -> bool:
    has_ends = offsets.shape == (count + 1,) and offsets[0] == 0
    return has_ends and not np.count_nonzero(offsets[1:] < offsets[:-1])


def joined(parts: Sequence[RowList]) -> RowList:
    """The sum of flattened lists. If one has bags, the others' ids become bags of one."""
    heights = {part.height for part in parts} - {None}
    if len(heights) > 1:
        raise ValueError(f"adds gradients with different numbers of rows, {heights}")
    height = heights.pop() if heights else None
    parts = [part for part in parts if part.ids.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]._replace(height=height)
    if len(shapes := {part.values.shape[1:] for part in parts}) > 1:
        raise ValueError(f"adds rows of different shapes, {sorted(shapes)}")
    offsets = weights = None
    if any(part.offsets is not None for part in parts):
        sizes = [np.ones_like(p.ids) if p.offsets is None else np.diff(p.offsets) for p in parts]
        offsets = np.concatenate([[0], *sizes]).cumsum()
    if any(part.weights is not None for part in parts):
        weights = _concatenated(
            [np.ones(p.ids.size, np.float32) if p.weights is None else p.weights for p in parts]
        )
    ids = np.concatenate([part.ids for part in parts])
    return RowList(ids, _concatenated([part.values for part in parts]), offsets, weights, height)


def _concatenated(arrays: list[Array]) -> Array:
    of_each_dtype = {x.dtype: x for x in arrays}.values()
    return np.concatenate(
        arrays, dtype=sum_dtype(*of_each_dtype) if len(of_each_dtype) > 1 else None
    )


def values_by_id(rows: RowList, start: int = 0, stop: int | None = None) -> Array:
    """A row of values for each id of a flattened list, or for a slice of its ids."""
    values: Array = rows.values
    if rows.offsets is None:
        return values[start:stop]
    positions = np.arange(*slice(start, stop).indices(len(rows.ids)))
    values = values[np.searchsorted(rows.offsets, positions, "right") - 1]
    if rows.weights is not None:
        weights = rows.weights[start:stop].reshape(-1, *[1] * (values.ndim - 1))
        values = np.multiply(values, weights, dtype=sum_dtype(values, weights))
    return values


def add_to(dense: Array, rows: RowList) -> Array:
    """Adds a flattened list to an array, in place."""
    ids, row_shape = rows.ids, rows.values.shape[1:]
    if not dense.ndim or row_shape != dense.shape[1:] or rows.height not in (None, len(dense)):
        count = "" if rows.height is None else f"{rows.height} "
        raise ValueError(
            f"has {count}rows of shape {row_shape} but is added to an array of shape {dense.shape}"
        )
    for term in (x for x in (rows.values, rows.weights) if x is not None):
        # `np.add.at` would drop a fraction or an imaginary part, where `+=` refuses.
        if dense.dtype.kind != "V" and not np.can_cast(term.dtype, dense.dtype, "same_kind"):
            raise TypeError(f"has dtype {term.dtype} but is added in place to {dense.dtype}")
    if (bad := ids[(ids < 0) | (ids >= len(dense))]).size:
        raise IndexError(f"has row id {bad[0]} but is added to an array of {len(dense)} rows")
    step = 1 + _EXPANDED_ELEMENTS * len(dense) // (dense.size or 1)
    for start in range(0, len(ids), step):
        np.add.at(dense, ids[start : start + step], values_by_id(rows, start, start + step))
    return dense


# scipy.sparse. Its compiled code trusts a matrix's indices, so they are checked first.


def is_sparse(value: Any) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def copy_of_sparse(matrix: Any) -> Any:
    if matrix.format != "csr":
        return matrix.copy()
    result = copy.copy(matrix)  # `matrix.copy()` would take as long as a small step.
    result.indptr, result.data = matrix.indptr.copy(), matrix.data.copy()
    result.indices = matrix.indices.astype(np.promote_types(matrix.indices.dtype, np.int64))
    return result


def _malformed(why: str) -> ValueError:
    return ValueError(f"has a malformed sparse matrix ({why})")


def _compressed(matrix: Any) -> tuple[Array, Array, Array]:
    """A CSR or CSC matrix's `indptr`, `indices` and `data`, checked but for the indices' range."""
    indptr, indices, data = integers(matrix.indptr, "offsets"), matrix.indices, matrix.data
    lines = matrix.shape[matrix.format == "csc"] if matrix.ndim == 2 else 1
    if not _are_offsets(indptr, lines):
        raise _malformed(f"its indptr must be {lines + 1} numbers that rise from 0")
    count = int(indptr[-1])
    if indices.ndim != 1 or indices.shape != data.shape or len(data) < count:
        raise _malformed(f"its indices and data must each have {count} elements")
    return indptr, indices[:count], data[:count]


def _checked(index: Array, data: Array, length: int) -> Array:
    index = integers(index, "indices")
    if index.shape != data.shape or index.ndim != 1:
        raise _malformed("it must have one index on each axis for each value")
    if index.size and not 0 <= index.min() <= index.max() < length:
        raise _malformed(f"an index is outside an axis of length {length}")
    return index


def _coordinates(matrix: Any) -> tuple[list[Array], Array]:
    """The checked indices of the stored elements on each axis, and their values."""
    if matrix.format in ("csr", "csc"):
        indptr, indices, data = _compressed(matrix)
        lines = np.flatnonzero(indptr[1:] != indptr[:-1])
        axes = [np.repeat(lines, indptr[lines + 1] - indptr[lines]), indices][-matrix.ndim :]
        axes = axes if matrix.format == "csr" else axes[::-1]
    else:
        matrix = matrix.tocoo(copy=False)
        data, axes = matrix.data, [matrix.row, matrix.col] if matrix.ndim == 2 else matrix.coords
    return [_checked(x, data, length) for x, length in zip(axes, matrix.shape, strict=True)], data


def stored_rows(matrix: Any) -> RowList:
    """The rows in which a sparse array stores an element. It shares no memory with the array."""
    (first, *others), data = _coordinates(matrix)
    height, *row_shape = matrix.shape
    if all(length == 1 for length in row_shape):
        return RowList(first.copy(), data.reshape(-1, *row_shape).copy(), height=height)
    ids = first[np.flatnonzero(np.diff(first, prepend=-1))]  # Most formats keep a row together.
    ids = np.unique(ids)
    values = np.zeros((len(ids), *row_shape), sum_dtype(data))
    places = np.ravel_multi_index((np.searchsorted(ids, first), *others), values.shape)
    np.add.at(values.reshape(-1), places, data.astype(values.dtype, copy=False))
    return RowList(ids, values, height=height)


def product_rows(a: Any, b: Any) -> RowList:
    """`a.T @ b` for a sparse `a`: each of its rows is a bag, whose gradient is that row of `b`."""
    b = plain_array(b)
    if a.ndim == 1:
        (ids,), data = _coordinates(a)
        return RowList(ids, b[None], np.array([0, len(ids)]), data, a.shape[0])
    if a.ndim > 2 or b.shape[:1] != a.shape[:1]:
        raise ValueError(
            f"has factors of shapes {a.shape} and {b.shape} (a sparse factor must be a matrix with "
            "a row for each row of the other)"
        )
    if a.format != "csr":
        _coordinates(a)
        a = a.tocsr()
    indptr, indices, data = _compressed(a)
    return RowList(indices, b, indptr, data, a.shape[1])
