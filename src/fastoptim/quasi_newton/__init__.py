"""L-BFGS and BFGS, for a smooth loss that is computed on all of the data at once.

```python
opt = fastoptim.LBFGS(params, bounds=(0, None))
result = opt.minimize(loss_and_grads, max_steps=500)  # loss_and_grads() reads params
```
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastoptim import _checks
from fastoptim._checkpoint import archive, files
from fastoptim._core import quasi_newton as core
from fastoptim._core.runtime import uninterrupted
from fastoptim._types import ArrayTree
from fastoptim.optimizers import copies, restore
from fastoptim.quasi_newton import _saving
from fastoptim.quasi_newton._weights import Weights

__all__ = ["BFGS", "LBFGS", "QuasiNewton", "Result"]

LossAndGrads = Callable[[], tuple[Any, ArrayTree]]


class Result(NamedTuple):
    """How one call ended.

    Attributes:
        loss: At the weights that the parameters hold.
        steps: The iterations of this call.
        evaluations: Its calls of the function, with the first, at the starting weights.
        converged: Whether it met the tolerance, or reached the noise of the loss.
        reason: Why it stopped, in words.
    """

    loss: float
    steps: int
    evaluations: int
    converged: bool
    reason: str


def _has_converged(progress: Mapping[str, float], tolerance: float) -> bool:
    """No test alone will do: a steep start flatters the gradient, and a narrow valley the step."""
    size = max(progress["weight_norm"], progress["first_weight_norm"])
    step = max(progress["step_norm"], progress["earlier_step_norm"])
    still_falling = progress["decrease"] > 0.1 * abs(progress["loss"])
    is_level = progress["gradient_norm"] <= tolerance * progress["first_gradient_norm"]
    return is_level and step <= size * tolerance ** (1.5 if still_falling else 1)


class QuasiNewton:
    """What `LBFGS` and `BFGS` share. `params` is an array or a tree of them, updated in place.

    `bounds` is None or `(lower, upper)`. Each side is a number, None, or a tree like `params` of
    arrays, numbers and None. Weights outside the bounds are clipped before the first evaluation.
    """

    _copy_probe: copies.CopyProbe | None = None  # Only a copy has one.

    def __init__(
        self, params: ArrayTree, history: int | None, self_scaling: bool, bounds: Any
    ) -> None:
        self._history, self._self_scaling, self._bounds = history, self_scaling, bounds
        self._weights, self._step_count = self._new_weights(params, bounds), 0

    def _new_weights(self, params: ArrayTree, bounds: Any) -> Weights:
        return Weights(params, self._history, self._self_scaling, bounds)

    def step(self, loss_and_grads: LossAndGrads) -> float:
        """Takes one iteration, and returns the loss at the new weights.

        It begins by evaluating the present weights, since they or the function may have changed.
        So `minimize` takes the same steps with about half of the evaluations.
        """
        return self.minimize(loss_and_grads, max_steps=1, tolerance=0).loss

    def minimize(
        self,
        loss_and_grads: LossAndGrads,
        max_steps: int = 1000,
        *,
        tolerance: float = 1e-6,
        callback: Callable[[Result], Any] | None = None,
        max_evaluations: int | None = None,
    ) -> Result:
        """Iterates until it converges, or can go no further. A later call goes on from there.

        `loss_and_grads()` reads the parameters, and returns the loss and a tree of gradients like
        that of `Optimizer.step`. A NaN or infinite result shortens the step, but at the start it
        raises FloatingPointError. After any exception, the weights are the best accepted.

        The run has converged when the gradient is under `tolerance` times its first size, and a
        step is under `tolerance` times the largest weight. With 0, it goes on to the loss's noise.

        `callback(result)` is called after each step. It stops the run by returning True or raising
        StopIteration, and it may save the optimizer or edit the weights in place.
        """
        if not callable(loss_and_grads):
            raise TypeError("pass a function that returns (loss, grads), and not the gradients")
        _checks.integer("max_steps", max_steps, 0)
        tolerance = _checks.non_negative("tolerance", tolerance)
        _checks.function("callback", callback)
        limit = math.inf
        if max_evaluations is not None:
            limit = _checks.integer("max_evaluations", max_evaluations, 1)
        copies.refuse_if_orphaned(self._copy_probe)
        weights, counted = self._current_weights(), 0
        solver = weights.solver

        def stop(steps: int, evaluations: int) -> tuple[int, str] | None:
            nonlocal counted
            progress = solver.progress
            if steps > counted:
                counted, self._step_count = steps, self._step_count + 1
                if callback is not None:
                    now = Result(progress["loss"], steps, evaluations, False, "running")
                    if _asks_to_stop(callback, now):
                        return core.BY_CALLBACK
                    weights.refuse_if_replaced("the callback")
                    weights.read()
                    if not np.array_equal(solver.trial, solver.point):
                        return core.RESTART
            if _has_converged(progress, tolerance):
                return core.CONVERGED, "the gradient and the last step are within the tolerance"
            return None

        with solver.lock:
            solver.refuse_if_running("start a step")
            weights.function = loss_and_grads
            try:
                *counts, status, reason = solver.run(weights, stop, max_steps, limit)
            finally:
                del weights.function
        if status != core.STOPPED:
            weights.refuse_if_replaced("loss_and_grads")
        if status == core.BAD_START:
            raise FloatingPointError(f"{reason} (the loss is {counts[0]})")
        return Result(*counts, status == core.CONVERGED, reason)  # type: ignore[call-arg,arg-type]

    @property
    def params(self) -> ArrayTree:
        """The container. The history outlives assigning one with the same names and shapes."""
        return self._weights.params

    @params.setter
    def params(self, params: ArrayTree) -> None:
        self._switch_to(params, self._bounds)
        self._copy_probe = None

    @property
    def bounds(self) -> Any:
        """`(lower, upper)` or None. Their values are copied, so assign this to change them."""
        return self._bounds

    @bounds.setter
    def bounds(self, bounds: Any) -> None:
        self._switch_to(self.params, bounds)

    @property
    def step_count(self) -> int:
        """The number of steps in all calls."""
        return self._step_count

    def _current_weights(self) -> Weights:
        if not self._weights.are_current():
            self._switch_to(self.params, self._bounds)
        return self._weights

    def _switch_to(self, params: ArrayTree, bounds: Any) -> None:
        old = self._weights
        with old.solver.lock:
            old.solver.refuse_if_running("change the parameters or the bounds")
            new = self._new_weights(params, bounds)
            if new.shapes() == old.shapes():
                if old.solver.progress["updates"]:
                    new.refuse_if_renamed(old)
                _saving.fill(new.solver, _saving.arrays_of(old.solver), restore.from_memory)
            self._weights, self._bounds = new, bounds

    def state_dict(self) -> dict[str, Any]:
        """An independent snapshot of the history, the count and the settings."""
        with self._weights.solver.lock:
            return _saving.snapshot(self._weights, self._header(self._weights), with_weights=False)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> restore.Unmatched:
        """Checks all of a snapshot, then takes it. It is `load` without the weights."""
        return self._load(state_dict, restore.from_memory, "the state dict", strict, False)

    def save(self, path: files.File) -> None:
        """Writes the parameters and the state to a binary file, or atomically to exactly `path`."""
        weights = self._current_weights()
        with weights.solver.lock:
            snapshot = _saving.snapshot(weights, self._header(weights), with_weights=True)
            with files.for_writing(path) as file:
                archive.write(file, snapshot)

    def load(self, path: files.File, strict: bool = True) -> restore.Unmatched:
        """Restores the parameters and the state in place, from a path or a binary file.

        A damaged file raises ValueError, and changes nothing. With `strict`, so does one of a run
        with other parameters or settings. Without, this loads the weights that fit by name, from a
        checkpoint of any optimizer, and the history if all of them fit and the class is the same.
        """
        copies.refuse_if_orphaned(self._copy_probe)
        with files.for_reading(path) as file:
            with restore.explaining(files.name_of(path)):
                saved = archive.Archive(file)
            return self._load(saved.snapshot, saved.verified, files.name_of(path), strict, True)

    def _load(
        self, saved: Any, source: restore.Source, what: str, strict: bool, with_weights: bool
    ) -> restore.Unmatched:
        with self._weights.solver.lock:
            self._weights.solver.refuse_if_running("load")
            strict = _checks.flag("strict", strict)
            new = self._new_weights(self.params, self._bounds)
            with restore.explaining(what):
                plan = _saving.prepare(new, self._header(new), saved, source, strict, with_weights)

            def commit() -> None:
                for fill, array in plan.copies:
                    fill(array)
                self._weights, self._step_count = new, plan.step_count

            uninterrupted(commit)
            return plan.unmatched

    def _header(self, weights: Weights) -> dict[str, Any]:
        kind, own = "LBFGS", {"history": self._history}
        if self._history is None:
            kind, own = "BFGS", {"self_scaling": self._self_scaling}
        settings = {**own, "bounds": _saving.digest_of_bounds(weights)}
        return {"optimizer": kind, "step_count": self._step_count, "settings": settings}

    def __getstate__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != "_weights"}
        probe = attributes.pop("_copy_probe", None)
        weights = self._current_weights()
        probe = copies.CopyProbe(dict(zip(weights.tree.names, weights.arrays, strict=True)), probe)
        return attributes, self.params, QuasiNewton.state_dict(self), probe

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, params, snapshot, probe = state
        vars(self).update(attributes, _copy_probe=probe)
        self._weights = self._new_weights(params, self._bounds)
        QuasiNewton.load_state_dict(self, snapshot, strict=False)

    def __repr__(self) -> str:
        settings = self._header(self._weights)["settings"]
        shown = ", ".join(f"{name}={value}" for name, value in settings.items() if name != "bounds")
        return f"{type(self).__name__}(<{len(self._weights.arrays)} arrays>, {shown})"


def _asks_to_stop(callback: Callable[[Result], Any], result: Result) -> bool:
    try:
        answer = callback(result)
    except StopIteration:
        return True
    return answer is True or answer is np.True_


class LBFGS(QuasiNewton):
    """Limited-memory BFGS (Liu and Nocedal 1989), which learns curvature from its last steps.

    It keeps `2*history + 7` vectors of the weights' size, and three more with bounds.

    ```python
    x = np.zeros(3)
    opt = fastoptim.LBFGS(x, bounds=(0, None))
    result = opt.minimize(lambda: (np.sum((x - 2) ** 2), 2 * (x - 2)))
    ```
    """

    def __init__(self, params: ArrayTree, *, history: int = 10, bounds: Any = None) -> None:
        super().__init__(params, _checks.integer("history", history, 1), False, bounds)

    @property
    def history(self) -> int | None:
        """The number of steps that it remembers."""
        return self._history


class BFGS(QuasiNewton):
    """BFGS with the whole inverse Hessian, in `4*n*n` bytes, for up to 20,000 weights.

    `self_scaling` enlarges that matrix whenever a step shows it too small (Al-Baali 1998). On an
    ill-conditioned loss, it then needs far fewer steps than plain BFGS or L-BFGS.

    ```python
    x = np.ones(3)
    result = fastoptim.BFGS(x).minimize(lambda: (np.cosh(x).sum(), np.sinh(x)))
    ```
    """

    def __init__(self, params: ArrayTree, *, self_scaling: bool = True, bounds: Any = None) -> None:
        super().__init__(params, None, _checks.flag("self_scaling", self_scaling), bounds)

    @property
    def self_scaling(self) -> bool:
        """Whether the matrix is rescaled at each step."""
        return self._self_scaling
