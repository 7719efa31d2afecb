"""A user's weights as one float64 vector, and the guards around calling a function of them."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastoptim._fastoptim import Tree, subject
from fastoptim._types import Array, Nest


class Weights:
    """`vector` is a copy of the weights. Flattening and nesting copy too, so nothing is shared."""

    def __init__(self, nest: Nest, noun: str = "weight") -> None:
        self._tree = Tree(nest)
        self._template = nest
        self._live = self._tree.leaves(nest, noun)
        if isinstance(nest, list | tuple) and not hasattr(nest, "_fields") and _is_matrix(nest):
            self._template = np.array(nest)
            self._tree, self._live = Tree(self._template), [self._template]
        arrays = self._arrays(self._template, noun)
        self._shapes = [a.shape for a in arrays]
        self._dtypes = [_working_dtype(a) for a in arrays]
        self._ends = np.cumsum([a.size for a in arrays], dtype=np.intp)
        if not any(a.size for a in arrays):
            raise ValueError(f"there are no {noun}s: every array is empty")
        self.eps = 0.0
        """The rounding unit of the coarsest array that has been flattened."""
        self.vector = self.finite(self._template, noun)

    def _arrays(self, nest: Nest, noun: str) -> list[Array]:
        arrays = []
        for name, leaf in zip(self._tree.names, self._tree.leaves(nest, noun), strict=True):
            arrays.append(np.asarray(leaf))
            if not np.can_cast(arrays[-1].dtype, np.longdouble) or np.ma.is_masked(leaf):
                kind = arrays[-1].dtype if type(leaf) is np.ndarray else type(leaf).__name__
                raise TypeError(f"{subject(noun, name)} must hold real numbers, not {kind}")
        return arrays

    def flat(self, nest: Nest, noun: str) -> Array:
        arrays = self._arrays(nest, noun)
        for name, array, shape in zip(self._tree.names, arrays, self._shapes, strict=True):
            if array.shape != shape:
                raise ValueError(
                    f"{subject(noun, name)} has shape {array.shape} but should have shape {shape}"
                )
            if noun != "direction":
                self.eps = max(self.eps, float(np.finfo(_working_dtype(array)).eps))
        return np.concatenate([a.ravel() for a in arrays], dtype=np.float64, casting="unsafe")

    def finite(self, nest: Nest, noun: str) -> Array:
        vector = self.flat(nest, noun)
        if not (finite := np.isfinite(vector)).all():
            name = self._tree.names[np.searchsorted(self._ends, finite.argmin(), side="right")]
            raise ValueError(f"{subject(noun, name)} holds a NaN or an infinity")
        return vector

    def nest(self, vector: Array) -> Nest:
        parts = np.split(vector, self._ends[:-1])
        arrays = (
            part.astype(dtype).reshape(shape)[()]
            for part, dtype, shape in zip(parts, self._dtypes, self._shapes, strict=True)
        )
        return _with_named_tuples(self._template, self._tree.rebuild(arrays))

    def _writable(self) -> list[Array]:
        return [a for a in self._live if isinstance(a, np.ndarray) and a.flags.writeable]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what a function does to the weights, as when it loads its argument into them."""
        arrays = [(array, np.array(array)) for array in self._writable()]
        containers = [(c, c.copy()) for c in _mutable_containers(self._template)]
        try:
            yield
        finally:
            for array, saved in arrays:
                if not np.array_equal(array, saved):
                    array[...] = saved
            for container, items in containers:
                if isinstance(container, dict):
                    container.update(items)
                else:
                    container[:] = items

    def refuse_if_read_directly(self, name: str, call: Callable[[], Any]) -> None:
        """For a function that its argument did not affect: is it constant, or a closure?"""
        before = call()
        with self.kept():
            rng = np.random.default_rng(0)
            for array in self._writable():
                array[...] = array + rng.uniform(1, 2, array.shape) * (1 + abs(array) / 64)
            after = call()
        if not np.array_equal(before, after):
            raise ValueError(
                f"{name} ignores its argument and reads the weights directly; "
                "compute from the argument, which is a moved copy of them"
            )


def warn_constant(name: str) -> None:
    warnings.warn(
        f"{name} returned the same at every point tried; unless it is really constant there, "
        "it ignores its argument",
        stacklevel=2,
    )


def _working_dtype(array: Array) -> type[np.floating[Any]]:
    return np.float32 if array.dtype.kind not in "biu" and array.itemsize <= 4 else np.float64


def _is_matrix(nest: Nest) -> bool:
    """Whether these are plain numbers, nested as evenly as an array."""
    if all(isinstance(item, numbers.Real) for item in nest):
        return True
    return (
        all(isinstance(item, list | tuple) and _is_matrix(item) for item in nest)
        and len({np.shape(item) for item in nest}) == 1
    )


def _with_named_tuples(template: Nest, nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: _with_named_tuples(template[key], item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(template, "_make", type(nest))(map(_with_named_tuples, template, nest))
    return nest


def _mutable_containers(nest: Nest) -> Iterator[dict[Any, Any] | list[Any]]:
    if isinstance(nest, dict | list):
        yield nest
    if isinstance(nest, Mapping | list | tuple):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _mutable_containers(item)
