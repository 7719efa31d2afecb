"""Exponentially weighted averages of a series and of a stream."""

import math
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core import training as core
from fastoptim._types import Array, ArrayTree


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
    if not np.can_cast(series.dtype, np.longdouble):
        remedy = " (convert it with .astype(float))" if series.dtype == object else ""
        raise TypeError(f"x must hold real numbers, but has dtype {series.dtype}{remedy}")
    dtype = core.average_dtype(series)
    if not series.ndim:
        raise ValueError("x must be a series, not one number; fastoptim.EMA takes one at a time")
    axis = _checks.integer("axis", axis, -series.ndim, series.ndim - 1) % series.ndim
    if isinstance(x, np.ma.MaskedArray):
        series = np.where(x.mask, np.nan, series)
    shape = series.shape
    blocks = series.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    return core.ewma(blocks, beta, corrected).reshape(shape).astype(dtype, copy=False)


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
        beta, corrected = (
            _checks.decay("beta", beta),
            _checks.flag("bias_correction", bias_correction),
        )
        self._stream = core.Stream(beta, corrected)

    def update(self, x: ArrayTree) -> None:
        """Takes in a value. One with a NaN or an infinity raises FloatingPointError instead."""
        self._stream.update(x)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        return state | state.pop("_stream").state()  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        keys = "_beta", "_corrected", "_count", "_mean", "_dtypes"
        self._stream = core.Stream(*map(vars(self).pop, keys))

    @property
    def value(self) -> ArrayTree:
        """A copy of the average, in the structure of the values. A single number is a float."""
        stream = self._stream
        if not stream.count:
            raise ValueError("the average has no value before the first update")
        return stream.tree.rebuild(map(_rounded, stream.means, stream.dtypes))


def _rounded(mean: Array, dtype: type[np.floating[Any]]) -> Array | float:
    if not mean.ndim:
        return float(mean)
    with np.errstate(all="ignore"):
        rounded = mean.astype(dtype, "C")
    # Later values may have had a wider dtype than the first, and be beyond its range.
    return rounded if np.isfinite(rounded).all() else mean.copy()
