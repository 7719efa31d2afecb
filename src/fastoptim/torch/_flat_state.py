"""The state of `LBFGS` and `BFGS`: one solver for all parameters, with torch's keys."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastoptim._core import quasi_newton as core
from fastoptim._types import Array


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _dense_gradient(p: Tensor) -> Tensor:
    if (grad := p.grad) is None:
        return p.new_zeros((), dtype=torch.float32).expand(_real(p).shape)
    return _real(grad if grad.layout is torch.strided else grad.to_dense())


def _layout(params: list[Tensor]) -> list[Any]:
    return [(id(p), p.shape, p.dtype, p.device) for p in params]


class FlatState(dict[str, Any]):
    """It holds torch's two counts. Reading another of torch's keys makes a copy from the solver.

    `option` is the history size of L-BFGS, or the flag `self_scaling` of BFGS.
    """

    def __init__(self, params: list[Tensor], option: int | bool, saved: Mapping[str, Any]) -> None:
        super().__init__(func_evals=saved.get("func_evals", 0), n_iter=saved.get("n_iter", 0))
        self._params, self._option, self._layout = list(params), option, _layout(params)
        if wrong := [p.dtype for p in params if not (p.is_floating_point() or p.is_complex())]:
            raise TypeError(f"a parameter has dtype {wrong[0]}, which has no gradient")
        reals = [_real(p.detach()) for p in params]
        sizes, epsilons = [p.numel() for p in reals], [torch.finfo(p.dtype).eps for p in reals]
        self.solver = solver = core.Solver(
            sum(sizes),
            np.float32 if min(epsilons) > 2**-52 else np.float64,
            history=None if isinstance(option, bool) else min(option, core.MAX_HISTORY),
            self_scaling=option,  # type: ignore[arg-type]
            epsilon=max(epsilons),
        )
        with torch.inference_mode(False):
            self._trial, self._gradients = (
                [
                    x.view(p.shape)
                    for x, p in zip(torch.split(torch.from_numpy(v), sizes), reals, strict=True)
                ]
                for v in (solver.trial, solver.trial_gradient)
            )
        self._is_narrow = any(p.dtype != self._trial[0].dtype for p in reals)
        self._closure: Callable[[], Any] | None = None
        self.sign = 1
        if self["n_iter"] or "progress" in saved:
            self._restore(saved)

    def fits(self, params: list[Tensor], option: Any) -> bool:
        return "n_iter" in self and option == self._option and _layout(params) == self._layout

    @contextmanager
    def calling(self, closure: Callable[[], Any], maximize: bool) -> Iterator[list[Any]]:
        """Yields a list that receives the closure's first result."""
        if self._closure is not None:
            raise RuntimeError("cannot start a step while the optimizer is taking a step")
        self._first_loss: list[Any] = []
        try:
            self._closure, self.sign = closure, -1 if maximize else 1
            yield self._first_loss
        finally:
            self._closure, self._first_loss = None, []

    def _read(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._trial, list(map(_real, self._params)))

    def write(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(list(map(_real, self._params)), self._trial)
        if self._is_narrow:  # The solver must know the point that is evaluated.
            self._read()

    def start(self) -> float:
        loss = self.evaluate()
        self._read()  # Afterwards, since a closure may clamp the weights.
        return loss

    def evaluate(self) -> float:
        with torch.enable_grad():
            loss = self._closure()  # type: ignore[misc]
        self["func_evals"] += 1
        if not self._first_loss:
            self._first_loss.append(loss)
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, list(map(_dense_gradient, self._params)))
            if self.sign < 0:
                torch._foreach_neg_(self._gradients)
            return self.sign * float(loss)

    def exported(self) -> dict[str, Any]:
        """A copy in torch's layout. A search takes in its pair at once, so after one `t` is 0."""
        if not self.get("n_iter"):
            return dict(self)
        solver, device = self.solver, self._params[0].device

        def copied(array: Any) -> Tensor:
            return torch.tensor(array, dtype=self._trial[0].dtype, device=device)

        with solver.lock:
            progress, pairs, triangle = solver.progress, solver.pairs(), solver.triangle()
            steps, changes = ([copied(pair[k]) for pair in pairs] for k in (0, 1))
            state = {**self, "old_dirs": changes, "old_stps": steps, "progress": progress}
            if triangle is not None:
                return {**state, "inverse_hessian": copied(triangle)}
            return {
                **state,
                "al": [None] * self._option,
                "d": copied(solver.direction if progress["pending"] else 0 * solver.gradient),
                "t": progress["pending"],
                "ro": [1 / y.dot(s) for s, y in zip(steps, changes, strict=True)],
                "H_diag": progress["scale"],
                "prev_flat_grad": copied(solver.gradient),
                "prev_loss": progress["loss"],
            }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        solver = self.solver

        def fill(array: Array, key: str, tensor: Tensor) -> None:
            if tensor.shape != array.shape:
                raise ValueError(
                    f"the saved {key} has shape {tuple(tensor.shape)}, but these parameters need "
                    f"{array.shape}"
                )
            torch.from_numpy(array).copy_(tensor.detach())

        progress = solver.progress | saved.get("progress", {})
        if (triangle := solver.triangle()) is not None:
            fill(triangle, "inverse_hessian", saved["inverse_hessian"])
        else:
            fill(solver.direction, "d", saved["d"])
            fill(solver.gradient, "prev_flat_grad", saved["prev_flat_grad"])
            progress["scale"], progress["pending"] = float(saved["H_diag"]), float(saved["t"])
            progress["updates"] = len(saved["old_stps"])
            # The weights may be loaded later, so the point before the pending step is not known.
            solver.point[:] = np.nan
        for step, change in zip(saved["old_stps"], saved["old_dirs"], strict=True):
            room = solver.add_pair()
            fill(room[0], "old_stps", step)
            fill(room[1], "old_dirs", change)
        solver.progress = progress

    def __missing__(self, key: str) -> Any:
        return self.exported()[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.exported(),)
