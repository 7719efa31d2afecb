"""A parameter whose rows wait for their steps until they are read."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastoptim._core.waiting import WaitingRows
from fastoptim._state import buffers
from fastoptim._types import Array


class Table(NDArrayOperatorsMixin):
    """An embedding table that gets a dense step's result at the cost of the rows used.

    It keeps a copy of `values`, and is a parameter like any array. `Rows` for a table stand for a
    dense gradient that is zero elsewhere, so momentum and decay go on moving the other rows. Those
    take the steps that they have missed when they are next read.

    `table[ids]` and `np.asarray(table)` give current copies, and `table[ids] = x` writes. Where an
    array would give a view, the copy is read-only. An operator costs a pass over the table.

    ```python
    table, ids = fastoptim.Table(np.zeros((100_000, 8), np.float32)), [7, 3, 7]
    opt = fastoptim.AdamW(table)
    hidden = table[ids]
    opt.step(fastoptim.Rows(ids, 2 * (hidden - 1)))
    ```
    """

    def __init__(self, values: Any) -> None:
        if np.ma.is_masked(values):
            raise TypeError("a Table cannot hold masked elements (use its .data)")
        values = np.asarray(values)
        if values.dtype.kind not in "fc" and values.dtype.name != "bfloat16":
            raise TypeError(f"a Table holds floats, not dtype {values.dtype}")
        if not values.ndim:
            raise ValueError("a Table needs an axis of rows, but the values are 0-d")
        array = buffers.aligned(values.shape, values.dtype.newbyteorder("="))
        array[...] = values
        self._array, self._waiting = array, WaitingRows()

    @property
    def shape(self) -> tuple[int, ...]:
        """As for an array."""
        return tuple(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """As for an array."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """As for an array."""
        return self._array.ndim

    @property
    def size(self) -> int:
        """As for an array."""
        return self._array.size

    def __len__(self) -> int:
        return len(self._array)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        return f"Table(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        extra = {k: v for k, v in vars(self).items() if k not in ("_array", "_waiting")}
        return _restored, (type(self), np.asarray(self)), extra

    def __getitem__(self, key: Any) -> Any:
        ids, key = self._rows_of(key)
        if key is ids and ids is not None:
            return self._waiting.catch_up(ids, then=partial(self._array.take, ids, 0))

        def read() -> Any:
            found = self._array[key]
            return _read_only(found.copy()) if np.may_share_memory(found, self._array) else found

        return self._waiting.catch_up(ids, then=read)

    def __setitem__(self, key: Any, values: Any) -> None:
        ids, key = self._rows_of(key)
        values = np.asarray(values, self.dtype)
        self._waiting.catch_up(ids, then=partial(self._array.__setitem__, key, values))

    def _rows_of(self, key: Any) -> tuple[Array | None, Any]:
        """The rows that an index reaches, or None if it may be all. Also the index, converted."""
        if type(key) is np.ndarray and key.dtype.kind in "iu":  # the usual case, found quickly
            return (ids := key.astype(np.int64, "C")), ids
        first, *others = key if isinstance(key, tuple) and key else (key,)
        if isinstance(first, slice):
            return None if first == slice(None) else np.arange(*first.indices(len(self))), key
        if isinstance(first, Integral) and not isinstance(first, bool):
            return np.array(int(first) % max(len(self), 1), np.int64), key
        ids = np.asarray(first)
        if ids.dtype.kind in "iu":
            ids = ids.astype(np.int64, "C")
            return ids, (ids, *others) if others else ids
        if ids.dtype == bool and ids.ndim == 1:
            return np.flatnonzero(ids), (ids, *others)
        return None, key

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Table's values can only be copied, since a view would go stale")
        array: Array = self._waiting.catch_up(then=partial(np.array, self._array, dtype))
        return array if copy or array.dtype != self.dtype else _read_only(array)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Computes on copies, and writes back those that are outputs."""
        outputs = inputs[:1] if method == "at" else options.get("out", ())
        copies = {id(x): np.array(x) for x in (*inputs, *outputs) if isinstance(x, Table)}
        if "out" in options:
            options["out"] = tuple(copies.get(id(x), x) for x in outputs)
        result = getattr(ufunc, method)(*(copies.get(id(x), x) for x in inputs), **options)
        for table in (x for x in outputs if isinstance(x, Table)):
            table[...] = copies[id(table)]
            result = table if result is copies[id(table)] else result
        return result


def _read_only(array: Array) -> Array:
    """For a copy where an array would give a view, since a write to it would be lost."""
    array.flags.writeable = False
    return array


def is_writable(leaf: Any) -> bool:
    """Whether it is an array or a table that takes `leaf[...] = values`."""
    return isinstance(leaf, Table) or (isinstance(leaf, np.ndarray) and leaf.flags.writeable)


def _restored(kind: type[Table], values: Array) -> Table:
    """A subclass's constructor may take other arguments."""
    table = object.__new__(kind)
    Table.__init__(table, values)
    return table
