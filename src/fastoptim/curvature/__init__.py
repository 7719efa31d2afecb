"""The curvature of a loss, from its gradient function alone.

`grad_fn(x)` returns the gradient `g` in the structure of `x`, which is an array or a tree of them.
It must compute from its argument, and give the same answer each time: fix the batch. It is called
on copies, and `x` is left unchanged even if it raises. `H` is the Hessian. Memory is linear in the
number of weights, and results are deterministic.

The functions that take `max_products` raise `ConvergenceError` if an iteration needs more
Hessian-vector products than that, and `progress=True` counts their gradients on standard error.

```python
eigenvalues = fastoptim.curvature.extreme_eigenvalues(lambda x: [1, 4] * x, np.ones(2))
assert np.allclose(eigenvalues, [1, 4])
```
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastoptim import _checks
from fastoptim._core.curvature import Weights, norm, plus, warn_constant
from fastoptim._types import Array, ArrayTree
from fastoptim.curvature._dense import Dense
from fastoptim.curvature._differences import ROUGH, ConvergenceError, Gradient, T, probe
from fastoptim.curvature._krylov import ALWAYS_DENSE, Central, Krylov, OneSided

__all__ = [
    "ConvergenceError",
    "classify",
    "condition_number",
    "extreme_eigenvalues",
    "hessian_vector",
    "loss_along",
    "newton_step",
    "optimal_step",
    "step_terms",
]

_MAX_PRODUCTS = 5000
_FEW = 20  # Up to here, columns cost no more than iteration with central differences.
_MOST_DENSE = 1000


def hessian_vector(
    grad_fn: Callable[[ArrayTree], ArrayTree], x: ArrayTree, v: ArrayTree
) -> ArrayTree:
    """`H v`, in the structure and dtypes of `x`."""

    def answer(gradient: Gradient) -> ArrayTree:
        direction = gradient.weights.finite(v, "direction")
        if not (length := norm(direction)):
            return gradient.weights.tree(direction)
        product, error = gradient.product(direction / length)
        gradient.require_resolved("H v per unit of v", norm(product), error)
        return gradient.weights.tree(length * product)

    return probe(grad_fn, x, answer)


def _along_gradient(gradient: Gradient, negligible: float) -> tuple[float, float]:
    """`|g|` and `g'Hg / g'g`. An error in the second of up to `negligible` does not matter."""
    slope = norm(gradient.g)
    if not slope:
        return 0.0, 0.0
    unit = gradient.g / slope
    product, error = gradient.product(unit)
    if error < gradient.tolerance * abs(curvature := float(unit.dot(product))):
        return slope, curvature
    product, error = gradient.best_product(unit)
    curvature = float(unit @ product)
    if error <= ROUGH * abs(curvature):
        return slope, curvature
    gradient.require_resolved("the curvature along the gradient", abs(curvature), error)
    if curvature and error > max(negligible, 1e-8 * norm(product)):
        raise gradient.unresolved("the curvature along the gradient", curvature, error)
    return slope, curvature if abs(curvature) > error else 0.0


def optimal_step(grad_fn: Callable[[ArrayTree], ArrayTree], x: ArrayTree) -> float:
    """`g'g / g'Hg`, the rate at which one step of gradient descent gains most, to second order.

    It is `inf` where `g'Hg <= 0`, as at a zero gradient.
    """
    _, curvature = probe(grad_fn, x, lambda gradient: _along_gradient(gradient, 0))
    return 1 / curvature if curvature > 0 else math.inf


def step_terms(
    grad_fn: Callable[[ArrayTree], ArrayTree], x: ArrayTree, lr: float
) -> tuple[float, float]:
    """`(lr*g'g, lr**2/2*g'Hg)`: the step `-lr*g` lowers the loss by the first less the second."""
    lr = _checks.non_negative("lr", lr)
    negligible = 0.01 / lr if lr else math.inf
    slope, curvature = probe(grad_fn, x, lambda gradient: _along_gradient(gradient, negligible))
    gain = lr * slope * slope
    return gain, gain * (lr * curvature / 2)


def _solve(
    grad_fn: Callable[[ArrayTree], ArrayTree],
    x: ArrayTree,
    max_products: int,
    progress: bool,
    question: Callable[[Gradient, Dense | Krylov], T],
    shortcut: Callable[[Gradient], T | None] = lambda _: None,
) -> T:
    """Answers a question about the Hessian, unless `shortcut` answers it without.

    Each method costs more than the one before and resolves more, and takes over if that fails.
    """
    max_products = _checks.integer("max_products", max_products, 1)

    def answer(gradient: Gradient) -> T:
        if (known := shortcut(gradient)) is not None:
            return known
        size = gradient.x.size
        dense = size <= max(ALWAYS_DENSE, min(_MOST_DENSE, max_products // 3))
        with contextlib.suppress(ConvergenceError):
            limit = 4 * size + 10 if dense else max_products
            return question(gradient, Krylov(OneSided(gradient), limit, strict=dense))
        if not dense:
            return question(gradient, Krylov(Central(gradient), max_products, strict=False))
        if size > _FEW:
            with contextlib.suppress(ConvergenceError):
                return question(gradient, Krylov(Central(gradient), 2 * size, strict=True))
        return question(gradient, Dense(gradient))

    return probe(grad_fn, x, answer, _checks.flag("progress", progress))


def extreme_eigenvalues(
    grad_fn: Callable[[ArrayTree], ArrayTree],
    x: ArrayTree,
    *,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> tuple[float, float]:
    """The lowest and the highest eigenvalue of `H`. Descent is stable below `lr = 2/highest`.

    Each is found to 0.1% or better, but no closer than the noise of the gradients allows, nor, for
    more than 1,000 weights, than 1e-5 of the larger magnitude. One that is within that of 0 is 0.
    """

    def answer(gradient: Gradient, hessian: Dense | Krylov) -> tuple[float, float]:
        pairs = hessian.extremes()
        gradient.require_largest_resolved(*pairs)
        lowest, highest = (pair.value if abs(pair.value) > pair.error else 0.0 for pair in pairs)
        return lowest, highest

    return _solve(grad_fn, x, max_products, progress, answer)


def condition_number(
    grad_fn: Callable[[ArrayTree], ArrayTree],
    x: ArrayTree,
    *,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> float:
    """The largest magnitude of an eigenvalue of `H` over the smallest.

    It is `inf` if `H` is singular to float64's precision. If the smallest magnitude is lost in the
    gradients' noise, as in most neural networks, `ConvergenceError` gives a lower bound.
    """

    def answer(gradient: Gradient, hessian: Dense | Krylov) -> float:
        smallest, largest = hessian.magnitudes()
        low, high = abs(smallest.value), abs(largest.value)
        gradient.require_largest_resolved(largest)
        if smallest.error < ROUGH * low:
            return high / low
        if low + smallest.error <= 1e-14 * high or not high:
            return math.inf
        bound = max(high / (low + smallest.error), 1)
        raise ConvergenceError(
            f"the condition number is at least {bound:.2g}, but the smallest magnitude of an "
            f"eigenvalue cannot be told from 0: it measures {low:.2g} "
            f"with an error of {smallest.error:.2g}{gradient.remedy}"
        )

    return _solve(grad_fn, x, max_products, progress, answer)


def classify(
    grad_fn: Callable[[ArrayTree], ArrayTree],
    x: ArrayTree,
    *,
    tol: float = 1e-4,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> str:
    """`"minimum"`, `"maximum"`, `"saddle"`, `"degenerate"` or `"not critical"`.

    A point is critical if, at its curvature, the gradient vanishes within `tol` of it, beyond the
    rounding of the weights; the scale of the loss plays no part. Noise in the gradient may stretch
    that to `10*tol`, and more noise raises `ConvergenceError`. The point is degenerate if the
    answer rests on an eigenvalue that cannot be told from 0: second derivatives do not decide.
    """
    tol = _checks.positive("tol", tol)

    def answer(gradient: Gradient, hessian: Dense | Krylov) -> str:
        if not gradient.g.any():
            return _kind(hessian.signs(None))
        far = 10 * tol
        offset, distance, least = hessian.nearest_critical(gradient.noise(tol), far)
        if least > tol:
            return "not critical"
        # A curvature that fades on the way past the critical point, as in x**3, decides nothing.
        kind = _kind(hessian.signs(gradient.moved(2 * offset) if distance <= far else None))
        if kind == "degenerate":
            return "not critical" if _recedes(gradient, offset, tol) else kind
        if not distance <= far:
            raise ConvergenceError(
                f"the gradient is too noisy to tell whether it vanishes within tol={tol:g}; "
                f"raise tol{gradient.remedy}"
            )
        return kind

    return _solve(grad_fn, x, max_products, progress, answer, partial(_plainly_not_critical, tol))


def _plainly_not_critical(tol: float, gradient: Gradient) -> str | None:
    """Decides from one short move downhill, where that barely changes the gradient."""
    if not (slope := norm(gradient.g)):
        return None
    x, g, eps = gradient.x, gradient.g, gradient.weights.eps
    resolution = 2 * eps * norm(x)
    move = gradient.weights.rounded(x - g * ((eps**0.25 * tol + resolution) / slope)) - x
    change = gradient.slope(move, 1)
    # Since H is symmetric, going a distance d changes g'move by at most d*|H move|. An entry of g
    # that did not change at all may be a residue of rounding, and does not count.
    fall = -move.dot(g * (change != 0))
    return "not critical" if fall > 10 * (tol + resolution) * norm(change) else None


def _kind(signs: set[float]) -> str:
    if {-1, 1} <= signs:
        return "saddle"
    return "degenerate" if 0 in signs else "minimum" if 1 in signs else "maximum"


def _recedes(gradient: Gradient, offset: Array, tol: float) -> bool:
    """Whether Newton's step still points onward after `2*tol`, as for `1/x` at a tiny `x`."""
    if not 0 < gradient.distance(offset) <= tol:
        return False
    unit = offset / norm(offset)
    slopes = [unit @ gradient.at(gradient.x + k * tol * unit) for k in (0, 2, 4)]
    return bool(0 <= slopes[2] / slopes[0] < slopes[1] / slopes[0] < 0.5)


