"""The rules whose move depends on a whole parameter."""

import math
from typing import Any

import numpy as np

from fastoptim.reference._elementwise import adam_move
from fastoptim.reference._shared import (
    Array,
    norm_of,
    subtract,
    unmasked,
    update_number,
    with_shared_options,
)


def _rms(x: Array) -> float:
    return norm_of(x) / math.sqrt(x.size)


# fmt: off
@with_shared_options
def adafactor(
    p: Array, g: Array, variance: Array | None = None, row_var: Array | None = None,
    col_var: Array | None = None, *, step: int | None = None, lr: float = 1e-2,
    beta2_decay: float = -0.8, eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0,
    scale_parameter: bool = True, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adafactor`. A vector needs `variance`, a matrix the others."""
    t = update_number(step)
    if not p.size:
        return
    gain = math.pow(t, beta2_decay)
    eps1 = float(np.finfo(p.dtype).eps) if eps[0] is None else eps[0]
    if p.ndim < 2:
        assert variance is not None, "a vector needs variance"
        variance[...] = (1 - gain) * variance + gain * g * g
    else:
        assert row_var is not None, "a matrix needs row_var"
        assert col_var is not None, "a matrix needs col_var"
        row_var[...] = (1 - gain) * row_var + gain * np.mean(g * g, -1, keepdims=True)
        col_var[...] = (1 - gain) * col_var + gain * np.mean(g * g, -2, keepdims=True)
        least = eps1 if scale_parameter else eps1**2
        variance = row_var / np.maximum(np.mean(row_var, -2, keepdims=True), least) * col_var
    u = g / np.maximum(np.sqrt(variance), eps1)
    size = max(eps[1], _rms(unmasked(p))) * min(lr, 1 / math.sqrt(t)) if scale_parameter else lr
    subtract(p, size / max(1, _rms(u) / d) * u, lr * weight_decay)


@with_shared_options
def lamb(
    p: Array, g: Array, m: Array, v: Array, *, step: int | None = None, lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6, adamw: bool = False,
    weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.LAMB`."""
    q = unmasked(p)
    u = adam_move(g, m, v, None, step, 1.0, betas, eps, False, True, "outside") + weight_decay * q
    weights, move = norm_of(q), norm_of(u)
    p -= lr * (weights / move if weights and move and not adamw else 1) * u


@with_shared_options
def muon(
    p: Array, g: Array, m: Array, v: Array | None = None, *, step: int | None = None,
    lr: float = 1e-3, momentum: float = 0.95, nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315), eps: float = 1e-7,
    ns_steps: int = 5, adjust_lr_fn: str | None = None, matrix_axes: Any = None,
    adamw: bool = False, adamw_betas: tuple[float, float] = (0.9, 0.999), adamw_eps: float = 1e-8,
    weight_decay: float = 0.1,
) -> None:
    """One update of `fastoptim.Muon`. `v` is needed where that takes AdamW."""
    if adamw or p.ndim < 2 or (p.ndim > 2 and matrix_axes is None):
        assert v is not None, "AdamW needs v"
        move = adam_move(g, m, v, None, step, lr, adamw_betas, adamw_eps, False, True, "outside")
        return subtract(p, move, lr * weight_decay)
    m[...] = momentum * m + (1 - momentum) * g
    x = momentum * m + (1 - momentum) * g if nesterov else m.copy()
    outputs, inputs = (np.ravel(side).tolist() for side in matrix_axes or (0, 1))
    rows, columns = (math.prod(p.shape[axis] for axis in side) for side in (outputs, inputs))
    stack = np.moveaxis(x, outputs + inputs, range(-len(outputs + inputs), 0))
    a, b, c = ns_coefficients
    for index in np.ndindex(stack.shape[: -len(outputs + inputs)]):
        matrix = stack[index].reshape(rows, columns)
        matrix = matrix / max(norm_of(matrix), eps)
        wide = matrix.T if rows > columns else matrix  # The same result, from the smaller product.
        for _ in range(ns_steps):
            s = wide @ wide.T
            wide[...] = a * wide + (b * s + c * s @ s) @ wide
        stack[index] = matrix.reshape(stack[index].shape)
    adjustment = math.sqrt(rows / max(1, columns))
    if adjust_lr_fn == "match_rms_adamw":
        adjustment = 0.2 * math.sqrt(max(rows, columns))
    elif adjust_lr_fn != "spectral_unclamped":
        adjustment = max(1, adjustment)
    return subtract(p, lr * adjustment * x, lr * weight_decay)
# fmt: on
