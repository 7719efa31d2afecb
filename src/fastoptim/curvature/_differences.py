"""Hessian-vector products by differences of gradients, each with an estimate of its error.

Most gradients are smooth enough for one short step each way. But no fixed step suits every problem:
rounding and the jumps of a ReLU's gradient want a long one, and changing curvature a short one. So
where the two sides disagree, steps are tried on a ladder, and the error at one rung is its
disagreement with the rung below.
"""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from fastoptim._core.curvature import Weights, least_magnitude, norm, plus, warn_constant
from fastoptim._types import Array, ArrayTree

T = TypeVar("T")
GradFn = Callable[[ArrayTree], ArrayTree]

EPS = float(np.finfo(np.float64).eps)

ROUGH = 0.25
"""The largest relative error with which a result is still returned."""

STEP_ERROR = 0.02
"""The largest error of an entry of a Newton step, as a share of the largest entry."""

_RUNG = 3.7  # Not a power of two, at which the rounding errors of two rungs can coincide.
_BACK = 0.618  # Were the step back as long as the one ahead, a kink at x would look like a slope.
_MAX_RUNGS = 40
_BAND_BITS = 6
_NOISY = 1e-3  # A smooth float32 gradient gives a product with a smaller relative error than this.


class ConvergenceError(RuntimeError):
    """A solver did not converge, or the gradients are too noisy to give the answer."""


class Eigenpair(NamedTuple):
    value: float
    error: float
    vector: Array

    @property
    def sign(self) -> float:
        """0 if the value cannot be told from 0."""
        return math.copysign(abs(self.value) > 3 * self.error, self.value)


class Difference(NamedTuple):
    """`H v` for a unit `v`.

    `bend` is half the gap between the two one-sided differences. `gaps` is each entry's
    disagreement with the next shorter step, and `error` is its norm plus `rounding`.
    """

    value: Array
    step: float
    rounding: float
    bend: Array
    gaps: Array | float = math.inf
    error: float = math.inf

    def within(self, fraction: float) -> bool:
        return self.error <= fraction * norm(self.value) < math.inf


