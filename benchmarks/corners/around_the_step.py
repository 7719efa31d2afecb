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


@case(
    "EarlyStopping of {}, update and restore of {} arrays of {:,}",
    *((watched, *size) for watched in ("arrays", "Adam") for size in [(130, 70), (2, 400_009)]),
)
def _(watched, count, size):
    p, best = list(normal(count, size)), list(normal(count, size, seed=1))
    stopper = training.EarlyStopping(p if watched == "arrays" else fo.Adam(p), patience=3)
    stopper.update(0)

    def ours():
        stopper.update(stopper.best_loss - 1)
        stopper.restore()

    return ours, lambda: [*map(np.copyto, best + p, p + best)], p, best


def _small_steps(**options):
    """Adam on a weight and a bias, under these options and at a fixed rate of 0.1."""
    (p, q, g), (b, c, h) = twins(3, 2), twins(2)
    ours, plain = fo.Adam([p, b], **{"lr": 0.1} | options), fo.Adam([q, c], lr=0.1)
    return partial(ours.step, [g, h]), partial(plain.step, [g, h]), p, q


# Each starts at 0.1, so that its first step can be compared with the fixed rate's.
_SCHEDULES = {
    "cosine": schedules.cosine(0.1, 10**9),
    "exponential": schedules.exponential(0.1, 1 - 1e-9),
    "inverse_sqrt": schedules.inverse_sqrt(0.1),
    "inverse_time": schedules.inverse_time(0.1, 0.5),
    "linear": schedules.linear(0.1, 0, 10**9),
    "one_cycle": schedules.one_cycle(2.5, 10**9),
    "piecewise": schedules.piecewise([10**9], [0.1, 0.01]),
    "warmup": schedules.warmup(schedules.cosine(0.1, 10**9), 0),
}


@case("a step on 8 weights under schedules.{}, beside a fixed rate", *_SCHEDULES)
def _(name):
    return _small_steps(lr=_SCHEDULES[name])


@case("assigning {}, beside a step on 8 weights", "lr", "betas", "weight_decay")
def _(name):
    step, plain, p, q = _small_steps(weight_decay=1e-9)
    opt = step.func.__self__
    return partial(setattr, opt, name, getattr(opt, name)), plain, lambda: (step(), p)[1], q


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