def newton_step(
    grad_fn: Callable[[ArrayTree], ArrayTree],
    x: ArrayTree,
    damping: float = 0,
    *,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> ArrayTree:
    """`-(H + damping*I)^-1 g`, in the structure and dtypes of `x`. Add it to `x`.

    It heads for a critical point of any kind, saddles too. With `damping` above minus the lowest
    eigenvalue it heads downhill. It raises `ConvergenceError` if the system is so nearly singular,
    or the gradients so noisy, that an entry might be wrong by 2% of the largest.
    """
    damping = _checks.non_negative("damping", damping)

    def at_rest(gradient: Gradient) -> ArrayTree:
        return None if gradient.g.any() else gradient.weights.tree(gradient.g)

    def answer(gradient: Gradient, hessian: Dense | Krylov) -> ArrayTree:
        return gradient.weights.tree(hessian.solve(-gradient.g, damping))

    return _solve(grad_fn, x, max_products, progress, answer, at_rest)


def loss_along(
    loss_fn: Callable[[ArrayTree], float], start: ArrayTree, end: ArrayTree, points: int = 50
) -> Array:
    """The loss at `(1 - t)*start + t*end`, for each `t` in `np.linspace(0, 1, points)`."""
    points = _checks.integer("points", points, 2)
    first, last = Weights(start, "start weight"), Weights(end, "end weight")
    a, b = first.vector, first.flat(end, "end weight")

    def loss(t: float) -> float:
        result = loss_fn(first.tree(plus((1 - t) * a, t, b)))
        if isinstance(result, tuple):
            raise TypeError(
                "loss_fn returned a tuple; it must return the loss alone, as in "
                "`lambda x: loss_and_grads(x)[0]`"
            )
        return (
            result if isinstance(result, float) else _checks.number("the result of loss_fn", result)
        )

    def answer() -> Array:
        losses = np.array([loss(t) for t in np.linspace(0, 1, points).tolist()])
        if (losses == losses[0]).all() and (a != b).any() and loss(0.382) == losses[0]:
            for weights in (first, last):
                weights.refuse_if_read_directly("loss_fn", lambda: loss(0))
            warn_constant("loss_fn")
        return losses

    return first.preserved(lambda: last.preserved(answer))
