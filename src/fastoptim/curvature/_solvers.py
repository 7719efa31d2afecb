"""Eigenvalues and linear solves: column by column for a few weights, by Krylov methods for many."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastoptim import _scipy
from fastoptim._types import Array
from fastoptim.curvature._differences import ROUGH, ConvergenceError, Difference, Gradient, norm

DENSE_LIMIT = 200
"""Up to here a column for each weight costs about what an iteration does, and resolves more."""

_EPS = float(np.finfo(np.float64).eps)
_TOLERANCE = 1e-3
# Beside the largest, an eigenvalue this small passes for 0. Lanczos crawls in the cluster there.
_ZERO = 1e-5


class Eigenpair(NamedTuple):
    value: float
    error: float
    vector: Array


def _require_symmetry(gradient: Gradient, unexplained: float, scale: float) -> None:
    if unexplained > max(1e-3, 100 * math.sqrt(gradient.weights.eps)) * scale:
        raise ValueError(
            "the derivative of grad_fn is not symmetric, so it is not the gradient of one smooth "
            "loss; look for a wrong term, clipping, heavy rounding, or a weight that is not read "
            "from its argument"
        )


def _singular(gradient: Gradient) -> ConvergenceError:
    return ConvergenceError(
        "H + damping*I is singular, or too nearly so for the noise in the gradients; "
        f"raise damping{gradient.remedy}"
    )


class Dense:
    """Each column has its own step, so the weights may differ in scale without limit."""

    def __init__(self, gradient: Gradient) -> None:
        self._linalg, self._gradient = _scipy.load("linalg"), gradient
        columns = [gradient.best_difference(unit) for unit in np.eye(gradient.x.size)]
        matrix = np.array([column.value for column in columns])
        errors = np.array([column.error for column in columns])
        unexplained = np.maximum(abs(matrix - matrix.T) - 10 * (errors + errors[:, None]), 0)
        _require_symmetry(gradient, unexplained.max(), abs(matrix).max())
        # Each entry was measured twice. The better measurement is kept.
        self._matrix = np.where(errors[:, None] < errors, matrix, matrix.T)
        self._errors = errors + unexplained.max(axis=0)

    def _pairs(self) -> list[Eigenpair]:
        values, vectors = self._linalg.eigh(self._matrix)
        rounding = 4 * _EPS * float(abs(values).max())
        return [
            Eigenpair(float(value), norm(self._errors * vector) + rounding, vector)
            for value, vector in zip(values, vectors.T, strict=True)
        ]

    def extremes(self) -> tuple[Eigenpair, Eigenpair]:
        pairs = self._pairs()
        return pairs[0], pairs[-1]

    def magnitudes(self) -> tuple[Eigenpair, Eigenpair]:
        pairs = sorted(self._pairs(), key=lambda pair: abs(pair.value))
        return pairs[0], pairs[-1]

    def solve(self, b: Array, damping: float) -> Array:
        step = np.zeros_like(b)
        for value, error, vector in self._pairs():
            if error >= ROUGH * abs(value + damping):
                raise _singular(self._gradient)
            step += vector * (vector @ b / (value + damping))
        return step


class Iterative:
    """SciPy's Lanczos and MINRES. Every answer is checked with a fresh, measured product."""

    def __init__(self, gradient: Gradient, max_products: int) -> None:
        self._linalg, self._gradient = _scipy.load("sparse.linalg"), gradient
        self._max_products, self._products = max_products, 0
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
                _require_symmetry(gradient, gap - 10 * (error + before_error), self._scale)
            if not self._scale:
                break
            v, previous = product / self._scale, (v, self._scale, error)
        self._noise = max(tuned.error for tuned in self._tuned.values())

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
            if not found.bend <= 4 * (tuned.bend + self._noise):  # The step crossed a kink.
                found = self._gradient.best_difference(unit)
                # Twice running, the tuned step was only lucky, and a search each time is slow.
                if self._last_kink == self._products - 1 and found.step < tuned.step:
                    self._tuned[band], self._noise = found, max(self._noise, found.error)
                self._last_kink = self._products
            total += length * found.value
        return total

    def _operator(self, matvec: Callable[[Array], Array]) -> Any:
        return self._linalg.LinearOperator((self._start.size,) * 2, matvec, dtype=np.float64)

    def _lanczos(
        self, matvec: Callable[[Array], Array], which: str, start: Array, tol: float, basis: int
    ) -> tuple[Array, Array]:
        """Extreme eigenpairs of an operator of norm about 1, to an absolute residual of `tol`."""
        # ARPACK's tolerance is relative, which an eigenvalue near 0 could never meet unshifted.
        shifted = self._operator(lambda v: matvec(v) + 4 * v)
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
        return Eigenpair(value, math.hypot(residual, error), v.copy())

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
        v, _ = self._refined(squared, "SA", value, v, 100 * _EPS)
        product, error = self._gradient.product(v)
        if size := norm(product):
            again, second_error = self._gradient.product(product / size)
            error += second_error + norm(again - size * v)
        return Eigenpair(size, error, v), largest

    def solve(self, b: Array, damping: float) -> Array:
        scale, size = (self._scale + damping) or 1.0, norm(b)
        operator = self._operator(lambda v: (self._product(v) + damping * v) / scale)
        rtol = max(self._noise / scale / 30, 1e-13)
        step, residual, left = np.zeros_like(b), b, size
        # MINRES judges by its own recurrence, and also stops at a mere least-squares solution. A
        # residual as small as the noise proves little, so the next correction must be small too.
        while True:
            solution, _ = self._linalg.minres(operator, residual / left, rtol=rtol)
            if not norm(operator @ solution - residual / left) <= 2 * ROUGH:
                raise _singular(self._gradient)
            correction = solution * (left / scale)
            step += correction
            product, error = self._gradient.product(step)
            residual, before = b - product - damping * step, left
            left, noise = norm(residual), error + self._noise * norm(step)
            settled = left <= 4 * noise and norm(correction) <= ROUGH * norm(step)
            if (left <= 1e-10 * size or settled) and max(left, error) <= ROUGH * size:
                return step
            if not left < before / 2:
                raise _singular(self._gradient)


def hessian(gradient: Gradient, max_products: int) -> Dense | Iterative:
    return Dense(gradient) if gradient.x.size <= DENSE_LIMIT else Iterative(gradient, max_products)
