"""Losses on all of the data at once, and what times a quasi-Newton method on them."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.timing import Trial, Turn, WrongResultError
from benchmarks.workloads import Array, Workload
from benchmarks.workloads.training import Run, Training

Objective = Callable[[Array], tuple[float, Array]]


class _EnoughError(Exception):
    """Raised by an objective, so that every library is stopped in the same way."""


def with_numpy(objective: Objective, x: Array, history: int) -> None:
    import fastoptim as fo

    fo.LBFGS(x, history=history).minimize(lambda: objective(x), 10**6, tolerance=0)


def with_scipy(
    objective: Objective, x: Array, history: int, ours: bool, bounds: Any = None
) -> None:
    from scipy.optimize import Bounds, minimize

    from fastoptim.scipy import lbfgs

    options, box = {"maxcor": history, "ftol": 0, "gtol": 0}, bounds and Bounds(*bounds)
    minimize(objective, x, (), lbfgs if ours else "L-BFGS-B", True, bounds=box, options=options)


def with_pylbfgs(objective: Objective, x: Array, history: int) -> None:
    from lbfgs import LBFGS

    def fill(x: Array, gradient: Array) -> float:
        try:
            loss, gradient[:] = objective(x)
        except _EnoughError:
            # An exception cannot pass through PyLBFGS, but a minimum ends its run.
            loss, gradient[:] = -1e300, 0
        return loss

    solver = LBFGS()
    solver.m, solver.epsilon = history, 0
    solver.minimize(fill, x)


def with_optax(objective: Objective, x: Array, history: int) -> None:
    """It takes fixed steps, since its search needs an objective that JAX can trace."""
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)
    solver = optax.lbfgs(learning_rate=1.0, memory_size=history, linesearch=None)

    def update(state: Any, x: Any, gradient: Any) -> Any:
        move, state = solver.update(gradient, state, x)
        return state, x + move

    # The first state holds one array twice, which could not be donated.
    state, step = jax.tree.map(jax.numpy.copy, solver.init(x)), jax.jit(update, donate_argnums=0)
    while True:
        state, x = step(state, x, objective(np.asarray(x))[1])


def _torch_optimizer(name: str, params: Any, **options: Any) -> Any:
    import torch

    import fastoptim.torch

    cls = torch.optim.LBFGS if name == "torch" else getattr(fastoptim.torch, name)
    return cls(params, max_iter=20_000, tolerance_grad=0, tolerance_change=0, **options)


def with_torch(objective: Objective, x: Array, history: int, optimizer: str) -> None:
    """Without a line search, which is torch's default and its fastest."""
    import torch

    weights = torch.from_numpy(x)

    def closure() -> float:
        loss, gradient = objective(x)
        weights.grad = torch.from_numpy(gradient)
        return loss

    _torch_optimizer(optimizer, [weights], history_size=history).step(closure)


class OwnWork(Trial):
    """The median time from one evaluation to the next, once the history is full."""

    def __init__(self, workload: Workload, solve: Callable[..., None], **options: Any) -> None:
        self.solve, self.options, self.history = solve, options, workload.options["history"]
        self.curvatures = np.geomspace(1e-4, 1, workload.size).astype(workload.dtype)
        self.count = self.history + (12 if workload.size > 50_000 else 60)

    def _run(self) -> tuple[list[float], list[float]]:
        marks, losses = [], []

        def objective(x: Array) -> tuple[float, Array]:
            marks.append(time.perf_counter())
            if len(losses) == self.count:
                raise _EnoughError
            gradient = self.curvatures * x
            losses.append(float(np.einsum("i,i", gradient, x)) / 2)
            marks.append(time.perf_counter())
            return losses[-1], gradient

        with contextlib.suppress(_EnoughError):
            self.solve(objective, np.ones_like(self.curvatures), self.history, **self.options)
        return list(np.diff(marks)[1::2]), losses

    def check(self) -> None:
        """Each turn checks its own run."""

    def turn(self, seconds: float, statistic: str) -> Turn:
        cpu, start = time.process_time(), time.perf_counter()
        gaps, losses = self._run()
        if len(losses) < self.count or not losses[-1] < 0.01 * losses[0]:
            raise WrongResultError(f"its loss is {losses[-1]:.3g} after {len(losses)} evaluations")
        gap = statistics.median(gaps[self.history + 2 :])
        return Turn(gap, gap, (time.process_time() - cpu) / (time.perf_counter() - start))


