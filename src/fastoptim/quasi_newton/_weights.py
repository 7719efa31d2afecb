"""A container of arrays as the solver's flat vectors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastoptim import _checks, kernels
from fastoptim._core.overlap import Region, refuse_overlap
from fastoptim._core.quasi_newton import Solver, why_not_weights, why_not_writable
from fastoptim._core.training import copy_all
from fastoptim._core.tree import Tree, a_kind, subject
from fastoptim._table import Table
from fastoptim._types import Array, ArrayTree

_EPSILONS = {"bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}
_NOT_TWO_SIDES = (
    "bounds must be (lower, upper), and not a pair for each weight as in SciPy; "
    "give the two sides as numbers or NumPy arrays"
)


def checked_arrays(tree: Tree, params: ArrayTree) -> list[Array]:
    arrays, regions = [], []
    for name, leaf in zip(tree.names, tree.leaves(params, "parameter"), strict=True):
        what = subject("parameter", name)
        if isinstance(leaf, Table):
            leaf = leaf._array
        if problem := why_not_weights(leaf):
            raise TypeError(f"{what} {problem}")
        if leaf.real.dtype.name not in _EPSILONS:
            raise TypeError(f"{what} has dtype {leaf.dtype} (it must be float32 or float64)")
        if problem := why_not_writable(leaf):
            raise ValueError(f"{what} {problem}")
        arrays.append(np.asarray(leaf))
        if leaf.size:
            regions.append(Region(what, leaf.ctypes.data, leaf.shape, leaf.strides, leaf.itemsize))
    refuse_overlap(regions, [])
    return arrays


class Weights:
    """The arrays, and a new solver for them. The solver calls `start`, `write` and `evaluate`."""

    function: Callable[[], Any]

    def __init__(
        self, params: ArrayTree, history: int | None, self_scaling: bool, bounds: Any
    ) -> None:
        self.params, self.tree = params, Tree(params)
        self.arrays = checked_arrays(self.tree, params)
        self._leaves, self._layout = self._found()
        sides = (None, None) if bounds is None else bounds
        if not isinstance(sides, list | tuple | np.ndarray) or len(sides) != 2:
            raise ValueError(_NOT_TWO_SIDES)
        self.bounded = any(side is not None for side in sides)
        epsilons = [_EPSILONS[a.real.dtype.name] for a in self.arrays if a.size] or [0]
        dtype = np.float32 if min(epsilons) > _EPSILONS["float64"] else np.float64
        size = sum(a.nbytes // a.real.itemsize for a in self.arrays)
        self.solver = Solver(size, dtype, history, self_scaling, self.bounded, max(epsilons))
        self._trial = self._split(self.solver.trial)
        self._gradients = self._split(self.solver.trial_gradient)
        self._pairs = list(zip(self.arrays, self._trial, strict=True))
        self._narrow = [(a, part) for a, part in self._pairs if a.dtype != part.dtype]
        if self.bounded:
            self._set_bounds(*sides)

    def _found(self) -> tuple[list[Any], list[Any]]:
        leaves = self.tree.leaves(self.params, "parameter")
        for table in (leaf for leaf in leaves if isinstance(leaf, Table)):
            table._waiting.catch_up()  # Another optimizer may have left rows waiting.
        return leaves, [
            (id(a), a.shape, a.dtype, a.flags.writeable) if isinstance(a, np.ndarray) else id(a)
            for a in leaves
        ]

    def are_current(self) -> bool:
        """Whether the container still holds these arrays."""
        return self._found()[1] == self._layout

    def refuse_if_replaced(self, by: str) -> None:
        if not self.are_current():
            raise RuntimeError(
                f"{by} put another array in the container during the run; change a parameter in "
                "place, as in `params[name][...] = values`"
            )

    def refuse_if_renamed(self, old: "Weights") -> None:
        before = dict(zip(map(id, old.arrays), old.tree.names, strict=True))
        for name, array in zip(self.tree.names, self.arrays, strict=True):
            if (earlier := before.get(id(array), name)) != name:
                raise ValueError(
                    f"parameter {name!r} was {earlier!r}, and the history cannot follow it; keep "
                    "each array in its place, or make a new optimizer"
                )

    def shapes(self) -> dict[str, list[int]]:
        """A complex array has a last axis of 2."""
        named = zip(self.tree.names, self._trial, strict=True)
        return {name: [*a.shape, *[2] * np.iscomplexobj(a)] for name, a in named}

    def _split(self, vector: Array) -> list[Array]:
        """Views like the arrays. They lie in the order of the names, as a dict's order may vary."""
        parts, start = {}, 0
        for name, array in sorted(zip(self.tree.names, self.arrays, strict=True)):
            dtype = np.result_type(vector, np.complex64 if np.iscomplexobj(array) else vector)
            parts[name] = np.ndarray(array.shape, dtype, vector, start)
            start += parts[name].nbytes
        return [parts[name] for name in self.tree.names]

    def _set_bounds(self, lower: Any, upper: Any) -> None:
        is_lone_pair = self.tree.names == ("",) and self.arrays[0].size == 2
        if is_lone_pair and isinstance(lower, list | tuple) and isinstance(upper, list | tuple):
            raise ValueError(_NOT_TWO_SIDES)
        sides = [
            [side] * len(self.arrays)
            if side is None or isinstance(side, int | float) or getattr(side, "ndim", 1) == 0
            else self.tree.leaves(side, "bound")
            for side in (lower, upper)
        ]
        parts = self._split(self.solver.lower), self._split(self.solver.upper)
        for name, array, low, high, *out in zip(
            self.tree.names, self.arrays, *sides, *parts, strict=True
        ):
            ends = representable_bounds(low, high, array, subject("parameter", name))
            for part, end in zip(out, ends, strict=True):
                part.real = end
                if np.iscomplexobj(part):
                    part.imag = end

    def read(self) -> None:
        for array, part in self._pairs:
            part[...] = array

    def write(self) -> None:
        if copy_all(self.arrays, self._trial):
            return
        for array, part in self._pairs:
            array[...] = part
        for array, part in self._narrow:  # The solver must know the point that is evaluated.
            part[...] = array

    def start(self) -> float:
        self.read()
        if self.bounded:
            trial = self.solver.trial
            np.clip(trial, self.solver.lower, self.solver.upper, out=trial)
            self.write()
        return self.evaluate()

    def evaluate(self) -> float:
        returned = self.function()
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"loss_and_grads must return (loss, grads), not {a_kind(returned)}")
        loss, grads = returned
        if shape := getattr(loss, "shape", ()):
            raise TypeError(f"the loss must be one number, but has shape {tuple(shape)}")
        loss = float(loss) if isinstance(loss, float) else _checks.number("the loss", loss)
        if math.isfinite(loss):  # The gradients of any other loss may be anything.
            leaves = self.tree.leaves(grads, "gradient")
            if set(map(type, leaves)) == {np.ndarray} and copy_all(self._gradients, leaves):
                return loss
            for name, part, g in zip(self.tree.names, self._gradients, leaves, strict=True):
                if type(g) is np.ndarray and g.shape == part.shape and g.dtype == part.dtype:
                    part[...] = g
                else:
                    _convert_gradient(part, g, name)
        return loss


