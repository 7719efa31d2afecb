"""A user's weights as one float64 vector, and the guards around calling a function of them."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from fastoptim._core.runtime import uninterrupted
from fastoptim._core.tree import Tree, subject
from fastoptim._types import Array, ArrayTree

T = TypeVar("T")

_EPSILONS = {np.float32: 2.0**-23, np.float64: 2.0**-52}


class Weights:
    """`vector` is a copy of the weights. `flat` and `tree` copy too, so nothing is shared."""

    def __init__(self, tree: ArrayTree, noun: str = "weight") -> None:
        self._given, self._tree = tree, Tree(tree)
        if _is_matrix(tree):
            self._given = np.array(tree)
            self._tree = Tree(self._given)
        leaves = self._tree.leaves(self._given, noun)
        self._writable = [a for a in leaves if isinstance(a, np.ndarray) and a.flags.writeable]
        arrays = self._arrays(self._given, noun)
        self._shapes = [a.shape for a in arrays]
        self._dtypes = [_working_dtype(a) for a in arrays]
        self._ends = np.cumsum([a.size for a in arrays], dtype=np.intp)
        self._spans = [slice(*span) for span in pairwise([0, *self._ends.tolist()])]
        if not any(a.size for a in arrays):
            raise ValueError(f"there are no {noun}s: every array is empty")
        self.eps = 0.0
        """The rounding unit of the coarsest array that has been flattened."""
        self.vector = self.finite(self._given, noun)

    def _arrays(self, tree: ArrayTree, noun: str) -> list[Array]:
        arrays = []
        for name, leaf in zip(self._tree.names, self._tree.leaves(tree, noun), strict=True):
            arrays.append(np.asarray(leaf))
            if type(leaf) is np.ndarray and leaf.dtype.kind == "f":
                continue
            if not np.can_cast(arrays[-1].dtype, np.longdouble) or np.ma.is_masked(leaf):
                kind = arrays[-1].dtype if type(leaf) is np.ndarray else type(leaf).__name__
                raise TypeError(f"{subject(noun, name)} must hold real numbers, not {kind}")
        return arrays

    def flat(self, tree: ArrayTree, noun: str) -> Array:
        arrays = self._arrays(tree, noun)
        for name, array, shape in zip(self._tree.names, arrays, self._shapes, strict=True):
            if array.shape != shape:
                raise ValueError(
                    f"{subject(noun, name)} has shape {array.shape} but should have shape {shape}"
                )
            if noun != "direction":
                self.eps = max(self.eps, _EPSILONS[_working_dtype(array)])
        return np.concatenate([a.ravel() for a in arrays], dtype=np.float64, casting="unsafe")

    def finite(self, tree: ArrayTree, noun: str) -> Array:
        vector = self.flat(tree, noun)
        if not (finite := np.isfinite(vector)).all():
            name = self._tree.names[np.searchsorted(self._ends, finite.argmin(), side="right")]
            raise ValueError(f"{subject(noun, name)} holds a NaN or an infinity")
        return vector

    def without_loss(self, result: Any) -> ArrayTree:
        """The result of `grad_fn`, unless it is a loss together with the gradients."""
        if isinstance(result, tuple | list) and len(result) == 2:
            for loss, gradients in (result, result[::-1]):
                is_number = isinstance(loss, numbers.Real) or getattr(loss, "shape", None) == ()
                if is_number and self._fits(gradients) and not self._fits(result):
                    raise TypeError(
                        "grad_fn returned a loss together with the gradients; it must return the "
                        "gradients alone, as in `lambda x: loss_and_grads(x)[1]`"
                    )
        return result

    def _fits(self, tree: Any) -> bool:
        try:
            return [array.shape for array in self._arrays(tree, "gradient")] == self._shapes
        except (TypeError, ValueError):
            return False

    def _split(self, vector: Array) -> list[Array]:
        return [vector[s].astype(dtype) for s, dtype in zip(self._spans, self._dtypes, strict=True)]

    def tree(self, vector: Array) -> Any:
        parts = zip(self._split(vector), self._shapes, strict=True)
        return self._tree.rebuild(part.reshape(shape)[()] for part, shape in parts)

    def rounded(self, vector: Array) -> Array:
        """The values that `tree` gives to a function."""
        return np.concatenate(self._split(vector), dtype=np.float64)

    def preserved(self, work: Callable[[], T]) -> T:
        """Calls `work`, then undoes what it did to the user's arrays and containers."""
        undo = list(_container_resets(self._given))
        undo += [partial(_write_back, array, np.array(array)) for array in self._writable]

        def restore() -> None:
            for action in undo:
                action()

        # Not `finally`, at whose start an interrupt would skip the restoring.
        try:
            result = work()
            restore()
        except BaseException:
            uninterrupted(restore)
            raise
        return result

    def refuse_if_read_directly(self, name: str, call: Callable[[], Any]) -> None:
        """For a function that its argument did not affect: is it constant, or a closure?"""

        def call_with_moved_weights() -> Any:
            rng = np.random.default_rng(0)
            for array in self._writable:
                array[...] = array + rng.uniform(1, 2, array.shape) * (1 + abs(array) / 64)
            return call()

        if not np.array_equal(call(), self.preserved(call_with_moved_weights)):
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


def _is_matrix(tree: ArrayTree) -> bool:
    """Whether these are plain numbers in lists or tuples, nested as evenly as an array."""
    if not isinstance(tree, list | tuple) or hasattr(tree, "_fields"):
        return False
    if all(isinstance(item, numbers.Real) for item in tree):
        return True
    return all(map(_is_matrix, tree)) and len({np.shape(item) for item in tree}) == 1


def _write_back(array: Array, saved: Array) -> None:
    if not np.array_equal(array, saved):  # Spares the file behind a memmap.
        array[...] = saved


def _container_resets(tree: ArrayTree) -> Iterator[Callable[[], None]]:
    """For each mutable container, a function that puts its present items back."""
    if isinstance(tree, Mapping):
        children = list(tree.values())
        if isinstance(tree, dict):
            yield partial(tree.update, dict(tree))
    elif isinstance(tree, list | tuple):
        children = list(tree)
        if isinstance(tree, list):
            yield partial(tree.__setitem__, slice(None), children)
    else:
        fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
        children = [getattr(tree, field.name) for field in fields]
        for field, child in zip(fields, children, strict=True):
            yield partial(object.__setattr__, tree, field.name, child)
    for child in children:
        yield from _container_resets(child)
