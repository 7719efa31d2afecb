"""Our L-BFGS and BFGS as methods for `scipy.optimize.minimize`.

```python
from fastoptim.scipy import lbfgs

result = scipy.optimize.minimize(f, x0, jac=True, method=lbfgs)  # was: method="L-BFGS-B"
```

The options, bounds, callback and result are SciPy's. A tolerance that you give has SciPy's meaning.
One that you leave out is SciPy's default, times the size of the first loss or gradient if both are
under 1, so that a small loss is not taken for a converged one.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fastoptim import _checks, _scipy
from fastoptim._core import quasi_newton as core
from fastoptim._core.training import copy_all
from fastoptim._types import Array
from fastoptim.quasi_newton._weights import representable_bounds

__all__ = ["bfgs", "lbfgs"]

_optimize = _scipy.load("optimize")
_IGNORED = ("iprint", "workers")


class _Problem:
    """A function of one vector. It takes the arguments that `minimize` gives every method."""

    def __init__(
        self,
        fun: Any,
        x0: Any,
        history: int | None,
        self_scaling: bool = True,
        *,
        args: tuple[Any, ...] = (),
        jac: Any = None,
        bounds: Any = None,
        callback: Any = None,
        constraints: Any = (),
        hess: Any = None,
        hessp: Any = None,
        eps: Any = None,
        finite_diff_rel_step: Any = None,
        disp: Any = False,
        **unknown: Any,
    ) -> None:
        if constraints:
            raise ValueError("this method takes bounds, but no other constraints")
        if hess is not None or hessp is not None:
            warnings.warn("this method does not use the Hessian", RuntimeWarning, stacklevel=4)
        if names := ", ".join(name for name in unknown if name not in _IGNORED):
            message = f"Unknown solver options: {names}"
            warnings.warn(message, _optimize.OptimizeWarning, stacklevel=4)
        x0 = np.ravel(x0).astype(np.float64, casting="same_kind")
        # For jac=True, `minimize` wraps the function in a cache that copies and compares each x.
        if type(fun).__name__ == "MemoizeJac" and jac == fun.derivative:
            fun, jac = fun.fun, True
        self.fun, self.jac, self.args, self.callback, self.disp = fun, jac, args, callback, disp
        self.eps, self.relative_step = eps, finite_diff_rel_step
        self.solver = solver = core.Solver(
            x0.size, float, history, self_scaling, bounds is not None
        )
        self.x, self.gradient, self.calls = solver.trial, solver.trial_gradient, 0
        self.bounds = (-math.inf, math.inf) if bounds is None else _sides(bounds, x0)
        if bounds is not None:
            solver.lower[:], solver.upper[:] = self.bounds
        np.clip(x0, *self.bounds, out=self.x)
        self.calls_each = 1 if jac is True or callable(jac) else 1 + x0.size

    def write(self) -> None:
        """The function is given a copy of the solver's own vector, so there is nothing to do."""

    def evaluate(self) -> float:
        if self.jac is True:
            self.calls += 1
            returned, gradient = self.fun(self._new_x(), *self.args)
            loss = _scalar(returned)
        elif not math.isfinite(loss := self._loss(self._new_x())):
            return loss
        elif callable(self.jac):
            gradient = self.jac(self._new_x(), *self.args)
        else:
            gradient = self._differences(loss)
        if math.isfinite(loss):
            if (gradient := np.asarray(gradient)).size != self.x.size:
                raise ValueError(f"the gradient has {gradient.size} elements, and x {self.x.size}")
            if not copy_all([self.gradient], [gradient]):
                np.copyto(self.gradient, gradient.ravel())
        return loss

    start = evaluate

    def _new_x(self) -> Array:
        copy_all([x := np.empty_like(self.x)], [self.x])
        return x

    def _loss(self, x: Array) -> float:
        self.calls += 1
        return _scalar(self.fun(x, *self.args))

    def _differences(self, loss: float) -> Array:
        """Forward differences, taken backwards where a bound is in the way."""
        x, (lower, upper) = self.x, self.bounds
        step = (self.relative_step or 2**-26) * np.maximum(1, abs(x))
        if self.eps is not None:
            step = np.where(x + self.eps == x, step, self.eps)
        forwards = (x + step <= upper) | (upper - x >= x - lower)
        ends, gradient = np.clip(np.where(forwards, x + step, x - step), lower, upper), 0 * x
        for i in np.flatnonzero(ends != x):
            moved = x.copy()
            moved[i] = ends[i]
            gradient[i] = (self._loss(moved) - loss) / float(ends[i] - x[i])
        return gradient

    def solve(
        self,
        has_converged: Callable[[dict[str, float], float], str | None],
        max_steps: float,
        max_calls: float,
    ) -> Any:
        """`has_converged` gets the solver's progress and the factor of the default tolerances."""
        solver, report = self.solver, _reporter(self.callback)

        def stop(steps: int, evaluations: int) -> tuple[int, str] | None:
            progress = solver.progress
            if steps and report:
                try:
                    report(solver.point.copy(), progress["loss"])
                except StopIteration:
                    return core.BY_CALLBACK
            size = min(1, max(abs(progress["first_loss"]), progress["first_gradient_norm"]))
            reason = has_converged(progress, size)
            return (core.CONVERGED, reason) if reason else None

        limit = np.floor(max_calls / self.calls_each)
        loss, steps, evaluations, status, reason = solver.run(self, stop, max_steps, limit)
        if self.disp:
            print(f"{reason}: loss {loss:g} after {steps} steps and {self.calls} evaluations")
        gradient = self.gradient if status == core.BAD_START else solver.gradient
        return _optimize.OptimizeResult(
            message=reason,
            success=status == core.CONVERGED,
            status=status,
            fun=loss,
            x=self.x.copy(),
            nit=steps,
            jac=gradient.copy(),
            nfev=self.calls,
            njev=evaluations,
        )


