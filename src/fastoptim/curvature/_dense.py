"""The Hessian of a few weights, measured column by column with an error for each entry."""

from typing import NamedTuple

import numpy as np

from fastoptim._core.curvature import norm
from fastoptim._types import Array
from fastoptim.curvature._differences import EPS, STEP_ERROR, Eigenpair, Gradient


def _measured(gradient: Gradient) -> tuple[Array, Array]:
    """`H`, and the error of each entry."""
    columns = [gradient.best_difference(unit) for unit in np.eye(gradient.x.size)]
    matrix = np.array([column.value for column in columns])
    steps, bounds = np.array([(column.step, column.error) for column in columns]).T[..., None]
    rounding = gradient.weights.eps * abs(matrix) * (1 + abs(gradient.x)[:, None] / steps)
    gaps = np.array([column.gaps for column in columns])
    errors = np.minimum(gaps + rounding + gradient.noise() / steps, bounds)
    # Each entry was measured twice. The better measurement is kept.
    asymmetry = abs(matrix - matrix.T)
    gradient.require_symmetry((asymmetry - 10 * (bounds + bounds.T)).max(), abs(matrix).max())
    unexplained = np.maximum(asymmetry - 2 * (errors + errors.T), 0)
    best = np.tril(np.where(errors < errors.T, matrix, matrix.T))
    return best + np.tril(best, -1).T, np.minimum(errors, errors.T) + unexplained


def _eigenpairs(matrix: Array, errors: Array) -> list[Eigenpair]:
    values, vectors = np.linalg.eigh(matrix)
    bounds = _propagated(vectors.T, np.array([norm(row) for row in errors]))
    bounds += 4 * EPS * abs(values).max()
    return list(map(Eigenpair, values.tolist(), bounds.tolist(), vectors.T))


def _propagated(matrix: Array, errors: Array) -> Array:
    """The error of each entry of `matrix @ v`, where those of `v` are independent."""
    return np.array([norm(row * errors) for row in matrix])


class _Balanced(NamedTuple):
    """A symmetric matrix, diagonalised in units in which each of its rows has about size 1.

    That keeps the signs of the eigenvalues, and makes them independent of the weights' units.
    """

    pairs: list[Eigenpair]  # The vectors are in the weights' units, and v'Mv is the value.
    errors: Array  # Of the matrix's entries, with the rounding of the decomposition.

    @classmethod
    def of(cls, matrix: Array, errors: Array) -> "_Balanced":
        # Counting the errors keeps a row of mere noise from being enlarged.
        sizes, units = abs(matrix) + 1e3 * errors, np.ones(len(matrix))
        for _ in range(12):  # Ruiz's iteration: each round halves the exponents of the rows.
            peaks = (sizes * units).max(axis=1) * units
            units /= np.sqrt(np.where(peaks > 0, peaks, 1))
        units[peaks == 0] = units[peaks > 0].min(initial=1)
        pairs = _eigenpairs(matrix * units * units[:, None], errors * units * units[:, None])
        rounding = EPS * max(abs(pair.value) for pair in pairs) / units / units[:, None]
        return cls([pair._replace(vector=pair.vector * units) for pair in pairs], errors + rounding)

    def inverse(self) -> Array:
        """The pseudo-inverse, in which an eigenvalue that cannot be told from 0 is 0."""
        vectors = np.array([pair.vector for pair in self.pairs])
        gains = np.array([1 / pair.value if pair.sign else 0 for pair in self.pairs])
        inverse: Array = vectors.T * gains @ vectors
        flat, _ = np.linalg.qr(vectors[gains == 0].T)
        inverse -= flat @ (flat.T @ inverse)
        return inverse


class Dense:
    def __init__(self, gradient: Gradient) -> None:
        self._gradient = gradient
        self._matrix, self._errors = _measured(gradient)

    def _balanced(self, damping: float = 0) -> _Balanced:
        return _Balanced.of(self._matrix + damping * np.eye(len(self._matrix)), self._errors)

    def _pairs(self) -> list[Eigenpair]:
        """The eigenpairs of `H`, from the lowest."""
        pairs, balanced = _eigenpairs(self._matrix, self._errors), self._balanced()
        if all(pair.sign for pair in balanced.pairs):
            # The eigenvalue nearest 0 drowns in the rounding of large ones, but not in the inverse.
            values, vectors = np.linalg.eigh(balanced.inverse())
            top = abs(values).argmax()
            value = float(1 / values[top])
            error = abs(value) * max(pair.error / abs(pair.value) for pair in balanced.pairs)
            place = sum(pair.value < 0 for pair in balanced.pairs) - (value < 0)
            if error < pairs[place].error:
                pairs[place] = Eigenpair(value, error, vectors[:, top])
        return pairs

    def extremes(self) -> tuple[Eigenpair, Eigenpair]:
        pairs = self._pairs()
        return pairs[0], pairs[-1]

    def magnitudes(self) -> tuple[Eigenpair, Eigenpair]:
        pairs = sorted(self._pairs(), key=lambda pair: abs(pair.value))
        return pairs[0], pairs[-1]

    def solve(self, b: Array, damping: float) -> Array:
        balanced = self._balanced(damping)
        if all(pair.sign for pair in balanced.pairs):
            inverse = balanced.inverse()
            step: Array = inverse @ b
            errors = _propagated(inverse, _propagated(balanced.errors, step))
            if errors.max() <= STEP_ERROR * abs(step).max():
                return step
        error, scale = (max(map(norm, matrix)) for matrix in (self._errors, self._matrix))
        raise self._gradient.unsolvable(error, scale + damping)

    def nearest_critical(self, noise: Array, _far: float) -> tuple[Array, float, float]:
        """The move to where `g` vanishes, its distance, and the least that the errors allow."""
        gradient, balanced = self._gradient, self._balanced()
        inverse = balanced.inverse()
        offset = -inverse @ gradient.g
        noise = np.hypot(noise, _propagated(balanced.errors, offset))
        least = gradient.distance(np.maximum(abs(offset) - 6 * _propagated(inverse, noise), 0))
        distance = gradient.distance(offset)
        for pair in balanced.pairs:
            if pair.sign:
                continue
            # No curvature that could be measured ends a slope here.
            slope, curvature = abs(pair.vector @ gradient.g), abs(pair.value) + 3 * pair.error
            if (sure := slope - 10 * norm(pair.vector * noise)) > 0:
                least = max(least, gradient.distance(pair.vector * (sure / curvature)))
            # A slope within the noise passes for 0 only if a slight curvature would end it.
            distance = max(distance, gradient.distance(pair.vector * (slope / 1e-3)))
        return offset, distance, least

    def signs(self, beyond: Gradient | None) -> set[float]:
        """The eigenvalues' signs, with 0 for one that is unclear or changes by half at `beyond`."""
        lowest, highest = self.extremes()
        self._gradient.require_largest_resolved(lowest, highest)
        pairs = self._balanced().pairs
        change = 0 * self._matrix if beyond is None else _measured(beyond)[0] - self._matrix
        signs: set[float] = set()
        for sign in {pair.sign for pair in pairs}:
            if not sign:
                signs.add(0)
                continue
            basis = np.array([p.vector / abs(p.value) ** 0.5 for p in pairs if p.sign == sign])
            signs.update(sign * (abs(np.linalg.eigvalsh(basis @ change @ basis.T)) < 0.5))
        return signs
