"""L-BFGS and BFGS with the signature, closure and state dict of `torch.optim.LBFGS`."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastoptim import _checks
from fastoptim._core import quasi_newton as core
from fastoptim.quasi_newton import Result
from fastoptim.torch import _threads
from fastoptim.torch._flat_state import FlatState

_SMALL_GRADIENT = core.CONVERGED, "the gradient is within tolerance_grad"
_SMALL_CHANGE = core.CONVERGED, "the step or the change of the loss is within tolerance_change"
_Outcome = tuple[float, int, int, int, str]


def _search(state: FlatState, group: Mapping[str, Any]) -> _Outcome:
    solver, counted = state.solver, state["n_iter"]

    def stop(steps: int, evaluations: int) -> tuple[int, str] | None:
        state["n_iter"], progress = counted + steps, solver.progress
        size = min(1, max(abs(progress["first_loss"]), progress["first_gradient_norm"]))
        if progress["gradient_norm"] <= size * group["tolerance_grad"]:
            return _SMALL_GRADIENT
        change = min(progress["step_norm"], progress["decrease"])
        return _SMALL_CHANGE if steps and change < size * group["tolerance_change"] else None

    solver.set_search(first_step=float(group["lr"]), max_trials=25, raises_scale=True)
    # The first search is always finished, or a low limit could keep every call from moving.
    return solver.run(state, stop, group["max_iter"], group["max_eval"], least_steps=1)


def _finite_start(state: FlatState) -> tuple[float, float]:
    """The loss and the gradient's norm. Until both are finite, it shortens the last fixed step."""
    solver = state.solver
    for tries_left in reversed(range(12)):
        loss, norm = state.start(), solver.measure()
        if math.isfinite(loss + norm) or not (step := solver.progress["pending"]):
            break
        if math.isnan(solver.point[0]):  # The step was loaded from a state dict.
            solver.point[:] = solver.trial - step * solver.direction
        solver.progress |= {"pending": step / 10 if tries_left > 1 else 0}
        solver.trial[:] = solver.point + solver.progress["pending"] * solver.direction
        state.write()
    return loss, norm


def _take_fixed_steps(state: FlatState, group: Mapping[str, Any]) -> _Outcome:
    """The iteration without a search. Its thresholds and the order of its tests are torch's."""
    solver, tolerance, before = state.solver, group["tolerance_change"], state["func_evals"]
    steps, loss, end = 0, math.nan, None
    while True:
        earlier, (loss, norm) = loss, _finite_start(state)
        step = solver.progress["pending"]
        if not math.isfinite(loss + norm):
            end = core.NOT_FINITE_AT_START
        elif norm <= group["tolerance_grad"]:
            end = _SMALL_GRADIENT
        elif steps >= group["max_iter"]:
            end = core.OUT_OF_STEPS
        elif steps and state["func_evals"] - before >= group["max_eval"]:
            end = core.OUT_OF_EVALUATIONS
        elif steps and (abs(loss - earlier) < tolerance or _is_within(solver, step, tolerance)):
            end = _SMALL_CHANGE
        if end:
            break
        step = float(group["lr"])
        if not state["n_iter"]:
            step *= min(1, 1 / float(abs(solver.trial_gradient).sum(dtype=float)))
        slope = solver.fixed_step(step, least_product=1e-10)
        steps, state["n_iter"] = steps + 1, state["n_iter"] + 1
        solver.progress |= {"loss": loss, "pending": step if math.isfinite(slope) else 0}
        if not math.isfinite(slope) or slope > -tolerance:
            end = _SMALL_CHANGE if math.isfinite(slope) else core.NOT_FINITE_AHEAD
            break
        state.write()
        if steps >= group["max_iter"]:
            loss, end = math.nan, core.OUT_OF_STEPS
            break
    return loss, steps, state["func_evals"] - before, *end


def _is_within(solver: core.Solver, step: float, tolerance: float) -> bool:
    """Whether no element of the step is above the tolerance. The first few mostly settle it."""
    parts = solver.direction[:64], solver.direction
    return all(abs(part).max() * step <= tolerance for part in parts)