def _scalar(loss: Any) -> float:
    if not isinstance(loss, float) and (loss := np.asarray(loss)).size != 1:
        raise ValueError("The user-provided objective function must return a scalar value.")
    return loss if isinstance(loss, float) else float(loss.item())


def _sides(bounds: Any, x0: Array) -> list[Array]:
    if isinstance(bounds, _optimize.Bounds):
        lower, upper = bounds.lb, bounds.ub
    else:
        pairs = np.array(bounds, float)  # None becomes NaN.
        if pairs.shape not in ((x0.size, 2), (1, 2), (x0.size, 2, 1)):
            raise ValueError("bounds must be a Bounds, or (lower, upper) for each element of x0")
        lower, upper = np.where(np.isnan(pairs := pairs.reshape(-1, 2)), [-np.inf, np.inf], pairs).T
    return representable_bounds(lower, upper, x0, "x0")


def _reporter(callback: Any) -> Callable[[Array, float], object] | None:
    """SciPy gives a callback the whole result if its one parameter has this name, and else x."""
    if callback is None:
        return None
    try:
        wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # A built-in may have no signature.
        wants_result = False
    if wants_result:
        return lambda x, f: callback(intermediate_result=_optimize.OptimizeResult(x=x, fun=f))
    return lambda x, _: callback(x)