class Gradient:
    """The user's gradient function around the point `x`, where it is `g`."""

    def __init__(self, grad_fn: GradFn, weights: Weights, progress: bool) -> None:
        self._grad_fn = _counted(grad_fn) if progress else grad_fn
        self.weights, self.x, self._vetted = weights, weights.vector, False
        first = weights.without_loss(self._grad_fn(weights.tree(self.x)))
        self.g = weights.finite(first, "gradient")

    def at(self, point: Array) -> Array:
        return self.weights.flat(self._grad_fn(self.weights.tree(point)), "gradient")

    def slope(self, v: Array, step: float) -> Array:
        """`H v` from one more gradient."""
        return self.weights.slope(self._grad_fn, self.x, self.g, v, step)

    def _vet(self) -> None:
        """Looks once for a fault of the function, when a difference was rough or found nothing."""
        if self._vetted:
            return
        if not norm(self.at(self.x) - self.g) <= math.sqrt(self.weights.eps) * norm(self.g):
            raise ValueError(
                "grad_fn gave two different gradients for the same weights; "
                "fix its batch and its dropout, and do not accumulate"
            )
        self._refuse_staircase()
        self._vetted = True

    def _refuse_staircase(self) -> None:
        """A gradient that has cancelled most of its digits is flat between jumps, so differences
        would find no curvature. Unlike that of `abs`, it rises evenly over long steps."""
        eps = self.weights.eps
        move = np.random.default_rng(4).uniform(0.75, 1, self.x.size) * np.maximum(abs(self.x), 1)
        short = eps ** (1 / 3) / _RUNG
        flat = self.slope(move, short) == 0
        if not flat.any():
            return
        if flat.all() and self._far_change[0] == 0:
            self.weights.refuse_if_read_directly("grad_fn", lambda: self.at(self.x))
            warn_constant("grad_fn")
        move *= flat
        end = self.at(self.x + 2 * move)
        rise = (end - self.g) / 2
        flat &= short * abs(rise) > 4 * eps * abs(self.g)  # g's own rounding hides a smaller rise.
        for t in (-2, -0.9, -0.4, 0.4, 0.9):
            if flat.any():
                flat &= abs(self.slope(move, t) - rise) < 0.3 * abs(rise)
        if flat.any() and (self.at(self.x + (2 + short) * move) == end)[flat].any():
            raise ConvergenceError(
                "the curvature cannot be resolved: the gradient is flat between jumps, though it "
                f"rises over long steps. It may have lost its digits to cancellation{self.remedy}"
            )

    def moved(self, offset: Array) -> "Gradient":
        other = copy.copy(self)
        other.x = self.weights.rounded(self.x + offset)
        other.g = self.at(other.x)
        return other

    @property
    def resolution(self) -> Array:
        """A few units in the last place of each weight."""
        resolution: Array = 2 * self.weights.eps * abs(self.x)
        return resolution

    def distance(self, offset: Array) -> float:
        """The length of a move, less what is lost in the rounding of the weights."""
        return norm(np.maximum(abs(offset) - self.resolution, 0))

    def noise(self, shortest: float = math.inf) -> Array:
        """The rounding error of each entry of `g`, from fourth differences along short lines."""
        eps, rng = self.weights.eps, np.random.default_rng(2)
        noise, unmoved = eps * abs(self.g), np.ones(self.x.size, bool)
        length = min(max(1e-6, 1e3 * eps), shortest)
        while True:
            squares, moved = np.zeros_like(noise), np.zeros_like(unmoved)
            for _ in range(3):
                move = rng.uniform(-1, 1, noise.size) * (length + self.resolution)
                move = self.weights.rounded(self.x + move) - self.x
                fourth = np.zeros_like(noise)
                for k, weight in ((-2, 1), (-1, -4), (1, -4), (2, 1)):
                    change = k * self.slope(move, k)
                    fourth += weight * change
                    moved |= change != 0
                squares = np.hypot(squares, np.nan_to_num(fourth, posinf=0, neginf=0))
            # The squares of the five weights sum to 70.
            noise += unmoved * squares / math.sqrt(3 * 70)
            # After heavy cancellation an entry moves in jumps, which only a longer line meets.
            unmoved &= ~moved
            length *= 10
            if not unmoved.any() or length > 2e5 * eps:
                return noise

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
        return Difference(value, step, rounding, (ahead + behind - 2 * self.g) / (2 * step))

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
        self._vet()
        size = norm(self.x * (unit != 0))
        best = self._lengthened(unit, size, self._shortened(unit, size))
        if best.error == math.inf:
            raise ConvergenceError("the gradient is NaN or infinite right beside these weights")
        return best

    def parabola(self, unit: Array, step: float) -> tuple[Array, Array, float]:
        """`H v` from a parabola through three gradients, its bend, and the error of rounding.

        The bend is how far the slope ahead is from `H v`. Noise, kinks and changing curvature all
        add to it, so it bounds the rest of the error.
        """
        ahead = self.slope(unit, step)
        if not least_magnitude(ahead):
            self._vet()
        bend = plus(ahead, -1, self.slope(unit, -_BACK * step), 1 / (1 + _BACK))
        product = plus(ahead, -1, bend)
        rounded = norm(self.g) + norm(self.x) * norm(product) / 4
        return product, bend, self.weights.eps * rounded / step

    def product(self, v: Array, allowed: float | None = None) -> tuple[Array, float]:
        """`H v` for a unit `v`, and the norm of its error. One over `allowed` calls the ladder."""
        eps, size = self.weights.eps, norm(self.x)
        step = 2 * eps**0.4 * math.sqrt(1 + size)
        product, bend, rounding = self.parabola(v, step)
        scale, error = norm(product), 2 * norm(bend) + rounding
        allowed = self.tolerance * scale if allowed is None else allowed
        if not error < allowed:  # A smooth bend does no harm, and a fourth gradient tells.
            error = 2 * norm(self.slope(v, step / _RUNG) - product - bend / _RUNG) + rounding
        if error < allowed and step * least_magnitude(v) < eps * size:
            lost = np.where(self.weights.rounded(self.x + step * v) == self.x, v, 0)
            error = math.inf if self._is_stiff(_by_size(lost), step, scale) else error
        return (product, error) if error < allowed else self.best_product(v)

    def best_product(self, v: Array) -> tuple[Array, float]:
        """`H v` from the ladder, and the norm of its error."""
        total, error = np.zeros_like(v), 0.0
        for _, length, unit in self.parts(v):
            best = self.best_difference(unit)
            pieces = [(length, best)]
            tails = itertools.islice(_by_size(unit), 1, None)
            if self._is_stiff(tails, best.step, norm(best.value)):
                pieces = [(length * n, self.best_difference(u)) for n, u in _by_size(unit)]
            for size, piece in pieces:
                total += size * piece.value
                error += size * piece.error
        return total, error

    def _is_stiff(self, tails: Iterator[tuple[float, Array]], step: float, scale: float) -> bool:
        """Whether tiny entries of `v`, which barely move their weights, matter much in `H v`."""
        return any(
            norm(self.slope(tail, step)) > scale * max(30, 1e-6 / length) for length, tail in tails
        )

    @functools.cached_property
    def _far_change(self) -> tuple[float, float]:
        """How much the gradient changes over a long random move, and that move's length."""
        move = np.random.default_rng(1).uniform(0.05, 0.1, self.x.size) * np.maximum(abs(self.x), 1)
        return norm(self.slope(move, 1)), norm(move)

    def require_resolved(self, what: str, size: float, error: float) -> None:
        """Accepts a curvature that is well above its error, or is zero on the problem's scale."""
        if error <= ROUGH * size:
            return
        change, distance = self._far_change
        negligible = 1e-5 * change + 100 * self.weights.eps * norm(self.g)
        if not error * distance <= negligible < math.inf:
            raise self.unresolved(what, size, error)

    def unresolved(self, what: str, size: float, error: float) -> ConvergenceError:
        return ConvergenceError(
            f"{what} cannot be resolved: it measures {size:.3g} with an error of {error:.3g}. "
            f"The gradient is noisy or jumps here{self.remedy}"
        )

    def require_largest_resolved(self, *pairs: Eigenpair) -> None:
        size, error = max(abs(pair.value) for pair in pairs), max(pair.error for pair in pairs)
        self.require_resolved("the largest eigenvalue", size, error)

    def require_symmetry(self, unexplained: float, scale: float) -> None:
        if unexplained > max(1e-3, 100 * math.sqrt(self.weights.eps)) * scale:
            raise ValueError(
                "the derivative of grad_fn is not symmetric, so it is not the gradient of one "
                "smooth loss; look for a wrong term, clipping, heavy rounding, or a weight that "
                "is not read from its argument"
            )

    def unsolvable(self, error: float, scale: float) -> ConvergenceError:
        """Says why Newton's system has no reliable solution, given its error and its size."""
        if error > _NOISY * scale > 0:
            return ConvergenceError(
                f"the noise in the gradients hides the step: H + damping*I is measured with an "
                f"error of {error / scale:.1%} of its size, as when many kinks of a ReLU lie near. "
                f"Use a smaller batch, or raise damping{self.remedy}"
            )
        return ConvergenceError(
            f"H + damping*I is singular, or too nearly so to solve; raise damping{self.remedy}"
        )

    @property
    def tolerance(self) -> float:
        """The relative error of a product that is not worth a search for a better step."""
        return _NOISY if self.weights.eps > 1e-10 else 1e-5

    @property
    def remedy(self) -> str:
        return "; float64 weights and gradients resolve more" if self.weights.eps > 1e-10 else ""


