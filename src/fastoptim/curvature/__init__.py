"""The curvature of a loss, from its gradient function alone.

`grad_fn(x)` returns the gradient `g` in the structure of `x`, which is an array or a nest of them.
It must compute from its argument, and give the same answer each time: fix the batch. It is called
on copies, and `x` is left unchanged even if it raises. `H` is the Hessian. Memory is linear in the
number of weights, and results are deterministic.

The functions that take `max_products` need SciPy. They raise `ConvergenceError` after that many
Hessian-vector products, and `progress=True` counts their gradients on standard error.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from fastoptim import _checks, _scipy
from fastoptim._types import Array, Nest
from fastoptim.curvature._differences import ROUGH, ConvergenceError, Gradient, norm, probing
from fastoptim.curvature._solvers import Eigenpair, hessian
from fastoptim.curvature._weights import Weights, warn_constant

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


def hessian_vector(grad_fn: Callable[[Nest], Nest], x: Nest, v: Nest) -> Nest:
    """`H v`, in the structure and dtypes of `x`."""
    with probing(grad_fn, x) as gradient:
        direction = gradient.weights.finite(v, "direction")
        product, error = gradient.product(direction)
        length = norm(direction) or 1.0
        gradient.require_resolved("H v per unit of v", norm(product) / length, error / length)
        return gradient.weights.nest(product)


def _along_gradient(grad_fn: Callable[[Nest], Nest], x: Nest) -> tuple[float, float]:
    """`|g|` and `g'Hg / g'g`. A curvature that is lost in rounding is 0."""
    with probing(grad_fn, x) as gradient:
        slope = norm(gradient.g)
        if not slope:
            return 0.0, 0.0
        unit = gradient.g / slope
        product, error = gradient.product(unit)
        curvature = float(unit @ product)
        gradient.require_resolved("the curvature along the gradient", abs(curvature), error)
        return slope, curvature if abs(curvature) > error else 0.0


def optimal_step(grad_fn: Callable[[Nest], Nest], x: Nest) -> float:
    """`g'g / g'Hg`, the rate at which one step of gradient descent gains most, to second order.

    It is `inf` where `g'Hg <= 0`, as at a zero gradient.
    """
    _, curvature = _along_gradient(grad_fn, x)
    return 1 / curvature if curvature > 0 else math.inf


def step_terms(grad_fn: Callable[[Nest], Nest], x: Nest, lr: float) -> tuple[float, float]:
    """`(lr*g'g, lr**2/2*g'Hg)`: the step `-lr*g` lowers the loss by the first less the second."""
    lr = _checks.non_negative("lr", lr)
    slope, curvature = _along_gradient(grad_fn, x)
    gain = lr * slope * slope
    return gain, gain * (lr * curvature / 2)


def _solving(
    grad_fn: Callable[[Nest], Nest], x: Nest, max_products: int, progress: bool
) -> AbstractContextManager[Gradient]:
    _scipy.load("linalg")
    _checks.integer("max_products", max_products, 1)
    return probing(grad_fn, x, _checks.flag("progress", progress))


def extreme_eigenvalues(
    grad_fn: Callable[[Nest], Nest],
    x: Nest,
    *,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> tuple[float, float]:
    """The lowest and the highest eigenvalue of `H`. Descent is stable below `lr = 2/highest`.

    Each is found to 0.1% or better, but no closer than the noise of the gradients allows, nor, for
    more than 200 weights, than 1e-5 of the larger magnitude. Less than that means about zero.
    """
    with _solving(grad_fn, x, max_products, progress) as gradient:
        lowest, highest = hessian(gradient, max_products).extremes()
        size, error = max(-lowest.value, highest.value), max(lowest.error, highest.error)
        gradient.require_resolved("the largest eigenvalue", size, error)
        return lowest.value, highest.value


def condition_number(
    grad_fn: Callable[[Nest], Nest],
    x: Nest,
    *,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> float:
    """The largest magnitude of an eigenvalue of `H` over the smallest.

    It is `inf` if `H` is singular to float64's precision. If the smallest magnitude is lost in the
    gradients' noise, as in most neural networks, `ConvergenceError` gives a lower bound.
    """
    with _solving(grad_fn, x, max_products, progress) as gradient:
        smallest, largest = hessian(gradient, max_products).magnitudes()
        low, high = abs(smallest.value), abs(largest.value)
        gradient.require_resolved("the largest eigenvalue", high, largest.error)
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


def classify(
    grad_fn: Callable[[Nest], Nest],
    x: Nest,
    *,
    tol: float = 1e-4,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> str:
    """`"minimum"`, `"maximum"`, `"saddle"`, `"degenerate"` or `"not critical"`.

    A point is critical if, at its curvature, the gradient vanishes within `tol + sqrt(eps)*|x|` of
    it; the scale of the loss plays no part. It is degenerate if the answer rests on an eigenvalue
    that cannot be told from 0, so that second derivatives do not decide.
    """
    tol = _checks.positive("tol", tol)
    with _solving(grad_fn, x, max_products, progress) as gradient:
        point, g = gradient.x, gradient.g
        reach = tol + math.sqrt(gradient.weights.eps) * abs(point)
        offset = np.zeros_like(g)
        if slope := norm(g):
            product, error = gradient.product(g / slope)
            curvature = math.copysign(norm(product) + error, g / slope @ product)
            offset = g / curvature
            if not norm(offset / reach) <= 1:
                return "not critical"
        pairs = hessian(gradient, max_products).extremes()
        signs = []
        for pair in pairs:
            if abs(pair.value) <= 3 * pair.error:
                signs.append(0.0)
                continue
            # A steep direction dominates the gradient, and can hide a long way down a flat one.
            along = pair.vector @ g
            own = pair.vector * (along / pair.value)
            doubt = pair.error * norm(offset)
            if abs(along) > 10 * doubt and norm(own / reach) > 1:
                return "not critical"
            signs.append(
                _sign_beyond(gradient, point - 2 * (offset + own), pair)
                if slope
                else np.sign(pair.value)
            )
        return _KINDS.get((signs[0], signs[1]), "degenerate")


_KINDS: dict[tuple[float, float], str] = {(1, 1): "minimum", (-1, -1): "maximum", (-1, 1): "saddle"}


def _sign_beyond(gradient: Gradient, point: Array, pair: Eigenpair) -> float:
    """The eigenvalue's sign, or 0 if it fades on the way past the critical point, as in `x**3`."""
    gradient.move_to(point)
    there = pair.vector @ gradient.product(pair.vector)[0]
    return math.copysign(abs(there - pair.value) < abs(pair.value) / 2, pair.value)


