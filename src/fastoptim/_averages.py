"""Exponentially weighted averages of a series and of a stream."""

import math
from typing import Any

import numpy as np

from fastoptim import _checks, _fastoptim
from fastoptim._fastoptim import Policy, Settings, Tree, TreeEngine, subject
from fastoptim._types import Array, Nest

# With these settings a step is p -= lr*(p - x): one compiled pass over a whole nest.
_PLAIN = {"momentum": 0, "dampening": 0, "nesterov": 0, "lr_in_velocity": 0}
_TOWARDS = (Settings("sgd", _PLAIN, (), weight_decay=1, maximize=True),)
# With these it is p = (1 - lr)*p + lr*x, which at lr = 1 gives x however large p was.
_REPLACE = (Settings("sgd", _PLAIN, (), weight_decay=1, decoupled=True, maximize=True),)
_ALL_OR_NOTHING = Policy(clip_norm=math.inf)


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
    return _fastoptim.ewma(blocks, beta, corrected).reshape(shape).astype(dtype, copy=False)


class EMA:
    """The average that `ewma` gives, of values that arrive one at a time.

    A value is a number, an array, or lists, tuples and dicts of them. All have the structure and
    shapes of the first. The average is kept in float64, since float32 would stop following small
    changes when `beta` is close to 1; `value` has the dtypes that `ewma` would give.
    """

    def __init__(self, beta: float, bias_correction: bool = True) -> None:
        self._beta = _checks.decay("beta", beta)
        self._corrected = _checks.flag("bias_correction", bias_correction)
        self._count = 0
        self._mean: Nest = None
        self._dtypes: list[type[np.floating[Any]]] = []
        self._engine: TreeEngine | None = None

    def update(self, x: Nest) -> None:
        """Takes in a value. One with a NaN or an infinity raises FloatingPointError instead."""
        if not self._count:
            self._start(x)
        mean = self._mean
        engine = self._engine or TreeEngine(mean, "value")
        for name, leaf in zip(engine.tree.names, engine.tree.leaves(x, "value"), strict=True):
            if leaf is None:
                raise TypeError(f"{subject('value', name)} is None; nothing was updated")
        gain = self._gain()
        engine.step(mean, x, 1.0, _REPLACE if gain == 1 else _TOWARDS, (gain,), _ALL_OR_NOTHING)
        self._engine = engine
        self._count += 1

    def _gain(self) -> float:
        """The next value's share of the average."""
        if not self._corrected or not self._beta:
            return 1 - self._beta
        if not self._count:
            return 1.0
        return (1 - self._beta) / -math.expm1((self._count + 1) * math.log(self._beta))

    @property
    def value(self) -> Nest:
        """A copy of the average, in the structure of the values. A single number is a float."""
        if not self._count:
            raise ValueError("the average has no value before the first update")
        tree = Tree(self._mean)
        return tree.rebuild(
            mean.astype(dtype) if mean.ndim else float(mean)
            for mean, dtype in zip(tree.leaves(self._mean, "value"), self._dtypes, strict=True)
        )

    def _start(self, x: Nest) -> None:
        tree = Tree(x)
        arrays = [np.asarray(leaf) for leaf in tree.leaves(x, "value")]
        self._dtypes = [
            _average_dtype(a, subject("value", name)) if a.ndim else np.float64
            for name, a in zip(tree.names, arrays, strict=True)
        ]
        self._mean = tree.rebuild(np.zeros_like(a, np.float64) for a in arrays)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None}
