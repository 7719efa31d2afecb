"""For each kind of workload: where the gradients come from, and how the result is checked."""

import itertools
import math
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contenders import Stepper
from benchmarks.contenders.with_numpy import update_rows
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.workloads import CLIP_NORM, EMA, Array, Factors, Workload
from fastoptim import reference

BATCHES = 64  # More samples than a model can fit, so its gradients never vanish.

Factory = Callable[[Workload, list[Any]], Stepper]


class Stepping(Trial):
    """Checks some steps against the float64 reference, on the gradients that the stepper got."""

    checked_steps = 8

    def __init__(self, workload: Workload, stepper: Stepper) -> None:
        self.workload, self.stepper, self.step = workload, stepper, stepper.step
        self.rule = stepper.formula or getattr(reference, workload.rule)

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

    def first_state(self, sample: Array) -> list[Any]:
        return self.workload.reference_state(sample.shape)

    def follow(self, p: Array, gradients: list[Any], state: list[Array], **options: Any) -> None:
        gradients = [g.a.T @ g.b if isinstance(g, Factors) else g for g in gradients]
        g = self.sample(gradients)
        if self.workload.clip_and_average:
            norm = math.sqrt(sum(np.square(x).sum(dtype=np.float64) for x in gradients))
            g *= min(1, CLIP_NORM / norm)
        self.rule(p, g, *state, **options)

    def check(self) -> None:
        first = self.sample(self.stepper.weights())
        expected, average = first.copy(), np.zeros(first.shape)
        state = self.first_state(first)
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
        share = 0.25 if self.workload.state_dtype == "int8" else share
        share = self.stepper.tolerance or share
        rounding = self.checked_steps * float(np.spacing(np.ones((), self.workload.dtype)))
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


class Whole(Dense):
    """For a rule that takes sums or products over a tensor. Every weight is checked."""

    def sample(self, arrays: list[Array]) -> Array:
        return np.concatenate(arrays, axis=None, dtype=np.float64)

    def first_state(self, sample: Array) -> list[Any]:
        return [self.workload.reference_state(shape) for shape in self.workload.shapes]

    def follow(self, p: Array, gradients: list[Any], state: list[Any], **options: Any) -> None:
        parts = np.split(p, np.cumsum([g.size for g in gradients[:-1]], dtype=int))
        for part, g, own in zip(parts, gradients, state, strict=True):
            self.rule(part.reshape(g.shape), g, *own, **options)


class Factored(Dense):
    """The step includes the product of the gradient's factors."""

    def next_gradients(self, step: int) -> list[Any]:
        gradients = self.workload.factors(step)
        self.stepper.feed(gradients)
        return gradients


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
        shape = (BATCHES, 2, workload.batch, workload.shapes[0][0])
        self.batches = itertools.cycle(np.random.default_rng(2).standard_normal(shape, np.float32))
        self.prepare = self.next_gradients

    def next_gradients(self, step: int = 0) -> list[Any]:
        x, target = next(self.batches)
        (w,) = self.stepper.weights()
        delta = (x @ w - target) / len(x)
        gradients = [Factors(x, delta) if self.stepper.takes_factors else x.T @ delta]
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
