"""Exponentially weighted averages of a series and of a stream."""

import math
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core.ewma import ewma as _ewma
from fastoptim._core.tree import Tree, subject
from fastoptim._types import Array, ArrayTree


def _average_dtype(x: Array, what: str) -> type[np.floating[Any]]:
    if not np.can_cast(x.dtype, np.longdouble):
        remedy = " (convert it with .astype(float))" if x.dtype == object else ""
        raise TypeError(f"{what} must hold real numbers, but has dtype {x.dtype}{remedy}")
    return np.float32 if x.dtype.kind not in "biu" and x.itemsize <= 4 else np.float64


def ewma(x: Any, beta: float, axis: int = 0, bias_correction: bool = True) -> Array:
    """The exponentially weighted average of a series, at each of its points.

    `v = beta*v + (1 - beta)*x[t]` starts from 0, and `bias_correction` divides it by
    `1 - beta**t`. That equals pandas' `ewm(alpha=1 - beta).mean()`, and as there a NaN or masked
    value is a gap: the last average is repeated, and the past goes on fading. The arithmetic is
    float64; the result is float32 for floats of up to 32 bits, and else float64.

    ```python
    assert np.allclose(fastoptim.ewma([1, 4], beta=0.5), [1, 3])
    ```
    """
    beta = _checks.decay("beta", beta)
    corrected = _checks.flag("bias_correction", bias_correction)
    series = np.asarray(x)
    dtype = _average_dtype(series, "x")
    if not series.ndim:
        raise ValueError("x must be a series, not one number; fastoptim.EMA takes one at a time")
    axis = _checks.integer("axis", axis, -series.ndim, series.ndim - 1) % series.ndim
    if isinstance(x, np.ma.MaskedArray):
        series = np.where(x.mask, np.nan, series)
    shape = series.shape
    blocks = series.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    return _ewma(blocks, beta, corrected).reshape(shape).astype(dtype, copy=False)


class EMA:
    """The average that `ewma` gives, of values that arrive one at a time.

    A value is a number, an array, or any container of them that an optimizer takes. All have the
    structure and shapes of the first. The average is kept in float64, since float32 would stop
    following small changes when `beta` is close to 1; `value` has the dtypes that `ewma` gives.

    ```python
    smooth = fastoptim.EMA(beta=0.5)
    for loss in (1, 4):
        smooth.update(loss)
    assert np.isclose(smooth.value, 3)
    ```
    """

    def __init__(self, beta: float, bias_correction: bool = True) -> None:
        self._beta = _checks.decay("beta", beta)
        self._corrected = _checks.flag("bias_correction", bias_correction)
        self._count = 0
        self._mean: Any = None
        self._dtypes: list[type[np.floating[Any]]] = []

    def update(self, x: ArrayTree) -> None:
        """Takes in a value. One with a NaN or an infinity raises FloatingPointError instead."""
        if x is None:
            raise TypeError("the value is None; nothing was updated")
        tree = Tree(self._mean if self._count else x)
        names = [subject("value", name) for name in tree.names]
        values = list(map(_real_array, names, tree.leaves(x, "value")))
        if self._count:
            means, dtypes = tree.leaves(self._mean, "value"), self._dtypes
        else:
            means = [np.zeros(value.shape) for value in values]
            dtypes = list(map(_average_dtype, values, names))
        gain = self._gain()
        with np.errstate(all="ignore"):
            means = [_moved(*each, gain) for each in zip(names, means, values, strict=True)]
        # One call, which an interrupt cannot split.
        vars(self).update(_mean=tree.rebuild(means), _dtypes=dtypes, _count=self._count + 1)

    def _gain(self) -> float:
        """The next value's share of the average."""
        if not self._corrected or not self._beta:
            return 1 - self._beta
        if not self._count:
            return 1.0
        return (1 - self._beta) / -math.expm1((self._count + 1) * math.log(self._beta))

    @property
    def value(self) -> ArrayTree:
        """A copy of the average, in the structure of the values. A single number is a float."""
        if not self._count:
            raise ValueError("the average has no value before the first update")
        tree = Tree(self._mean)
        return tree.rebuild(map(_rounded, tree.leaves(self._mean, "value"), self._dtypes))


def _real_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array ({error}); nothing was updated") from error
    if value is None:
        problem = "is None"
    elif np.ma.is_masked(value):
        problem = "has masked elements"
    elif not np.can_cast(array.dtype, np.longdouble):
        problem = f"has dtype {array.dtype} (it must hold real numbers)"
    else:
        return array
    raise TypeError(f"{name} {problem}; nothing was updated")


def _moved(name: str, mean: Array, value: Array, gain: float) -> Array:
    """A new array that holds `mean + gain*(value - mean)`."""
    if value.shape != mean.shape:
        raise ValueError(
            f"{name} has shape {value.shape} but the earlier values had shape {mean.shape}; "
            "nothing was updated"
        )
    moved = value.astype(np.float64)
    if gain != 1:
        moved -= mean
        moved *= gain
        moved += mean
    if not (finite := np.isfinite(moved)).all():
        # The difference overflows only between opposite signs, where this form cannot.
        np.copyto(moved, (1 - gain) * mean + gain * value.astype(np.float64), where=~finite)
        if not np.isfinite(moved).all():
            raise FloatingPointError(
                f"{name} has elements that are NaN or infinite; nothing was updated"
            )
    return moved


def _rounded(mean: Array, dtype: type[np.floating[Any]]) -> Array | float:
    if not mean.ndim:
        return float(mean)
    with np.errstate(all="ignore"):
        rounded = mean.astype(dtype)
    # Later values may have had a wider dtype than the first, and be beyond its range.
    return rounded if np.isfinite(rounded).all() else mean.copy()