def newton_step(
    grad_fn: Callable[[Nest], Nest],
    x: Nest,
    damping: float = 0,
    *,
    max_products: int = _MAX_PRODUCTS,
    progress: bool = False,
) -> Nest:
    """`-(H + damping*I)^-1 g`, in the structure and dtypes of `x`. Add it to `x`.

    It heads for a critical point of any kind, saddles too. With `damping` above minus the lowest
    eigenvalue it heads downhill. A system without a solution raises `ConvergenceError`.
    """
    damping = _checks.non_negative("damping", damping)
    with _solving(grad_fn, x, max_products, progress) as gradient:
        g = gradient.g
        step = hessian(gradient, max_products).solve(-g, damping) if g.any() else g
        return gradient.weights.nest(step)


def loss_along(loss_fn: Callable[[Nest], float], start: Nest, end: Nest, points: int = 50) -> Array:
    """The loss at `(1 - t)*start + t*end`, for each `t` in `np.linspace(0, 1, points)`."""
    points = _checks.integer("points", points, 2)
    first, last = Weights(start, "start weight"), Weights(end, "end weight")
    a, b = first.vector, first.flat(end, "end weight")

    def loss(t: float) -> float:
        return _checks.number("the result of loss_fn", loss_fn(first.nest((1 - t) * a + t * b)))

    with first.kept(), last.kept():
        losses = np.array([loss(t) for t in np.linspace(0, 1, points)])
        if (losses == losses[0]).all() and (a != b).any() and loss(0.382) == losses[0]:
            for weights in (first, last):
                weights.refuse_if_read_directly("loss_fn", lambda: loss(0))
            warn_constant("loss_fn")
    return losses