class _QuasiNewton(torch.optim.Optimizer):
    result: Result | None = None
    """How the last `step` ended. Its loss is NaN if the new weights were not evaluated."""

    _own_option: str  # the key that tells this class's groups from those of others
    _numel_cache = None

    @property
    def _params(self) -> list[Tensor]:
        """torch's own step reads this and `_numel_cache`, and programs find the state by it."""
        params: list[Tensor] = self.param_groups[0]["params"]
        return params

    def _set_up(self, params: ParamsT, options: dict[str, Any]) -> None:
        if options["max_eval"] is None:
            options["max_eval"] = options["max_iter"] * 5 // 4
        torch.optim.Optimizer.__init__(self, params, options)
        self._new_state(self._group(), {})  # It refuses what the first step would.

    def _group(self) -> dict[str, Any]:
        if len(self.param_groups) != 1:
            name = type(self).__name__
            raise ValueError(f"{name} doesn't support per-parameter options (parameter groups)")
        group = self.param_groups[0]
        if not 0 <= float(group["lr"]) < math.inf:
            raise ValueError(f"Invalid learning rate: {group['lr']}")
        return group

    def _new_state(self, group: Mapping[str, Any], saved: Mapping[str, Any]) -> FlatState | None:
        """None if these parameters are left to torch's own code."""
        raise NotImplementedError

    def _step(self, closure: Callable[[], Any], state: FlatState, searches: bool) -> Any:
        group, solver = self.param_groups[0], state.solver
        with solver.lock, state.calling(closure, group.get("maximize", False)) as first_loss:
            solver.use_threads(torch.get_num_threads(), _threads.openmp)
            loss, steps, calls, status, reason = (_search if searches else _take_fixed_steps)(
                state, group
            )
        self.result = Result(state.sign * loss, steps, calls, status == core.CONVERGED, reason)
        return first_loss[0]

    def _current_state(self) -> FlatState | None:
        """The first parameter's state. It is made anew if it was loaded, cleared or outdated."""
        group = self._group()
        first = group["params"][0]
        saved = self.state.get(first, {})
        if isinstance(saved, FlatState):
            if saved.fits(group["params"], group[self._own_option]):
                return saved
            saved = saved.exported()
        state = self._new_state(group, saved)
        self.state[first] = saved if state is None else state
        return state

    def state_dict(self) -> dict[str, Any]:
        """The state in torch's layout. The tensors are copies."""
        snapshot = super().state_dict()
        for index, state in snapshot["state"].items():
            if isinstance(state, FlatState):
                snapshot["state"][index] = state.exported()
        return snapshot

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks a state dict, and then takes a copy of it."""
        group, params = state_dict["param_groups"][0], self.param_groups[0]["params"]
        if self._own_option not in group:
            raise ValueError(f"this is not a state dict of {type(self).__name__}")
        # This reads the saved tensors itself, since torch would round them to the weights' dtype.
        saved = state_dict["state"].get(group["params"][0], {})
        state = self._new_state({**group, "params": params}, saved)
        super().load_state_dict(state_dict)
        if state is not None and saved:
            self.state[params[0]] = state


class LBFGS(_QuasiNewton, torch.optim.LBFGS):
    """`torch.optim.LBFGS`. Without a line search it has torch's iterates, to rounding.

    Its `"strong_wolfe"` is that of `fastoptim.LBFGS`. With it, both tolerances are multiplied by
    the size of the first loss or gradient, if those are under 1. A step to a NaN or infinite loss
    is shortened. `step` returns the closure's first loss, as torch's does, and `result` says how it
    ended. Parameters that are not plain tensors on the CPU are left to torch's own code.

    ```python
    optimizer = fastoptim.torch.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    ```
    """

    _own_option = "history_size"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        maximize: bool = False,
    ) -> None:
        options = {k: v for k, v in locals().items() if k not in ("self", "params")}
        self._set_up(params, options)

    def _new_state(self, group: Mapping[str, Any], saved: Mapping[str, Any]) -> FlatState | None:
        if not all(p.is_cpu and not hasattr(p, "placements") for p in group["params"]):
            return None
        history = _checks.integer("history_size", group["history_size"], 1)
        return FlatState(group["params"], history, saved)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any]) -> Any:
        """Takes up to `max_iter` iterations. `closure` computes the loss and its gradients."""
        state, group = self._current_state(), self.param_groups[0]
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError("only 'strong_wolfe' is supported")
        if state is not None:
            return self._step(closure, state, group["line_search_fn"] is not None)
        if (
            group.get("maximize")
            and "maximize" not in inspect.signature(torch.optim.LBFGS).parameters
        ):
            raise ValueError("off the CPU, maximize needs a release of torch whose LBFGS has it")
        with torch.no_grad():  # Unwrapped, or the step's hooks would run twice.
            return inspect.unwrap(torch.optim.LBFGS.step)(self, closure)


class BFGS(_QuasiNewton):
    """`fastoptim.BFGS` with the arguments and closure of `LBFGS`, for up to 20,000 weights.

    It always searches the line, whatever `line_search_fn` is. Its matrix is float64, on the CPU.

    ```python
    optimizer = fastoptim.torch.BFGS(model.parameters(), max_iter=1000)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    ```
    """

    _own_option = "self_scaling"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        line_search_fn: str | None = "strong_wolfe",
        maximize: bool = False,
        self_scaling: bool = True,
    ) -> None:
        options = {k: v for k, v in locals().items() if k not in ("self", "params")}
        self._set_up(params, options)

    def _new_state(self, group: Mapping[str, Any], saved: Mapping[str, Any]) -> FlatState:
        self_scaling = _checks.flag("self_scaling", group["self_scaling"])
        return FlatState(group["params"], self_scaling, saved)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any]) -> Any:
        """Takes up to `max_iter` iterations. `closure` computes the loss and its gradients."""
        return self._step(closure, self._current_state(), searches=True)  # type: ignore[arg-type]
