"""`fastoptim.training.check_gradient`: a hand-written gradient against differences of the loss."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastoptim import _checks
from fastoptim._core.runtime import uninterrupted
from fastoptim._core.tree import Tree, subject
from fastoptim._table import Table, is_writable
from fastoptim._types import Array, ArrayTree
from fastoptim.optimizers import SGD

_RATIO = 3.7  # of one step length to the next
_MOST_NAMED = 20


def check_gradient(loss_and_grads: Callable[..., Any], params: ArrayTree) -> None:
    """Raises ValueError, and names the parameters, if the gradient is not that of the loss.

    `loss_and_grads()` reads `params` and returns `(loss, grads)`; if it needs an argument, it is
    given `params`. It must use a fixed batch. `grads` is anything that a step takes, and None
    stands for zero.

    Each parameter is moved along its gradient and in two random directions, and then put back.
    With float64 that finds errors of about 1e-5 of the gradient, and with float32 of about 1%,
    unless the loss's own rounding hides them. A right gradient costs about 6 calls a parameter.

    ```python
    w = np.array([1.0, 2.0])
    fastoptim.training.check_gradient(lambda: (w @ w, 2 * w), w)
    ```
    """
    tree = Tree(params)
    leaves = tree.leaves(params, "parameter")
    if not leaves:
        raise ValueError("params holds no array")
    for name, leaf in zip(tree.names, leaves, strict=True):
        if not is_writable(leaf) or leaf.dtype.kind in "biu":
            raise TypeError(
                f"{subject('parameter', name)} must be a writable NumPy array of floats"
            )
    evaluate = partial(_evaluated, _without_arguments(loss_and_grads, params))
    given_loss, grads = evaluate()
    loss = _checks.number("the loss", given_loss)
    if not math.isfinite(loss):
        raise ValueError(f"the loss is {loss}, so its gradient cannot be checked")
    # A step of size 1 from zero turns every kind of gradient into an array.
    dense = [np.zeros(leaf.shape, complex if np.iscomplexobj(leaf) else float) for leaf in leaves]
    SGD(tree.rebuild(dense), lr=1, maximize=True, nonfinite="propagate").step(grads)
    for name, gradient in zip(tree.names, dense, strict=True):
        if not np.isfinite(gradient).all():
            raise ValueError(f"{subject('gradient', name)} holds a NaN or an infinity")
    is_double = all(np.asarray(x).real.itemsize >= 8 for x in (given_loss, *leaves))
    eps = float(np.finfo(np.float64 if is_double else np.float32).eps)
    if not abs(float(evaluate()[0]) - loss) <= 100 * eps * abs(loss):
        raise ValueError(
            "loss_and_grads gave two different losses for the same weights; "
            "fix its batch and its dropout"
        )

    problems = []
    for name, leaf, gradient in zip(tree.names, leaves, dense, strict=True):
        probe = _Probe(lambda: float(evaluate()[0]), loss, eps, leaf, gradient)
        if leaf.size and (found := probe.disagreement()):
            problems.append(
                f"{subject('parameter', name)}: along one direction the gradient gives a slope of "
                f"{found.claimed:.6g}, and the loss one of {found.claimed + found.excess:.6g}"
            )
    if problems:
        more = [f"and {len(problems) - _MOST_NAMED} more"] * (len(problems) > _MOST_NAMED)
        lines = ["the gradient is not that of the loss", *problems[:_MOST_NAMED], *more]
        raise ValueError("\n  ".join(lines))


def _without_arguments(function: Callable[..., Any], params: ArrayTree) -> Callable[[], Any]:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return partial(function, params)
    return function


def _evaluated(function: Callable[[], Any]) -> tuple[Any, ArrayTree]:
    result = function()
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not hasattr(result[0], "__float__") or np.ndim(result[0]):
        raise TypeError("loss_and_grads must return a pair: the loss, a number, and the gradients")
    return result[0], result[1]


class _Slope(NamedTuple):
    """A central difference at one step length."""

    claimed: float  # the slope that the gradient gives
    excess: float  # the slope of the loss, less that
    bend: float  # half the gap between the two one-sided slopes
    rounding: float  # the error that the last digit of the loss causes
    moved: bool  # whether the loss changed at all


class _Probe:
    """Moves one parameter, and measures the loss."""

    def __init__(
        self, loss_now: Callable[[], float], loss: float, eps: float, leaf: Array, gradient: Array
    ) -> None:
        self._loss_now, self._loss, self._eps = loss_now, loss, eps
        self._leaf, self._gradient = leaf if isinstance(leaf, Table) else np.asarray(leaf), gradient
        self._saved = np.array(leaf)

    def disagreement(self) -> _Slope | None:
        rng, gradient = np.random.default_rng(0), self._gradient
        directions = [gradient / abs(gradient).max()] if gradient.any() else []
        for real, imaginary in rng.normal(size=(2, 2, *gradient.shape)):
            directions.append(real + 1j * imaginary if np.iscomplexobj(gradient) else real)
        # A large weight needs a longer step than a small one, to move at all.
        sizes = np.maximum(abs(self._saved.astype(gradient.dtype)), 1)
        restore = partial(self._leaf.__setitem__, ..., self._saved)
        # Not `finally`, at whose start an interrupt would skip the restoring.
        try:
            with np.errstate(all="ignore"):  # A step may leave the domain of the loss.
                found = next(filter(None, (self._along(v * sizes) for v in directions)), None)
            restore()
        except BaseException:
            uninterrupted(restore)
            raise
        return found

    def _along(self, direction: Array) -> _Slope | None:
        """The best measurement of the slope, if the gradient is beyond its error."""
        usual_step = self._eps ** (1 / 3)
        # A random direction may happen to be level, so the tolerance follows the typical slope.
        tolerance = usual_step * float(np.linalg.norm((self._gradient * direction).ravel()))
        usual = self._slope(direction, usual_step)
        tolerance = max(tolerance, usual_step * abs(usual.claimed))
        if abs(usual.excess) <= tolerance:
            return None
        # Kinks and curvature want a short step, and rounding a long one. So try them all.
        slopes: list[_Slope] = []
        step = 0.3
        while step > self._eps / 100:
            slope, step = self._slope(direction, step), step / _RATIO
            if len(slopes) > 2 and not slope.moved:
                break
            if abs(slope.excess) + slope.rounding <= tolerance:
                return None
            if math.isfinite(slope.excess):
                slopes.append(slope)
        if len(slopes) < 3:
            raise ValueError("the loss is NaN or infinite right beside these weights")
        best, error = _most_precise(slopes)
        return best if abs(best.excess) > tolerance + 5 * error else None

    def _slope(self, direction: Array, step: float) -> _Slope:
        losses, points = [], []
        for sign in (1, -1):
            self._leaf[...] = self._saved + sign * step * direction
            points.append(np.array(self._leaf, self._gradient.dtype))  # as the weights rounded it
            losses.append(self._loss_now())
        ahead, behind = losses
        claimed = float(np.vdot(self._gradient, points[0] - points[1]).real) / (2 * step)
        excess = (ahead - behind) / (2 * step) - claimed
        bend = (ahead + behind - 2 * self._loss) / (2 * step)
        rounding = self._eps * (abs(ahead) + abs(behind)) / (2 * step)
        return _Slope(claimed, excess, bend, rounding, not ahead == behind == self._loss)


def _most_precise(slopes: list[_Slope]) -> tuple[_Slope, float]:
    """The slope with the least error, and that error. `slopes` go from the longest step down.

    The search climbs from the shortest step and takes only what agrees with its best so far, since
    long steps also agree with each other where the loss levels off.
    """
    best, least = slopes[-1], math.inf
    for i in range(len(slopes) - 2, 0, -1):
        longer, slope, shorter = slopes[i - 1 : i + 2]
        # On a kink either one-sided slope is right. Only a smooth bend shrinks with the step.
        kink = abs(shorter.bend - slope.bend / _RATIO)
        gap = max(abs(slope.excess - longer.excess), abs(slope.excess - shorter.excess))
        error = gap + kink + slope.rounding
        if error < least and abs(slope.excess - best.excess) <= 4 * least:
            best, least = slope, error
    return best, least
