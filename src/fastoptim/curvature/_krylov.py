"""The Hessian of many weights, which is never formed: Lanczos for eigenvalues, and MINRES."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastoptim import _scipy
from fastoptim._types import Array
from fastoptim.curvature._differences import (
    EPS,
    STEP_ERROR,
    ConvergenceError,
    Difference,
    Eigenpair,
    Gradient,
    norm,
)

_TOLERANCE = 1e-3
# Beside the largest, an eigenvalue this small passes for 0. Lanczos crawls in the cluster there.
_ZERO = 1e-5


def _minres(
    matvec: Callable[[Array], Array], b: Array, noise: float
) -> Iterator[tuple[Array, float]]:
    """Paige and Saunders' iterates for `A x = b`, each with the norm of its residual.

    They end when `A` shrinks the residual to `noise` times its size. SciPy's MINRES has no such
    test, and does not give the residual.
    """
    x = w = w_old = v_old = np.zeros_like(b)
    v, beta = b, norm(b)
    left, cos, sin, above, far_above = beta, -1.0, 0.0, 0.0, 0.0
    yield x, left
    while beta:
        v = v / beta
        product = matvec(v) - beta * v_old
        alpha = float(v @ product)
        product -= alpha * v
        beta = norm(product)
        delta, diagonal = cos * above + sin * alpha, sin * above - cos * alpha
        direction = v - far_above * w_old - delta * w
        far_above, above = sin * beta, -cos * beta
        if not math.hypot(diagonal, above) > noise:
            return
        gamma = math.hypot(diagonal, beta)
        cos, sin = diagonal / gamma, beta / gamma
        w_old, w, v_old, v = w, direction / gamma, v, product
        x, left = x + cos * left * w, sin * left
        yield x, left


class _Measured(NamedTuple):
    """A unit vector `v`, `H v` and the norm of its error."""

    v: Array
    product: Array
    error: float

    @classmethod
    def along(cls, gradient: Gradient, direction: Array) -> "_Measured":
        v = direction / norm(direction)
        return cls(v, *gradient.product(v))


def _require_symmetric_entries(gradient: Gradient, scale: float) -> None:
    """Looks for a few entries of `H` that differ from their mirror images.

    For random `u` and `v`, they make `u'Hv` and `v'Hu` differ by only `1/n` of their own gap. If
    that shows above the noise, each vector is halved down to the entry that shows it most.
    """
    size = gradient.x.size
    u, v = (_Measured.along(gradient, d) for d in np.random.default_rng(3).normal(size=(2, size)))
    # An error has only this share along an unrelated random vector.
    if abs(u.v @ v.product - v.v @ u.product) <= 5 * (u.error + v.error) / math.sqrt(size):
        return
    for _ in range(2):
        gap = u.v @ v.product - v.v @ u.product
        while len(entries := np.flatnonzero(v.v)) > 1:
            front = np.where(np.arange(size) < entries[len(entries) // 2], v.v, 0)
            half = _Measured.along(gradient, front)
            half_gap = u.v @ half.product - half.v @ u.product
            if abs(half_gap * norm(front)) < abs(gap - half_gap * norm(front)):
                half = _Measured.along(gradient, v.v - front)
            v, gap = half, u.v @ half.product - half.v @ u.product
            gradient.require_symmetry(abs(gap) - 10 * (u.error + v.error), scale)
        u, v = v, u


class Krylov:
    """Every answer is checked with a fresh, measured product.

    With `strict`, an eigenvalue that is not resolved raises ConvergenceError.
    """

    def __init__(self, gradient: Gradient, max_products: int, strict: bool = False) -> None:
        self._linalg, self._gradient = _scipy.load("sparse.linalg"), gradient
        self._max_products, self._products, self._strict = max_products, 0, strict
        self._tuned: dict[int, Difference] = {}
        self._last_kink: int | None = None
        self._start = np.random.default_rng(0).standard_normal(gradient.x.size)
        self._start /= norm(self._start)
        # Power iteration finds a stiff direction, which is the one that limits the step.
        v, previous = self._start, None
        for _ in range(3):
            product, error = np.zeros_like(v), 0.0
            for band, length, unit in gradient.parts(v):
                self._tuned[band] = tuned = gradient.best_difference(unit)
                product += length * tuned.value
                error += length * tuned.error
            self._scale = norm(product)
            if previous is not None:
                before, length, before_error = previous
                gap = abs(float(before @ product) - length)  # u'Hv against v'Hu; v = Hu/|Hu|.
                gradient.require_symmetry(gap - 10 * (error + before_error), self._scale)
            if not self._scale:
                break
            v, previous = product / self._scale, (v, self._scale, error)
        self._noise = max(tuned.error for tuned in self._tuned.values())
        _require_symmetric_entries(gradient, self._scale)

    def _product(self, v: Array) -> Array:
        """`H v` from two gradients, at the tuned step."""
        self._products += 1
        if self._products > self._max_products:
            raise ConvergenceError(
                f"no convergence in {self._max_products:,} Hessian-vector products; "
                "the Hessian may be nearly singular, or max_products too low"
            )
        total = np.zeros(v.size)
        for band, length, unit in self._gradient.parts(v.ravel()):
            tuned = self._tuned[band]
            found = self._gradient.difference(unit, tuned.step)
            if not norm(found.bend) <= 4 * (norm(tuned.bend) + self._noise):  # It crossed a kink.
                found = self._gradient.best_difference(unit)
                # Twice running, the tuned step was only lucky, and a search each time is slow.
                if self._last_kink == self._products - 1 and found.step < tuned.step:
                    self._tuned[band], self._noise = found, max(self._noise, found.error)
                self._last_kink = self._products
            total += length * found.value
        return total

    def _lanczos(
        self, matvec: Callable[[Array], Array], which: str, start: Array, tol: float, basis: int
    ) -> tuple[Array, Array]:
        """Extreme eigenpairs of an operator of norm about 1, to an absolute residual of `tol`."""
        # ARPACK's tolerance is relative, which an eigenvalue near 0 could never meet unshifted.
        shifted = self._linalg.LinearOperator(
            (start.size,) * 2, lambda v: matvec(v) + 4 * v, dtype=np.float64
        )
        try:
            values, vectors = self._linalg.eigsh(
                shifted, 2 if which == "BE" else 1, which=which, v0=start, ncv=basis, tol=tol / 4
            )
        except self._linalg.ArpackError as error:
            raise ConvergenceError(f"the eigensolver failed: {error}") from error
        return values - 4, vectors.T

    def _refined(
        self, matvec: Callable[[Array], Array], which: str, value: float, v: Array, floor: float
    ) -> tuple[Array, float]:
        """Goes on from a first estimate until the residual is small beside the eigenvalue."""
        tol, floor = self._first_tolerance(), max(floor, self._noise / self._scale)
        basis = min(max(2**21 // v.size, 20), 80)
        while (wanted := max(_TOLERANCE * abs(value), floor)) < tol / 2:
            tol = wanted
            (value,), (v,) = self._lanczos(matvec, which, v, tol, basis)
        return v, tol

    def _scaled(self, v: Array) -> Array:
        return self._product(v) / self._scale

    def _first_tolerance(self) -> float:
        return max(_TOLERANCE, self._noise / self._scale)

    def extremes(self, floor: float = _ZERO) -> tuple[Eigenpair, Eigenpair]:
        if self._scale <= self._noise:
            return (Eigenpair(0.0, self._scale + self._noise, self._start),) * 2
        floor = EPS if self._strict else floor
        tol = self._first_tolerance()
        values, vectors = self._lanczos(self._scaled, "BE", self._start, tol, 20)
        lowest, highest = (
            self._checked(*self._refined(self._scaled, which, value, v, floor))
            for which, value, v in zip(("SA", "LA"), values, vectors, strict=True)
        )
        return (lowest, highest) if lowest.value <= highest.value else (highest, lowest)

    def _checked(self, v: Array, tol: float) -> Eigenpair:
        product, error = self._gradient.product(v)
        value = float(v @ product)
        residual = norm(product - value * v)
        if residual > 10 * (tol * max(self._scale, abs(value)) + error + self._noise):
            raise ConvergenceError(
                f"the eigenvalue {value:.3g} fails its check, with a residual of {residual:.3g}; "
                f"the gradient is noisy or jumps here{self._gradient.remedy}"
            )
        return self._resolved(Eigenpair(value, math.hypot(residual, error), v.copy()))

    def _resolved(self, pair: Eigenpair) -> Eigenpair:
        if self._strict and abs(pair.value) <= max(10 * pair.error, self._noise):
            raise ConvergenceError("an eigenvalue is not resolved")
        return pair

    def magnitudes(self) -> tuple[Eigenpair, Eigenpair]:
        lowest, highest = self.extremes(floor=_ZERO**2)
        smallest, largest = sorted((lowest, highest), key=lambda pair: abs(pair.value))
        if lowest.value * highest.value >= 0 or abs(smallest.value) <= smallest.error:
            return smallest, largest
        # The smallest magnitude lies inside the spectrum of H, but at the low end of H squared.
        self._scale, tol = abs(largest.value), self._first_tolerance()

        def squared(v: Array) -> Array:
            return self._scaled(self._scaled(v))

        (value,), (v,) = self._lanczos(squared, "SA", self._start, tol, 20)
        v, _ = self._refined(squared, "SA", value, v, 100 * EPS)
        product, error = self._gradient.product(v)
        if size := norm(product):
            again, second_error = self._gradient.product(product / size)
            error += second_error + norm(again - size * v)
        return self._resolved(Eigenpair(size, error, v)), largest

    def solve(self, b: Array, damping: float) -> Array:
        # Far below the share that any one eigenvector has in a random vector.
        tolerance = 0.01 / math.sqrt(b.size)

        def solved(rhs: Array, rtol: float = tolerance) -> Array:
            size = norm(rhs)
            for x, left in _minres(lambda v: self._product(v) + damping * v, rhs, self._noise):
                if self._noise * norm(x) > size:
                    break
                if left <= rtol * size:
                    return x
            raise self._gradient.unsolvable(self._noise, self._scale + damping)

        # A small residual can hide a large error in a flat direction. The solution for a random
        # right-hand side shows how large.
        response = solved(self._start)
        # Makes up for a random vector that happens to hold little of the flattest direction.
        share = abs(self._start @ response) / norm(response) * math.sqrt(b.size)
        gain = abs(response).max() / min(max(share, 0.03), 1)
        precision = self._noise / (self._scale + damping)
        step = solved(b, min(max(precision, 1e-10), tolerance))
        for _ in range(4):
            product, error = self._gradient.product(step)
            residual = b - product - damping * step
            correction = solved(residual)
            step = step + correction
            # What this solve left of the residual may all lie in the flattest direction.
            doubt = max(abs(correction).max(), 0.05 * gain * norm(residual))
            if doubt <= 1e-3 * abs(step).max():
                break
        if not max(doubt, 3 * gain * error) <= STEP_ERROR * abs(step).max():
            raise self._gradient.unsolvable(
                max(self._noise, error / norm(step)), self._scale + damping
            )
        return step

    def nearest_critical(self, noise: Array, far: float) -> tuple[Array, float, float]:
        """The move to where `g` vanishes, its distance, and the least that the errors allow.

        The search ends at the distance `far`.
        """
        gradient, least, allowed = self._gradient, math.inf, 4 * norm(noise)
        for offset, left in _minres(self._product, -gradient.g, self._noise):
            # An iterate that is not the last may spread the weights' rounding over other weights.
            length = norm(offset) - norm(gradient.resolution)
            slope = left - self._noise * norm(offset)
            if slope <= allowed or length > far:
                least = min(least, length)
            if slope <= 0 or length > far:
                return offset, gradient.distance(offset), least
        # No curvature that could be measured ends the slope that is left.
        if slope > allowed:
            least = length + (slope - allowed) / self._noise if self._noise else math.inf
        return offset, gradient.distance(offset) + slope / (self._noise or EPS), least

    def signs(self, beyond: Gradient | None) -> set[float]:
        """The extreme eigenvalues' signs, with 0 for one that is unclear or changes by half."""
        pairs = self.extremes(floor=_ZERO**2)
        self._gradient.require_largest_resolved(*pairs)
        signs = set()
        for pair in pairs:
            there = pair.value if beyond is None else pair.vector @ beyond.product(pair.vector)[0]
            # Below the noise of MINRES's products, a slope along the eigenvector went unseen.
            clear = abs(pair.value) > max(2 * abs(there - pair.value), self._noise)
            signs.add(pair.sign * clear)
        return signs
