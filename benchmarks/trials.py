"""A contender set up on a workload: how its result is checked, and how one turn is timed."""

import gc
import itertools
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from benchmarks.contenders import Contender, Stepper, workload_of
from benchmarks.contenders.with_numpy import update_rows
from benchmarks.workloads import BATCH, CLIP_NORM, EMA, Array, Workload
from fastoptim import reference

SLOW = 0.2  # Seconds for a call that needs no warming up, and fewer rounds.
BATCHES = 64  # More samples than a model can fit, so its gradients never vanish.

Factory = Callable[[Workload, list[Any]], Stepper]


class WrongResultError(Exception):
    pass


class Turn(NamedTuple):
    step: float
    iteration: float  # The step and what prepares its gradients.
    cores: float  # CPU time over wall time.


class Trial:
    step: Callable[[], object]
    prepare: Callable[[], object] | None = None  # Makes new gradients before each step.
    note = ""

    def check(self) -> None:
        """Raises WrongResultError, or leaves the trial ready to be timed."""
        raise NotImplementedError

    def turn(self, seconds: float, statistic: str) -> Turn:
        """Warms up for half of `seconds`, then times calls for `seconds`."""
        summary = {"median": statistics.median, "mean": statistics.fmean}[statistic]
        gc.disable()
        try:
            samples, cores = self._timed(seconds / 2, 1)
            if (typical := statistics.median(step for step, _ in samples)) < SLOW:
                # Reading the clock must not count against a step of a microsecond.
                calls = 1 if self.prepare else math.ceil(20e-6 / typical)
                samples, cores = self._timed(seconds, calls)
        finally:
            gc.enable()
        steps, iterations = zip(*samples, strict=True)
        return Turn(summary(steps), summary(iterations), cores)

    def _timed(self, seconds: float, calls: int) -> tuple[list[tuple[float, float]], float]:
        step, prepare, clock, batch = self.step, self.prepare, time.perf_counter, range(calls)
        samples: list[tuple[float, float]] = []
        cpu, first = time.process_time(), clock()
        while not samples or clock() < first + seconds:
            start = clock()
            if prepare:
                prepare()
            middle = clock()
            for _ in batch:
                step()
            end = clock()
            samples.append(((end - middle) / calls, (end - start) / calls))
        return samples, (time.process_time() - cpu) / (clock() - first)