def _by_size(v: Array) -> Iterator[tuple[float, Array]]:
    """Splits `v` into lengths and unit vectors with entries of like size, the largest first."""
    while peak := abs(v).max():
        part = np.where(abs(v) >= peak / 256, v, 0)
        v, length = v - part, norm(part)
        yield length, part / length


def _compared(upper: Difference, lower: Difference) -> Difference:
    # Two rungs can agree by chance across kinks, but only a smooth bend shrinks with the step.
    kinks = abs(lower.bend - upper.bend / _RUNG)
    gaps = np.maximum(abs(upper.value - lower.value), kinks)
    error = norm(gaps) + upper.rounding
    return upper._replace(gaps=gaps, error=error if math.isfinite(error) else math.inf)


def _improves(shorter: Difference, best: Difference) -> bool:
    if not best.within(ROUGH):
        return shorter.value.any().item() and (shorter.within(0.01) or shorter.error < best.error)
    # A tiny step can agree with its neighbour because rounding hides a term from both.
    return shorter.error < best.error and _agree(shorter, best)


def _agree(other: Difference, best: Difference) -> bool:
    return norm(other.value - best.value) <= 4 * best.error


def _counted(grad_fn: GradFn) -> GradFn:
    calls = itertools.count(1)

    def counted(x: ArrayTree) -> ArrayTree:
        print(f"\rcurvature: {next(calls):,} gradients", end="", file=sys.stderr, flush=True)
        return grad_fn(x)

    return counted


def probe(
    grad_fn: GradFn, x: ArrayTree, question: Callable[[Gradient], T], progress: bool = False
) -> T:
    """Answers a question about the gradient around `x`, and leaves `x` as it was."""
    weights = Weights(x)
    try:
        # A trial step may leave the function's domain, and is then discarded.
        with np.errstate(all="ignore"):
            return weights.preserved(lambda: question(Gradient(grad_fn, weights, progress)))
    finally:
        if progress:
            print(file=sys.stderr)