class _ToGoal(Training):
    """A run for each seed. It ends at the first loss under the goal."""

    def __init__(self, workload: Workload, **options: Any) -> None:
        self.options = workload.options | options

    def solver(self, watched: Callable[[float], float], seed: int) -> Callable[[], object]:
        """Sets a run up. Its objective must pass each loss through `watched`."""
        raise NotImplementedError

    def new_run(self) -> Run:
        goal, lowest = self.options["goal"], [math.inf] * self.options.get("seeds", 1)

        def watched(seed: int, loss: float) -> float:
            lowest[seed] = min(lowest[seed], loss)
            if loss <= goal:
                raise _EnoughError
            return loss

        solvers = [self.solver(partial(watched, seed), seed) for seed in range(len(lowest))]

        def train() -> None:
            for solve in solvers:
                with contextlib.suppress(_EnoughError):
                    solve()
            if max(lowest) > goal:
                raise WrongResultError(f"it stopped at a loss of {max(lowest):.4g}")

        return train, lambda: goal


class Deblurring(_ToGoal):
    """Non-negative least squares for stars and discs under a Gaussian blur, in 256² pixels."""

    def solver(self, watched: Callable[[float], float], seed: int) -> Callable[[], object]:
        from scipy.fft import irfft2, rfft2

        rng, (i, j) = np.random.default_rng(seed), np.ogrid[:256, :256]
        image = 5.0 * (rng.random((256, 256)) < 0.005)
        for row, column, radius in rng.uniform([0, 0, 5], [256, 256, 30], (20, 3)):
            image += np.hypot(i - row, j - column) < radius
        distance = np.hypot(np.minimum(i, 256 - i), np.minimum(j, 256 - j))
        spread = np.exp(-((distance / 2) ** 2) / 2)
        blur = rfft2(spread / spread.sum()).real
        seen = irfft2(blur * rfft2(image)) + 0.01 * rng.standard_normal(image.shape)
        normal, pulled, offset = blur**2 + 1e-4, irfft2(blur * rfft2(seen)).ravel(), np.sum(seen**2)

        def objective(x: Array) -> tuple[float, Array]:
            gradient = irfft2(normal * rfft2(x.reshape(256, 256))).ravel() - pulled
            return watched(float(np.einsum("i,i", x, gradient - pulled) + offset) / 2), gradient

        start, ours = np.zeros(image.size), self.options["ours"]
        return lambda: with_scipy(objective, start, 10, ours, bounds=(0, np.inf))


class Pinn(_ToGoal):
    """A tanh network in float64 that is fitted to a differential equation on a square."""

    def solver(self, watched: Callable[[float], float], seed: int) -> Callable[[], object]:
        import torch
        from torch import nn

        torch.manual_seed(seed)
        hidden = [
            m for _ in range(self.options["depth"] - 1) for m in (nn.Linear(20, 20), nn.Tanh())
        ]
        net = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), *hidden, nn.Linear(20, 1)).double()
        inside = (
            2 * torch.rand(self.options["points"], 2, dtype=torch.float64) - 1
        ).requires_grad_()
        params = list(net.parameters())
        optimizer = _torch_optimizer(
            self.options["optimizer"], params, line_search_fn="strong_wolfe"
        )

        def closure() -> float:
            optimizer.zero_grad()
            loss = self.options["equation"](net, inside).square().mean()
            loss.backward(inputs=params)
            return watched(loss.item())

        return lambda: optimizer.step(closure)


def _slopes(u: Any, points: Any) -> Any:
    import torch

    return torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)


def poisson(net: Any, points: Any) -> Any:
    """The residual of -Δu = 2π² sin(πx) sin(πy). The form of u makes it zero on the edges."""
    x, y = points.unbind(1)
    u_x, u_y = _slopes((1 - x * x) * (1 - y * y) * net(points)[:, 0], points)
    laplacian = _slopes(u_x, points)[0] + _slopes(u_y, points)[1]
    return laplacian / (2 * math.pi**2) + (math.pi * x).sin() * (math.pi * y).sin()


def burgers(net: Any, points: Any) -> Any:
    """The residual of u_t + u u_x = u_xx/(100π) up to t = 1, from -sin(πx) and zero at the ends."""
    x, t = points[:, 0], (points[:, 1] + 1) / 2
    u = t * (1 - x * x) * net(points)[:, 0] - (math.pi * x).sin()
    u_x, half_u_t = _slopes(u, points)
    return 2 * half_u_t + u * u_x - _slopes(u_x, points)[0] / (100 * math.pi)
