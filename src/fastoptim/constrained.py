"""Constrained problems, solved through their Karush-Kuhn-Tucker conditions."""

import math
from typing import Any

import numpy as np

from fastoptim import _checks, _scipy
from fastoptim._types import Array

__all__ = ["least_squares_in_ball"]


def least_squares_in_ball(A: Any, b: Any, radius: float = 1) -> tuple[Array, float]:
    """`(x, multiplier)` that minimise `|Ax - b|**2 / 2` with `x'x <= radius**2`. Needs SciPy.

    For a given multiplier the Lagrangian is least at `x = (A'A + 2*multiplier*I)^-1 A'b`. The dual
    is concave with slope `x'x - radius**2`, so its maximum is that slope's root, or 0 if the least
    squares solution lies in the ball. Of many solutions the shortest is returned. With `radius=0`,
    `x` is 0 and the multiplier is `inf` unless `A'b` is 0. The result is float64.

    ```python
    x, multiplier = fastoptim.constrained.least_squares_in_ball(np.eye(2), [3, 4])
    assert np.allclose(x, [0.6, 0.8])
    ```
    """
    linalg, optimize = _scipy.load("linalg"), _scipy.load("optimize")
    radius = _checks.number("radius", radius)
    if not radius >= 0:
        raise ValueError(f"radius must be at least 0, not {radius!r}")
    (matrix, a_power), (target, b_power) = _scaled("A", A, 2), _scaled("b", b, 1)
    if len(matrix) != len(target):
        raise ValueError(f"A has {len(matrix)} rows but b has {len(target)} entries")
    if not (target @ matrix).any():
        return np.zeros(matrix.shape[1]), 0.0
    if not radius:
        return np.zeros(matrix.shape[1]), math.inf

    used = matrix.any(axis=0)
    matrix = matrix[:, used]
    rounding = max(matrix.shape) * np.finfo(np.float64).eps
    if len(matrix) > 2 * matrix.shape[1] and matrix.size > 2000:
        # The triangle of a QR decomposition poses the same problem, and has a far cheaper SVD.
        triangle = np.asarray(np.linalg.qr(np.column_stack([matrix, target]), mode="r"))
        matrix, target = triangle[:-1, :-1], triangle[:-1, -1]
    u, s, rows = _reduced_svd(matrix, rounding)
    vt = np.zeros((len(s), used.size))
    vt[:, used] = rows
    pull = s * (target @ u)
    mantissa, power = math.frexp(radius)
    power += a_power - b_power
    with np.errstate(over="ignore", under="ignore"):
        ball = np.ldexp(mantissa, power)
        if linalg.norm(pull / s**2) <= ball:
            return np.ldexp(pull / s**2 @ vt, b_power - a_power), 0.0

        # In units of the radius and of |A'b|, x is pull/(stiffness + shift) and the root is in
        # [0, 1]. The reciprocal of |x| is nearly linear in the shift, so the root is found fast.
        size = linalg.norm(pull)
        pull, stiffness = pull / size, s**2 * (ball / size)

        def slack(shift: float) -> float:
            length = linalg.norm(pull / np.maximum(stiffness + shift, 1e-300))
            return float(1 / length - 1)

        shift = optimize.brentq(slack, 0, 2, xtol=1e-300, maxiter=500) if slack(0) < 0 else 0.0
        x = pull / (stiffness + shift) @ vt
        multiplier = np.ldexp(shift * size / mantissa / 2, 2 * a_power - power)
        return x * (radius / linalg.norm(x)), float(multiplier)


def _reduced_svd(matrix: Array, rounding: float) -> tuple[Array, Array, Array]:
    """The SVD without its null space, as accurate whatever the units of the columns."""
    units = abs(matrix).max(axis=0)
    graded = units.max() > 1e3 * units.min()
    u, s, vt = np.linalg.svd(matrix / units if graded else matrix, full_matrices=False)
    rank = s > s[0] * rounding
    u, s, vt = u[:, rank], s[rank], vt[rank]
    if not graded:
        return u, s, vt
    # Jacobi's method is slower, but keeps the small singular values. joba=2 allows any row sizes.
    dgejsv = _scipy.load("linalg").lapack.dgejsv
    values, v, turn, work, _, info = dgejsv((vt * units).T * s, joba=2, jobp=0)
    values *= work[0] / work[1]
    if info or not values[-1] > 1e-150:
        raise ValueError("the columns of A differ too much in size; rescale them")
    if len(s) == len(units):  # A large column's tiny entries in v are exact only from A v = s u.
        shares = values / units[:, None]
        v = np.where(shares < 1e-8, vt.T / s @ turn * shares, v)
    return u @ turn, values, v.T


def _scaled(name: str, value: Any, ndim: int) -> tuple[Array, int]:
    """A float64 copy with entries below 1, and the power of two that was taken out."""
    if hasattr(type(value), "toarray"):
        raise TypeError(f"{name} must be dense; pass {name}.toarray()")
    array = np.asarray(value)
    if array.dtype.kind in "cSUMm":
        raise TypeError(f"{name} must hold real numbers, not dtype {array.dtype}")
    if array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, but has shape {array.shape}")
    array = array.astype(np.float64)
    if np.ma.is_masked(value) or not np.isfinite(array).all():
        raise ValueError(f"{name} holds a NaN, an infinity or a masked entry")
    _, power = math.frexp(abs(array).max(initial=0))
    return np.ldexp(array, -power), power
