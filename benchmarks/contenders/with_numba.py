"""The loop that an expert would write in numba: fused, fast-math, and parallel when that pays."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit, prange

from benchmarks.contenders.with_numpy import PerTensor, Rule
from benchmarks.workloads import Array

_PARALLEL_FROM = 16384


def _momentum(p: Array, g: Array, v: Array, c: Array) -> None:
    lr, beta, rest = c[0], c[1], c[2]
    for i in prange(p.size):
        v[i] = velocity = beta * v[i] + rest * g[i]
        p[i] -= lr * velocity


def _scaled(p: Array, g: Array, s: Array, c: Array) -> None:
    lr, alpha, rest, eps = c[0], c[1], c[2], c[3]
    for i in prange(p.size):
        gradient = g[i]
        s[i] = square = alpha * s[i] + rest * gradient * gradient
        p[i] -= lr * gradient / (np.sqrt(square) + eps)


def _adam(p: Array, g: Array, m: Array, v: Array, c: Array) -> None:
    lr, b1, rest1, b2, rest2, eps = c[0], c[1], c[2], c[3], c[4], c[5]
    for i in prange(p.size):
        gradient = g[i]
        mean = b1 * m[i] + rest1 * gradient
        square = b2 * v[i] + rest2 * gradient * gradient
        p[i] -= lr * mean / (np.sqrt(square) + eps)
        m[i], v[i] = mean, square


@cache
def _compiled(loop: Rule, parallel: bool) -> Callable[..., None]:
    return njit(parallel=parallel, fastmath=True, error_model="numpy")(loop)


def _coefficients(rule: str, step: int, lr: float) -> tuple[float, ...]:
    if rule == "adam":
        root = math.sqrt(1 - 0.999**step)
        return lr * root / (1 - 0.9**step), 0.9, 0.1, 0.999, 0.001, 1e-8 * root
    fixed = {"momentum": (0.9, 0.1), "adagrad": (1, 1, 1e-10), "rmsprop": (0.99, 0.01, 1e-8)}
    return lr, *fixed[rule]


class Numba(PerTensor):
    def rule(self, name: str, p: Array) -> Rule:
        self.name = name
        loop = {"momentum": _momentum, "adam": _adam}.get(name, _scaled)
        return _compiled(loop, p.size >= _PARALLEL_FROM)

    def feed(self, gradients: list[Array]) -> None:
        tensors = zip(self.params, gradients, self.state, strict=True)
        self.flat = [[a.reshape(-1) for a in (p, g, *state)] for p, g, state in tensors]

    def step(self) -> None:
        self.count += 1
        # In the weights' dtype, or numba would compute in float64.
        c = np.array(_coefficients(self.name, self.count, self.lr), self.params[0].dtype)
        for loop, arrays in zip(self.rules, self.flat, strict=True):
            loop(*arrays, c)
