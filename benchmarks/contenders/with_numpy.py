"""NumPy: the formulas as a textbook gives them, the same without temporaries, and sparse rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import Stepper
from benchmarks.workloads import Array, Workload
from fastoptim import reference

Rule = Callable[..., None]

MUON_COEFFICIENTS = 3.4445, -4.775, 2.0315


class PerTensor(Stepper):
    """Owns the state, and calls `rule(p, g, *state, step=, lr=)` for each tensor."""

    def __init__(self, workload: Workload, params: list[Array]) -> None:
        self.params = params
        self.state = [[np.zeros_like(p) for _ in range(workload.moments)] for p in params]
        self.lr = workload.hyperparameters["lr"]
        self.rules = [self.rule(workload.rule, p) for p in params]
        self.count = 0

    def rule(self, name: str, p: Array) -> Rule:
        raise NotImplementedError

    def feed(self, gradients: list[Any]) -> None:
        self.gradients = gradients

    def step(self) -> None:
        self.count += 1
        tensors = zip(self.rules, self.params, self.gradients, self.state, strict=True)
        for rule, p, g, state in tensors:
            rule(p, g, *state, step=self.count, lr=self.lr)

    def weights(self) -> list[Array]:
        return self.params


class Reference(PerTensor):
    def rule(self, name: str, p: Array) -> Rule:
        return getattr(reference, name)


class Textbook(PerTensor):
    def rule(self, name: str, p: Array) -> Rule:
        return getattr(Textbook, name)

    @staticmethod
    def momentum(p: Array, g: Array, v: Array, *, step: int, lr: float) -> None:
        v *= 0.9
        v += 0.1 * g
        p -= lr * v

    @staticmethod
    def adagrad(p: Array, g: Array, s: Array, *, step: int, lr: float) -> None:
        s += g * g
        p -= lr * g / (np.sqrt(s) + 1e-10)

    @staticmethod
    def rmsprop(p: Array, g: Array, s: Array, *, step: int, lr: float) -> None:
        s *= 0.99
        s += 0.01 * g * g
        p -= lr * g / (np.sqrt(s) + 1e-8)

    @staticmethod
    def adam(p: Array, g: Array, m: Array, v: Array, *, step: int, lr: float) -> None:
        m *= 0.9
        m += 0.1 * g
        v *= 0.999
        v += 0.001 * g * g
        m_hat, v_hat = m / (1 - 0.9**step), v / (1 - 0.999**step)
        p -= lr * m_hat / (np.sqrt(v_hat) + 1e-8)

    @staticmethod
    def muon(p: Array, g: Array, m: Array, *, step: int, lr: float) -> None:
        """NumPy gives a product with its own transpose to BLAS's `syrk`, which does half."""
        a, b, c = MUON_COEFFICIENTS
        m *= 0.95
        m += 0.05 * g
        x = 0.95 * m + 0.05 * g
        x /= max(np.linalg.norm(x), 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram.T)) @ x
        p *= 1 - lr * 0.1
        p -= lr * 0.2 * math.sqrt(max(p.shape)) * x


class InPlace(PerTensor):
    """All tensors share one scratch array, and the bias corrections are folded into scalars."""

    def __init__(self, workload: Workload, params: list[Array]) -> None:
        self.scratch = np.empty(max(p.size for p in params), workload.dtype)
        super().__init__(workload, params)

    def rule(self, name: str, p: Array) -> Rule:
        return partial(getattr(InPlace, name), self.scratch[: p.size].reshape(p.shape))

    @staticmethod
    def momentum(x: Array, p: Array, g: Array, v: Array, *, step: int, lr: float) -> None:
        v *= 0.9
        v += np.multiply(g, 0.1, out=x)
        p -= np.multiply(v, lr, out=x)

    @staticmethod
    def adagrad(x: Array, p: Array, g: Array, s: Array, *, step: int, lr: float) -> None:
        s += np.square(g, out=x)
        _descend(x, p, g, s, lr, 1e-10)

    @staticmethod
    def rmsprop(x: Array, p: Array, g: Array, s: Array, *, step: int, lr: float) -> None:
        _average_square(x, s, g, 0.99)
        _descend(x, p, g, s, lr, 1e-8)

    @staticmethod
    def adam(x: Array, p: Array, g: Array, m: Array, v: Array, *, step: int, lr: float) -> None:
        m *= 0.9
        m += np.multiply(g, 0.1, out=x)
        _average_square(x, v, g, 0.999)
        root = math.sqrt(1 - 0.999**step)
        _descend(x, p, m, v, lr * root / (1 - 0.9**step), 1e-8 * root)


def _average_square(x: Array, average: Array, g: Array, beta: float) -> None:
    np.square(g, out=x)
    x *= 1 - beta
    average *= beta
    average += x


def _descend(x: Array, p: Array, direction: Array, square: Array, lr: float, eps: float) -> None:
    np.sqrt(square, out=x)
    x += eps
    np.divide(direction, x, out=x)
    x *= lr
    p -= x


class Sparse(PerTensor):
    def rule(self, name: str, p: Array) -> Rule:
        return partial(update_rows, getattr(Textbook, name))


def update_rows(rule: Rule, p: Array, g: Any, *state: Array, **options: Any) -> None:
    """Sums the repeated ids of a sparse gradient, and applies a dense rule to those rows."""
    ids, position = np.unique(g.ids, return_inverse=True)
    summed = np.zeros((len(ids), p.shape[1]), p.dtype)
    np.add.at(summed, position, g.values)
    rows = [table[ids] for table in (p, *state)]
    rule(rows[0], summed, *rows[1:], **options)
    for table, updated in zip((p, *state), rows, strict=True):
        table[ids] = updated
