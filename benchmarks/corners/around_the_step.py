"""The parts of a training loop around the step, beside a few lines of NumPy."""

import math
from functools import partial

import numpy as np

import fastoptim as fo
from benchmarks.corners import case, normal
from benchmarks.corners.steps import twins
from fastoptim import schedules, training


@case(
    "softmax_cross_entropy, {:,} x {:,} in {}",
    (7, 3, "float32"),
    (30_000, 5, "float64"),
    (90, 1111, "float32"),
    (3, 70_001, "float32"),
)
def _(count, classes, dtype):
    z, rows = normal(count, classes, dtype=dtype), np.arange(count)
    y = rows % classes

    def plain():
        p = np.exp(z - z.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
        loss = -np.log(p[rows, y]).mean()
        p[rows, y] -= 1
        p /= count
        return loss, p

    return partial(training.softmax_cross_entropy, z, y), plain


@case("minibatches, {:,} x {} in order {}, batch {}", (9000, 5, "C", 24), (4000, 300, "F", 500))
def _(count, width, order, size):
    x, y = np.asarray(normal(count, width), order=order), np.arange(count)
    take = partial(x.take, axis=0) if order == "C" else x.__getitem__

    def plain():
        rows = np.random.default_rng(0).permutation(count)
        return [(take(i := rows[k : k + size]), y.take(i)) for k in range(0, count, size)]

    return lambda: list(training.minibatches(x, y, batch_size=size, rng=0)), plain


@case("EMA, {} arrays of {:,}", (1, 9), (70, 300), (1, 50_001), (1, 700_001))
def _(count, size):
    x, means, average = list(normal(count, size)), normal(count, size) * 0, fo.EMA(0.9, False)
    pairs = list(zip(means, x, strict=True))

    def plain():
        for mean, value in pairs:
            mean *= 0.9
            mean += 0.1 * value

    return partial(average.update, x), plain, lambda: average.value, means


@case("ewma, {:,} x {:,}", (70_001, 1), (40, 3001))
def _(length, width):
    from scipy.signal import lfilter

    x = normal(length, width, dtype=float)
    return partial(fo.ewma, x, 0.9, 0, False), partial(lfilter, [0.1], [1, -0.9], x, 0)


@case("EarlyStopping, update and restore of {} arrays of {:,}", (130, 70), (2, 400_009))
def _(count, size):
    p, best = list(normal(count, size)), list(normal(count, size, seed=1))
    stopper = training.EarlyStopping(p, patience=3)
    stopper.update(0)

    def ours():
        stopper.update(stopper.best_loss - 1)
        stopper.restore()

    return ours, lambda: [*map(np.copyto, best + p, p + best)], p, best


# Each schedule's arguments, and its formula in the first steps.
_SCHEDULES = {
    "cosine": ((0.1, 10**9), lambda k: 0.05 * (1 + math.cos(math.pi * min(k / 1e9, 1)))),
    "exponential": ((0.1, 1 - 1e-9), lambda k: 0.1 * (1 - 1e-9) ** k),
    "inverse_sqrt": ((0.1,), lambda k: 0.1 / math.sqrt(k + 1)),
    "inverse_time": ((0.1, 0.5), lambda k: 0.1 / (1 + 0.5 * k)),
    "linear": ((0.1, 0, 10**9), lambda k: 0.1 - 0.1 * min(k / 1e9, 1)),
    "one_cycle": ((2.5, 10**9), lambda k: 1.3 - 1.2 * math.cos(math.pi * min(k / 3e8, 1))),
    "piecewise": (([10**9], [0.1, 0.01]), lambda k: 0.1 if k < 10**9 else 0.01),
    "warmup": ((0.1, 9), lambda k: 0.1 * min(k / 9, 1)),
}


@case("a step on 9 weights under schedules.{}", *_SCHEDULES)
def _(name):
    (arguments, formula), (p, q, g) = _SCHEDULES[name], twins(9)
    ours = fo.SGD(p, lr=getattr(schedules, name)(*arguments))
    return partial(ours.step, g), partial(fo.SGD(q, lr=formula).step, g), p, q


@case("ReduceOnPlateau, a step on 9 weights and an update")
def _():
    p, q, g = twins(9)
    opt, seen = fo.SGD(p, lr=0.1), {"best": math.inf, "waited": 0}
    plateau = training.ReduceOnPlateau(opt, patience=10**9)

    def plain(loss=1.0):
        np.subtract(q, 0.1 * g, out=q)
        seen["waited"] = 0 if loss < seen["best"] * 0.9999 else seen["waited"] + 1
        seen["best"] = min(seen["best"], loss)

    return lambda: (opt.step(g), plateau.update(1.0)), plain, p, q
