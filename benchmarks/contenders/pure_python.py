"""Loops over lists of Python floats."""

from math import sqrt

import numpy as np

from benchmarks.contenders import Stepper
from benchmarks.workloads import Array, Workload

Floats = list[float]


def momentum(p: Floats, g: Floats, v: Floats, *, step: int, lr: float) -> None:
    for i, gradient in enumerate(g):
        v[i] = velocity = 0.9 * v[i] + 0.1 * gradient
        p[i] -= lr * velocity


def rmsprop(p: Floats, g: Floats, s: Floats, *, step: int, lr: float) -> None:
    for i, gradient in enumerate(g):
        s[i] = square = 0.99 * s[i] + 0.01 * gradient * gradient
        p[i] -= lr * gradient / (sqrt(square) + 1e-8)


def adam(p: Floats, g: Floats, m: Floats, v: Floats, *, step: int, lr: float) -> None:
    rate, correction = lr / (1 - 0.9**step), 1 - 0.999**step
    for i, gradient in enumerate(g):
        m[i] = mean = 0.9 * m[i] + 0.1 * gradient
        v[i] = square = 0.999 * v[i] + 0.001 * gradient * gradient
        p[i] -= rate * mean / (sqrt(square / correction) + 1e-8)


RULES = {"momentum": momentum, "rmsprop": rmsprop, "adam": adam}


class PurePython(Stepper):
    def __init__(self, workload: Workload, params: list[Array]) -> None:
        self.rule, self.options = RULES[workload.rule], workload.hyperparameters
        self.params = [p.ravel().tolist() for p in params]
        self.state = [[[0.0] * p.size for _ in range(workload.moments)] for p in params]
        self.count = 0

    def feed(self, gradients: list[Array]) -> None:
        self.gradients = [g.ravel().tolist() for g in gradients]

    def step(self) -> None:
        self.count += 1
        for p, g, state in zip(self.params, self.gradients, self.state, strict=True):
            self.rule(p, g, *state, step=self.count, **self.options)

    def weights(self) -> list[Array]:
        return [np.array(p) for p in self.params]
