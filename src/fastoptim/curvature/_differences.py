"""Hessian-vector products by central differences, each with an estimate of its error.

No fixed step suits every problem: rounding and the jumps of a ReLU's gradient want a long one, and
changing curvature a short one. So steps are tried on a ladder, and the error at one rung is its
disagreement with the rung below.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastoptim._types import Array, Nest
from fastoptim.curvature._weights import Weights, warn_constant

ROUGH = 0.25
"""The largest relative error with which a result is still returned."""

_RUNG = 3.7  # Not a power of two, at which the rounding errors of two rungs can coincide.
_MAX_RUNGS = 40
_BAND_BITS = 6


class ConvergenceError(RuntimeError):
    """A solver did not converge, or the gradients are too noisy to give the answer."""


def norm(vector: Array) -> float:
    """The Euclidean norm, also where its square is out of range."""
    size = math.sqrt(vector @ vector)
    if 1e-140 < size < 1e140:
        return size
    peak = float(abs(vector).max())
    return peak * float(np.linalg.norm(vector / peak)) if 0 < peak < math.inf else peak


class Difference(NamedTuple):
    """`H v` for a unit `v`. `bend` is half the gap between the two one-sided differences."""

    value: Array
    step: float
    rounding: float
    bend: float
    error: float = math.inf

    def within(self, fraction: float) -> bool:
        return self.error <= fraction * norm(self.value) < math.inf


class Gradient:
    """The user's gradient function around the point `x`, where it is `g`."""

    def __init__(self, grad_fn: Callable[[Nest], Nest], weights: Weights, progress: bool) -> None:
        self._grad_fn, self._progress, self._calls = grad_fn, progress, 0
        self.weights = weights
        self.x = weights.vector
        self.g = weights.finite(grad_fn(weights.nest(self.x)), "gradient")
        if not norm(self.at(self.x) - self.g) <= math.sqrt(weights.eps) * norm(self.g):
            raise ValueError(
                "grad_fn gave two different gradients for the same weights; "
                "fix its batch and its dropout, and do not accumulate"
            )
        self._argument_checked = False

    def at(self, point: Array) -> Array:
        self._calls += 1
        if self._progress:
            print(f"\rcurvature: {self._calls:,} gradients", end="", file=sys.stderr, flush=True)
        return self.weights.flat(self._grad_fn(self.weights.nest(point)), "gradient")

    def move_to(self, point: Array) -> None:
        self.x, self.g = point, self.at(point)

    @functools.cached_property
    def _bands(self) -> Array:
        """Weights of very different size cannot share a step."""
        bands: Array = (np.maximum(np.frexp(self.x)[1] - 1, 0) // _BAND_BITS).astype(np.uint8)
        return bands

    def parts(self, v: Array) -> Iterator[tuple[int, float, Array]]:
        """Splits `v` by band, into lengths and unit vectors."""
        highest = int(self._bands.max())
        for band in range(highest + 1):
            part = np.where(self._bands == band, v, 0) if highest else v
            if length := norm(part):
                yield band, length, part / length

    def difference(self, unit: Array, step: float) -> Difference:
        move = step * unit
        ahead, behind = self.at(self.x + move), self.at(self.x - move)
        value = (ahead - behind) / (2 * step)
        rounded = norm(ahead) + norm(behind) + norm(self.x * unit) * norm(value)
        rounding = self.weights.eps * rounded / (2 * step)
        return Difference(value, step, rounding, norm(ahead + behind - 2 * self.g) / (2 * step))

    def _shortened(self, unit: Array, size: float) -> Difference:
        """The best of the customary step and, unless that is precise, the steps below it."""
        eps = self.weights.eps
        upper = self.difference(unit, max(eps ** (1 / 3), 64 * eps * size))
        best = None
        for _ in range(_MAX_RUNGS):
            lower = self.difference(unit, upper.step / _RUNG)
            rung = _compared(upper, lower)
            if best is None or _improves(rung, best):
                best = rung
            only_noise_below = lower.rounding > best.error and best.within(ROUGH)
            too_short = lower.step < eps * size or not rung.value.any()
            if self._precise(best) or only_noise_below or too_short:
                break
            upper = lower
        assert best is not None
        return best

    def _lengthened(self, unit: Array, size: float, best: Difference) -> Difference:
        """Climbs while the error falls. Noise is erratic, so a rough result gets a second try."""
        lower, misses = best, 0
        for _ in range(_MAX_RUNGS):
            rough = not self._precise(best)
            far = lower.step * _RUNG > max(1, size)
            if misses > rough or (far and not (rough and best.within(ROUGH))):
                break
            lower = _compared(self.difference(unit, lower.step * _RUNG), lower)
            if lower.error < best.error and _agree(lower, best):
                best, misses = lower, 0
            else:
                misses += 1
        return best

    def _precise(self, found: Difference) -> bool:
        return found.within(20 * self.weights.eps ** (2 / 3))

    def best_difference(self, unit: Array) -> Difference:
        """Searches the ladder for the step with the least error."""
        size = norm(self.x * (unit != 0))
        best = self._lengthened(unit, size, self._shortened(unit, size))
        if best.error == math.inf:
            raise ConvergenceError("the gradient is NaN or infinite right beside these weights")
        if not self._argument_checked and not best.value.any() and self._far_change[0] == 0:
            self.weights.refuse_if_read_directly("grad_fn", lambda: self.at(self.x))
            warn_constant("grad_fn")
        self._argument_checked = True
        return best

    def product(self, v: Array) -> tuple[Array, float]:
        """`H v`, and the norm of its error."""
        total, error = np.zeros_like(v), 0.0
        for _, length, unit in self.parts(v):
            best = self.best_difference(unit)
            total += length * best.value
            error += length * best.error
        return total, error

    @functools.cached_property
    def _far_change(self) -> tuple[float, float]:
        """How much the gradient changes over a long random move, and that move's length."""
        move = np.random.default_rng(1).uniform(0.05, 0.1, self.x.size) * np.maximum(abs(self.x), 1)
        return norm(self.at(self.x + move) - self.g), norm(move)

    def require_resolved(self, what: str, size: float, error: float) -> None:
        """Accepts a curvature that is well above its error, or is zero on the problem's scale."""
        if error <= ROUGH * size:
            return
        change, distance = self._far_change
        negligible = 1e-3 * change + 100 * self.weights.eps * norm(self.g)
        if not error * distance <= negligible < math.inf:
            raise ConvergenceError(
                f"{what} cannot be resolved: it measures {size:.3g} with an error of {error:.3g}. "
                f"The gradient is noisy or jumps here{self.remedy}"
            )

    @property
    def remedy(self) -> str:
        return "; float64 weights and gradients resolve more" if self.weights.eps > 1e-10 else ""


def _compared(upper: Difference, lower: Difference) -> Difference:
    # Two rungs can agree by chance across kinks, but only a smooth bend shrinks with the step.
    kinks = abs(lower.bend - upper.bend / _RUNG)
    error = max(norm(upper.value - lower.value), kinks) + upper.rounding
    return upper._replace(error=error if math.isfinite(error) else math.inf)


def _improves(shorter: Difference, best: Difference) -> bool:
    if not best.within(ROUGH):
        return shorter.value.any().item() and (shorter.within(0.01) or shorter.error < best.error)
    # A tiny step can agree with its neighbour because rounding hides a term from both.
    return shorter.error < best.error and _agree(shorter, best)


def _agree(other: Difference, best: Difference) -> bool:
    return norm(other.value - best.value) <= 4 * best.error


@contextlib.contextmanager
def probing(grad_fn: Callable[[Nest], Nest], x: Nest, progress: bool = False) -> Iterator[Gradient]:
    weights = Weights(x)
    # A trial step may leave the function's domain, and is then discarded.
    with weights.kept(), np.errstate(all="ignore"):
        try:
            yield Gradient(grad_fn, weights, progress)
        finally:
            if progress:
                print(file=sys.stderr)
