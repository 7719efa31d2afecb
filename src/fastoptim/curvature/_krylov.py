"""Answers from products with the Hessian, which is never formed: Lanczos, and MINRES."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastoptim._core.curvature import minres, norm
from fastoptim._types import Array
from fastoptim.curvature._differences import (
    EPS,
    STEP_ERROR,
    ConvergenceError,
    Difference,
    Eigenpair,
    Gradient,
)

ALWAYS_DENSE = 200
"""Up to this many weights, columns take over where iteration fails, whatever `max_products` is."""

_TOLERANCE = 1e-3
_RESIDUAL = _TOLERANCE / 10  # With a larger one, a close neighbour can pass for the extreme.
# Beside the largest, an eigenvalue this small passes for 0. Lanczos crawls in the cluster there.
_ZERO = 1e-5


def _lanczos(
    matvec: Callable[[Array], Array], start: Array, floor: float, noise: float
) -> list[Eigenpair]:
    """The lowest and the highest eigenpair, by Wu and Simon's thick restart.

    Each `error` is the residual that was reached: `_RESIDUAL` of the value, `floor` of the larger
    magnitude, or less than `noise`. A value near 0 would never meet ARPACK's relative tolerance.
    """
    room = min(start.size, 10 * min(max(2**18 // start.size, 3), 8))
    basis, projected = np.empty((room, start.size)), np.zeros((room, room))
    v, k = start, 0
    while True:
        basis[k], product = v, matvec(v)
        k += 1
        known, size = basis[:k], norm(product)
        projected[k - 1, :k] = shares = known @ product
        product = product - shares @ known
        product -= known @ product @ known
        left = norm(product)
        exhausted = k == start.size or left <= 100 * EPS * size
        # A few steps may not yet show an eigenvalue of which the start holds little.
        if exhausted or k == room or (k >= 20 and k % 5 == 0):
            values, vectors = np.linalg.eigh(projected[:k, :k])
            ends, weights = values[[0, -1]], vectors[:, [0, -1]]
            wanted = np.maximum(_RESIDUAL * abs(ends), max(floor * abs(ends).max(), noise / 5))
            if exhausted or (left * abs(weights[-1]) <= wanted).all():
                return list(map(Eigenpair, ends.tolist(), wanted.tolist(), weights.T @ known))
            if k == room:
                kept = np.r_[: room // 4, -(room // 4) : 0]
                k = len(kept)
                basis[:k], projected[:k, :k] = vectors.T[kept] @ known, np.diag(values[kept])
        v = product / left


@functools.lru_cache(maxsize=4)
def _cached_units(size: int) -> list[Array]:
    return [v / norm(v) for v in np.random.default_rng(0).standard_normal((2, size))]


def _random_units(size: int) -> list[Array]:
    """The same two each time. Short ones are kept, since seeding costs as much as a gradient."""
    return (_cached_units if size < 10_000 else _cached_units.__wrapped__)(size)


class _Measured(NamedTuple):
    """A unit vector `v`, `H v` and the norm of its error."""

    v: Array
    product: Array
    error: float

    @classmethod
    def along(cls, gradient: Gradient, direction: Array) -> "_Measured":
        v = direction / norm(direction)
        return cls(v, *gradient.best_product(v))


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


class OneSided:
    """Products from one gradient each. They raise ConvergenceError where that is too rough."""

    def __init__(self, gradient: Gradient) -> None:
        self.gradient = gradient
        self.start, self.other = _random_units(gradient.x.size)
        # Rounding and bend balance near the square root of eps. This power leans against rounding.
        self._step = gradient.weights.eps**0.46 * math.sqrt(1 + norm(gradient.x))
        self._first, bend, rounding = gradient.parabola(self.start, self._step)
        self.scale, self.noise = norm(self._first), 2 * norm(bend) + rounding
        if not self.noise < 10 * gradient.tolerance * self.scale:
            raise ConvergenceError("the gradient is not smooth")

    def __call__(self, v: Array) -> Array:
        """`H v` for a unit `v`."""
        if v is self.start:
            return self._first
        product, root = self.gradient.slope(v, self._step), math.sqrt(v.size)
        self.scale = max(self.scale, norm(product))
        # For the random u that `start` is, u'Hv and v'Hu differ by 1/root of this product's error,
        # and by 1/root**2 of the gap between any entry of H and its mirror image.
        gap = abs(self.start.dot(product) - v.dot(self._first))
        if not gap * root <= max(10 * self.noise, 1e-4 * self.scale / root) < math.inf:
            raise ConvergenceError("the gradient is not smooth, or H is not symmetric")
        return product


class Central:
    """Products from two gradients each, at a step that the ladder has tuned."""

    def __init__(self, gradient: Gradient) -> None:
        self.gradient, self._kinked = gradient, False
        self.start, self.other = _random_units(gradient.x.size)
        self._tuned: dict[int, Difference] = {}
        # Power iteration finds a stiff direction, which is the one that limits the step.
        v, previous = self.start, None
        for _ in range(3):
            product, error = np.zeros_like(v), 0.0
            for band, length, unit in gradient.parts(v):
                self._tuned[band] = tuned = gradient.best_difference(unit)
                product += length * tuned.value
                error += length * tuned.error
            self.scale = norm(product)
            if previous is not None:
                before, length, before_error = previous
                gap = abs(float(before @ product) - length)  # u'Hv against v'Hu; v = Hu/|Hu|.
                gradient.require_symmetry(gap - 10 * (error + before_error), self.scale)
            if not self.scale:
                break
            v, previous = product / self.scale, (v, self.scale, error)
        self.noise = max(tuned.error for tuned in self._tuned.values())
        _require_symmetric_entries(gradient, self.scale)

    def __call__(self, v: Array) -> Array:
        total, kinked_before, self._kinked = np.zeros(v.size), self._kinked, False
        for band, length, unit in self.gradient.parts(v):
            tuned = self._tuned[band]
            found = self.gradient.difference(unit, tuned.step)
            if not norm(found.bend) <= 4 * (norm(tuned.bend) + self.noise):  # It crossed a kink.
                found, self._kinked = self.gradient.best_difference(unit), True
                # Twice running, the tuned step was only lucky, and a search each time is slow.
                if kinked_before and found.step < tuned.step:
                    self._tuned[band], self.noise = found, max(self.noise, found.error)
            total += length * found.value
        return total


class Krylov:
    """Every answer is checked with a fresh product.

    With `strict`, an eigenvalue that is not resolved raises ConvergenceError.
    """

    def __init__(self, hessian: OneSided | Central, max_products: int, strict: bool) -> None:
        self._hessian, self._gradient = hessian, hessian.gradient
        self._max_products, self._products, self._strict = max_products, 0, strict

    def _product(self, v: Array) -> Array:
        """`H v` for a unit `v`."""
        self._products += 1
        if self._products > self._max_products:
            raise ConvergenceError(
                f"no convergence in {self._max_products:,} Hessian-vector products; "
                "the Hessian may be nearly singular, or max_products too low"
            )
        return self._hessian(v)

    def extremes(self, floor: float = _ZERO) -> tuple[Eigenpair, Eigenpair]:
        hessian = self._hessian
        if hessian.scale <= hessian.noise:
            return (Eigenpair(0.0, hessian.scale + hessian.noise, hessian.start),) * 2
        if isinstance(hessian, OneSided):
            hessian(hessian.other)  # Checks the symmetry along a vector unrelated to the start.
        floor = EPS if self._strict else floor
        pairs = _lanczos(self._product, hessian.start, floor, hessian.noise)
        lowest, highest = sorted((self._checked(p, floor) for p in pairs), key=lambda p: p.value)
        return lowest, highest

    def _checked(self, pair: Eigenpair, floor: float) -> Eigenpair:
        v, floor = pair.vector, floor * self._hessian.scale
        product, error = self._gradient.product(v, max(_TOLERANCE * abs(pair.value), floor))
        value = float(v @ product)
        residual = norm(product - value * v)
        if residual > 10 * (pair.error + error + self._hessian.noise):
            raise ConvergenceError(
                f"the eigenvalue {value:.3g} fails its check, with a residual of {residual:.3g}; "
                f"the gradient is noisy or jumps here{self._gradient.remedy}"
            )
        return self._resolved(Eigenpair(value, math.hypot(residual, error), v), floor)

    def _resolved(self, pair: Eigenpair, floor: float = 0) -> Eigenpair:
        hessian, quick = self._hessian, isinstance(self._hessian, OneSided)
        # More is asked where the next method costs little.
        margin = 400 if quick or pair.vector.size <= ALWAYS_DENSE else 10
        unclear = abs(pair.value) <= max(margin * pair.error, hessian.noise)
        if unclear and (self._strict or (quick and pair.error > 3 * floor)):
            raise ConvergenceError("an eigenvalue is not resolved")
        return pair

    def magnitudes(self) -> tuple[Eigenpair, Eigenpair]:
        lowest, highest = self.extremes(floor=_ZERO**2)
        smallest, largest = sorted((lowest, highest), key=lambda pair: abs(pair.value))
        if lowest.value * highest.value >= 0 or abs(smallest.value) <= smallest.error:
            return smallest, largest
        # The smallest magnitude lies inside the spectrum of H, but at the low end of H squared.
        scale = abs(largest.value)

        def squared(v: Array) -> Array:
            length = norm(once := self._product(v))
            return self._product(once / length) * (length / scale) / scale if length else once

        hessian = self._hessian
        v = _lanczos(squared, hessian.start, 100 * EPS, hessian.noise / scale)[0].vector
        product, error = self._gradient.best_product(v)
        if size := norm(product):
            again, second_error = self._gradient.best_product(product / size)
            error += second_error + norm(again - size * v)
        return self._resolved(Eigenpair(size, error, v)), largest

    def solve(self, b: Array, damping: float) -> Array:
        hessian, root = self._hessian, math.sqrt(b.size)
        tolerance = 0.01 / root  # Far below the share of any one eigenvector in a random vector.
        damped = (lambda v: self._product(v) + damping * v) if damping else self._product

        def solved(rhs: Array, precision: float = 1) -> Array:
            size = norm(rhs)
            for x, left in minres(damped, rhs, hessian.noise):
                if hessian.noise * (length := norm(x)) > size:
                    break
                floor = max(hessian.noise, precision * (hessian.scale + damping))
                if left <= tolerance * size and left <= floor * length:
                    return x
            raise self._gradient.unsolvable(hessian.noise, hessian.scale + damping)

        # A small residual can hide a large error in a flat direction. The solution for a random
        # right-hand side shows how large.
        response = solved(hessian.start)
        # Makes up for a random vector that happens to hold little of the flattest direction.
        share = abs(hessian.start @ response) / norm(response) * root
        gain = abs(response).max() / min(max(share, 0.03), 1)
        step = solved(b, 1e-7)
        # Measured backwards, the product does not repeat the errors of those that gave the step.
        length = norm(step)
        left = norm(b + length * damped(step / -length)) + hessian.noise * length
        if root * gain * left <= 1e-4 * abs(step).max():
            return step
        for _ in range(4):
            length = norm(step)
            allowed = 1e-3 * abs(step).max() / (3 * gain * length)
            product, error = self._gradient.product(step / length, allowed)
            residual = b - length * product - damping * step
            correction = solved(residual)
            step = step + correction
            # What this solve left of the residual may all lie in the flattest direction.
            doubt = max(abs(correction).max(), 0.05 * gain * norm(residual))
            if doubt <= 1e-3 * abs(step).max():
                break
        if not max(doubt, 3 * gain * error * length) <= STEP_ERROR * abs(step).max():
            raise self._gradient.unsolvable(max(hessian.noise, error), hessian.scale + damping)
        return step

    def nearest_critical(self, g_noise: Array, far: float) -> tuple[Array, float, float]:
        """The move to where `g` vanishes, its distance, and the least that the errors allow.

        The search ends at the distance `far`.
        """
        gradient, least, allowed = self._gradient, math.inf, 4 * norm(g_noise)
        for offset, left in minres(self._product, -gradient.g, noise := self._hessian.noise):
            # An iterate that is not the last may spread the weights' rounding over other weights.
            length = norm(offset) - norm(gradient.resolution)
            slope = left - noise * norm(offset)
            if slope <= allowed or length > far:
                least = min(least, length)
            if slope <= 0 or length > far:
                return offset, gradient.distance(offset), least
        # No curvature that could be measured ends the slope that is left.
        if slope > allowed:
            least = length + (slope - allowed) / noise if noise else math.inf
        return offset, gradient.distance(offset) + slope / (noise or EPS), least

    def signs(self, beyond: Gradient | None) -> set[float]:
        """The extreme eigenvalues' signs, with 0 for one that is unclear or changes by half."""
        pairs = self.extremes(floor=_ZERO**2)
        self._gradient.require_largest_resolved(*pairs)
        signs = set()
        for pair in pairs:
            there, v = pair.value, pair.vector
            if beyond is not None:
                there = float(v @ beyond.product(v, 0.01 * abs(pair.value))[0])
            # Below the noise of MINRES's products, a slope along the eigenvector went unseen.
            clear = abs(pair.value) > max(2 * abs(there - pair.value), self._hessian.noise)
            signs.add(pair.sign * clear)
        if signs != {-1, 1} and beyond is not None and beyond.x.size <= ALWAYS_DENSE:
            # An inner eigenvalue may change too. A random product shows 1/sqrt(n) of any change.
            v, least = self._hessian.other, min(abs(pair.value) for pair in pairs)
            if not norm(beyond.product(v)[0] - self._hessian(v)) < 0.02 * least / math.sqrt(v.size):
                raise ConvergenceError("the curvature changes nearby")
        return signs