def lbfgs(
    fun: Callable[..., Any],
    x0: Any,
    *,
    maxcor: int = 10,
    ftol: float | None = None,
    gtol: float | None = None,
    maxfun: float = 15000,
    maxiter: float = 15000,
    maxls: int = 30,
    tol: float | None = None,
    **shared: Any,
) -> Any:
    """The method that replaces `"L-BFGS-B"`. By default, `ftol` is 2.2e-9 and `gtol` 1e-5.

    It never passes `maxfun`, but for the first point's differences. `iprint` and `workers` have no
    effect.

    ```python
    result = scipy.optimize.minimize(f, x0, jac=True, method=lbfgs, bounds=Bounds(0, np.inf))
    ```
    """
    ftol, gtol = (tol if given is None else given for given in (ftol, gtol))
    problem = _Problem(fun, x0, _checks.integer("maxcor", maxcor, 1), **shared)
    problem.solver.set_search(max_trials=_checks.integer("maxls", maxls, 1))

    def has_converged(progress: dict[str, float], size: float) -> str | None:
        if progress["gradient_norm"] <= (1e-5 * size if gtol is None else gtol):
            return "the projected gradient is within gtol"
        share, floor = (1e7 * 2**-52, size) if ftol is None else (ftol, 1)
        if progress["decrease"] <= share * max(abs(progress["loss"]), floor):
            return "the relative decrease of the loss is within ftol"
        return None

    result = problem.solve(has_converged, maxiter, maxfun)
    pairs: Array = np.array(problem.solver.pairs()).reshape(-1, 2, len(result.x))
    result.hess_inv = _optimize.LbfgsInvHessProduct(pairs[:, 0], pairs[:, 1])
    return result


def bfgs(
    fun: Callable[..., Any],
    x0: Any,
    *,
    gtol: float | None = None,
    norm: float = math.inf,
    maxiter: float | None = None,
    return_all: bool = False,
    xrtol: float = 0,
    c1: float = 1e-4,
    c2: float = 0.9,
    hess_inv0: Any = None,
    self_scaling: bool = True,
    tol: float | None = None,
    **shared: Any,
) -> Any:
    """The method that replaces `"BFGS"`. It also takes bounds, and `self_scaling` as `BFGS` does.

    ```python
    result = scipy.optimize.minimize(f, x0, jac=True, method=bfgs, options={"gtol": 1e-8})
    ```
    """
    if not 0 < c1 < c2 < 1:
        raise ValueError("c1 and c2 must satisfy 0 < c1 < c2 < 1")
    gtol = tol if gtol is None else gtol
    problem = _Problem(fun, x0, None, _checks.flag("self_scaling", self_scaling), **shared)
    solver, size, points = problem.solver, len(problem.x), []
    solver.set_search(c1=c1, c2=c2)
    if hess_inv0 is not None:
        _start_from(solver, np.asarray(hess_inv0, float))

    def has_converged(progress: dict[str, float], size: float) -> str | None:
        x = solver.point
        if return_all:
            points.append(x.copy())
        found = progress["gradient_norm"]
        if norm != math.inf:
            found = float(np.linalg.norm(np.clip(x - solver.gradient, *problem.bounds) - x, norm))
        if found <= (1e-5 * size if gtol is None else gtol):
            return "the gradient is within gtol"
        if xrtol and progress["step_norm"] <= xrtol * (xrtol + progress["weight_norm"]):
            return "the step is within xrtol"
        return None

    result = problem.solve(has_converged, 200 * size if maxiter is None else maxiter, math.inf)
    result.hess_inv = np.eye(size)
    for i, row in enumerate(solver.triangle_rows() if solver.progress["updates"] else ()):
        result.hess_inv[i, : len(row)] = result.hess_inv[: len(row), i] = row
    if return_all:
        result.allvecs = points
    return result


def _start_from(solver: core.Solver, matrix: Array) -> None:
    if matrix.shape != solver.point.shape * 2 or not np.allclose(matrix, matrix.T):
        raise ValueError("hess_inv0 must be a symmetric matrix, with a row for each element of x0")
    np.linalg.cholesky(matrix)  # It raises a ValueError unless the matrix is positive definite.
    for row, given in zip(solver.triangle_rows(), (matrix + matrix.T) / 2, strict=True):
        row[:] = given[: len(row)]
    solver.progress |= {"updates": 1, "scale": matrix.diagonal().min()}