class Stepping(Trial):
    """Checks some steps against the float64 reference, on the gradients that the stepper got."""

    checked_steps = 8

    def __init__(self, workload: Workload, stepper: Stepper) -> None:
        self.workload, self.stepper, self.step = workload, stepper, stepper.step
        self.rule = getattr(reference, workload.rule)

    def next_gradients(self, step: int) -> list[Any]:
        """Gives the stepper new gradients, and returns them."""
        raise NotImplementedError

    def sample(self, arrays: list[Array]) -> Array:
        """Both ends of every tensor, and some thousands of elements spread between them."""
        parts = []
        for array in arrays:
            ends = np.arange(-min(array.size, 256), min(array.size, 256))
            parts.append(array.flat[np.r_[ends, 0 : array.size : array.size // 8192 | 1]])
        return np.concatenate(parts).astype(np.float64)

    def follow(self, p: Array, gradients: list[Any], state: list[Array], **options: Any) -> None:
        g = self.sample(gradients)
        if self.workload.clip_and_average:
            norm = math.sqrt(sum(np.square(x).sum(dtype=np.float64) for x in gradients))
            g *= min(1, CLIP_NORM / norm)
        self.rule(p, g, *state, **options)

    def check(self) -> None:
        first = self.sample(self.stepper.weights())
        expected, average = first.copy(), np.zeros(first.shape)
        state = [np.zeros(first.shape) for _ in range(self.workload.moments)]
        options = self.workload.hyperparameters
        if self.stepper.eps_mode:
            options["eps_mode"] = self.stepper.eps_mode
        for step in range(1, self.checked_steps + 1):
            self.follow(expected, self.next_gradients(step), state, step=step, **options)
            self.step()
            if self.workload.clip_and_average:
                average += (1 - EMA) * (expected - average)
        self._compare("weight", self.stepper.weights(), expected, first)
        if self.workload.clip_and_average:
            average /= 1 - EMA**self.checked_steps
            self._compare("average", self.stepper.averages(), average, first)

    def _compare(self, what: str, arrays: list[Array], expected: Array, first: Array) -> None:
        """Allows a small share of the typical move, and a rounding of the weight at each step."""
        moves = (expected - first)[expected != first]
        move = math.sqrt(np.mean(np.square(moves)))
        share = 0.05 if "bfloat16" in (self.workload.dtype, self.workload.state_dtype) else 0.002
        rounding = self.checked_steps * float(ml_dtypes.finfo(self.workload.dtype).eps)
        error = np.abs(self.sample(arrays) - expected)
        if not np.all(error <= share * move + rounding * np.abs(expected)):
            raise WrongResultError(f"a {what} is off by {error.max():.2g} in a move of {move:.2g}")


class Dense(Stepping):
    """The timed steps reuse the last gradients of the check."""

    checked_steps = 2

    def __init__(self, workload: Workload, factory: Factory) -> None:
        super().__init__(workload, factory(workload, workload.parameters()))

    def next_gradients(self, step: int) -> list[Array]:
        gradients = self.workload.gradients(step)
        self.stepper.feed(gradients)
        return gradients

    def check(self) -> None:
        super().check()
        if self.workload.zero_gradients:
            # Written, since untouched zeros would all be one cached page.
            self.stepper.feed([0 * g for g in self.workload.gradients(0)])
            for _ in range(self.workload.zero_gradients):
                self.step()


class Sparse(Stepping):
    def __init__(self, workload: Workload, factory: Factory) -> None:
        super().__init__(workload, factory(workload, workload.parameters()))
        self.rng = np.random.default_rng(2)
        self.prepare = self.next_gradients

    def next_gradients(self, step: int = 0) -> list[Any]:
        gradients = [self.workload.sparse_gradient(self.rng)]
        self.stepper.feed(gradients)
        return gradients

    def sample(self, arrays: list[Array]) -> Array:
        return arrays[0].astype(np.float64)

    def follow(self, p: Array, gradients: list[Any], state: list[Array], **options: Any) -> None:
        update_rows(self.rule, p, gradients[0], *state, **options)


class NumpyLoop(Stepping):
    """Linear regression: one matmul forward and one backward, then the step."""

    def __init__(self, workload: Workload, factory: Factory) -> None:
        super().__init__(workload, factory(workload, workload.parameters()))
        shape = (BATCHES, 2, BATCH, workload.shapes[0][0])
        self.batches = itertools.cycle(np.random.default_rng(2).standard_normal(shape, np.float32))
        self.prepare = self.next_gradients

    def next_gradients(self, step: int = 0) -> list[Array]:
        x, target = next(self.batches)
        (w,) = self.stepper.weights()
        gradients = [x.T @ ((x @ w - target) / BATCH)]
        self.stepper.feed(gradients)
        return gradients


class Import(Trial):
    """A new interpreter that imports one module and exits."""

    def __init__(self, workload: Workload, module: str) -> None:
        self.command = [sys.executable, "-c", f"import {module}"]

    def step(self) -> None:
        subprocess.run(self.command, check=True, capture_output=True)

    def check(self) -> None:
        """Each step checks its own exit status."""


def build(contender: Contender, workload: Workload) -> Trial:
    """Sets a contender up, and checks its result."""
    workload, loaded = workload_of(contender, workload), contender.load()

    def factory(workload: Workload, params: list[Any]) -> Stepper:
        return loaded(workload, params, **contender.options)

    trial: Trial
    if workload.kind == "import":
        trial = Import(workload, contender.options["module"])
    elif issubclass(loaded, Trial):
        trial = loaded(workload)
    elif workload.kind == "torch loop":
        from benchmarks.torch_loops import TorchLoop  # Only these trials may need torch.

        trial = TorchLoop(workload, factory)
    else:
        kinds = {"dense": Dense, "sparse": Sparse, "numpy loop": NumpyLoop}
        trial = kinds[workload.kind](workload, factory)
    trial.check()
    return trial