def _convert_gradient(part: Array, given: Any, name: str) -> None:
    """A step of SGD from zero takes every kind of gradient that the other optimizers take."""
    part[...] = 0
    if given is None:
        return
    halves = (
        [(part.real, np.real(given)), (part.imag, np.imag(given))] if np.iscomplexobj(part) else []
    )
    try:
        for p, g in halves or [(part, given)]:
            kernels.sgd(p, g, lr=1.0, maximize=True, nonfinite="propagate")
    except (TypeError, ValueError, IndexError) as error:
        raise type(error)(str(error).replace(" 'p'", f" {name!r}" if name else "")) from None


def representable_bounds(low: Any, high: Any, array: Array, what: str) -> list[Array]:
    """Rounds the bounds inwards to the array's dtype, so that its values obey the exact ones."""
    exact, inward, dtype = [], [], array.real.dtype
    for side, sign in (low, -1), (high, 1):
        try:
            end = np.asarray(sign * np.inf if side is None else side).astype(float, casting="safe")
            np.broadcast_to(end, array.shape)
        except (TypeError, ValueError):
            raise ValueError(
                f"a bound of {what} must be None, a number, or real numbers of shape {array.shape}"
            ) from None
        exact.append(end)
        # The kernels read subnormal numbers as zero.
        tiny = np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).tiny
        end = np.where(abs(end) < tiny, np.where(sign * end < 0, -sign * float(tiny), 0), end)
        with np.errstate(over="ignore"):
            near = end.astype(dtype)
            moved = np.nextafter(near, np.array(-sign * np.inf, dtype))
        inward.append(np.where(sign * near.astype(float) > sign * end, moved, near))
    if not np.all((exact[0] <= exact[1]) & (exact[0] < np.inf) & (exact[1] > -np.inf)):
        raise ValueError(f"the bounds of {what} must be (lower, upper) around a finite number")
    # Equal bounds that the dtype cannot hold fix the weight at the next number that it can.
    return [inward[0], np.maximum(*inward)]
