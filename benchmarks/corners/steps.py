"""The NumPy classes and kernels, beside the formulas in NumPy."""

import copy
import io
import itertools
from functools import partial

import numpy as np

import fastoptim as fo
from benchmarks.corners import case, normal
from benchmarks.workloads import Workload, class_for

RULES = fo.kernels.__all__


def plain_step(rule, p, g, module=fo.reference):
    """The rule's function on one array, with new state. A high rate makes a wrong step show."""
    state = [array.astype(p.dtype) for array in Workload(rule=rule).reference_state(p.shape)]
    if rule == "adafactor":
        state[0] = None  # A matrix has only the two factors.
    function, count = getattr(module, rule), itertools.count(1)
    return lambda: function(p, g, *state, step=next(count), lr=0.1)


def twins(*shape, **options):
    """Two copies of some weights, and a gradient."""
    p = normal(*shape, **options)
    return p, p.copy(), normal(*shape, seed=1, **options)


@case("fo.{}, a strided 301 x 67 in float64", *(class_for(rule, fo).__name__ for rule in RULES))
def _(name):
    p, q, g = (x[:, ::2] for x in twins(301, 134, dtype=float))
    opt = getattr(fo, name)(p, lr=0.1)
    return partial(opt.step, g), plain_step(name.lower(), q, g), p, q


@case("kernels.{}, 5 x 3", *RULES)
def _(rule):
    p, q, g = twins(5, 3)
    return plain_step(rule, p, g, fo.kernels), plain_step(rule, q, g), p, q


@case(
    "SGD, a gradient in {} of {:,}",
    *((dtype, 700_001) for dtype in ("int64", "uint8", "float64", ">f4")),
    ("float32", 7),
)
def _(dtype, size):
    p, q, g = twins(size)
    g = abs(3 * g).astype(dtype)
    return partial(fo.SGD(p, lr=0.1).step, g), lambda: np.subtract(q, 0.1 * g, out=q), p, q


@case("SGD, Rows of {:,} in {:,} x {}", (3, 50, 7), (900, 70_000, 3), (40_000, 9_000, 1))
def _(count, height, width):
    p, q, _ = twins(height, width)
    ids, g = np.random.default_rng(0).integers(height, size=count), normal(count, width)
    opt = fo.SGD(p, lr=0.1)
    return lambda: opt.step(fo.Rows(ids, g)), lambda: np.subtract.at(q, ids, 0.1 * g), p, q


@case("SGD, Outer of {} x {}, batch {:,}", (9, 4, 5), (70, 3, 3000), (333, 777, 190))
def _(m, n, batch):
    (p, q, _), a, b = twins(m, n), normal(batch, m), normal(batch, n)
    ours, plain = fo.SGD(p, lr=0.1), fo.SGD(q, lr=0.1)
    return lambda: ours.step(fo.Outer(a, b)), lambda: plain.step(a.T @ b), p, q


@case("AdamW, a Table of {:,} x {} with {:,} rows", (40, 6, 30), (3000, 24, 2000), (90_000, 5, 70))
def _(height, width, count):
    q, g, rng = normal(height, width), normal(count, width), np.random.default_rng(0)
    table, dense = fo.Table(q), np.zeros_like(q)
    batches = rng.integers(height, size=(50, count))
    ours, plain = fo.AdamW(table, lr=0.1), fo.AdamW(q, lr=0.1)

    def with_table(batches=itertools.cycle(batches)):  # noqa: B008
        ours.step(fo.Rows(ids := next(batches), table[ids] + g))

    def with_array(batches=itertools.cycle(batches)):  # noqa: B008
        dense.fill(0)
        np.add.at(dense, ids := next(batches), q[ids] + g)
        plain.step(dense)

    return with_table, with_array, table, q


@case("SGD, 90 arrays with a Group each")
def _():
    (p, q, g), rates = twins(90, 11), np.linspace(0.1, 0.2, 90).tolist()
    groups = [fo.Group(str(i), lr=lr) for i, lr in enumerate(rates)]
    triples = list(zip(q, g, rates, strict=True))
    ours = partial(fo.SGD(list(p), groups=groups).step, list(g))
    return ours, lambda: [np.subtract(w, lr * d, out=w) for w, d, lr in triples], p, q


@case("accumulate, {} arrays of {:,}", (2, 13), (60, 90), (1, 400_009))
def _(count, size):
    p, totals, g = np.zeros((count, size), "f"), np.zeros((count, size), "f"), normal(count, size)
    opt, pairs = fo.SGD(list(p), lr=1, maximize=True), list(zip(totals, g, strict=True))

    def plain():
        for total, gradient in pairs:
            total += gradient

    return partial(opt.accumulate, list(g)), plain, lambda: (opt.step(None), p)[1], totals


def _after_a_step(count, size):
    """An optimizer, and the weights, the two moments and the average as plain arrays."""
    p, g = list(normal(count, size)), list(normal(count, size, seed=1))
    opt = fo.Adam(p, ema=0.9)
    opt.step(g)
    return opt, p, [array.copy() for array in p * 4]


@case("averaged, {} arrays of {:,}", (60, 90), (2, 300_007))
def _(count, size):
    opt, p, arrays = _after_a_step(count, size)

    def ours():
        with opt.averaged():
            return p[0][:3].copy()

    def plain():
        saved = [array.copy() for array in p]
        for array, average in zip(p, arrays, strict=False):
            np.divide(average, 1.0, out=array)  # where the bias would be corrected
        seen = p[0][:3].copy()
        list(map(np.copyto, p, saved))
        return seen

    return ours, plain


@case(
    "{}, {} arrays of {:,}", *((x, *s) for x in ("save", "load") for s in [(60, 90), (2, 300_007)])
)
def _(action, count, size):
    (opt, p, arrays), ours, plain = _after_a_step(count, size), io.BytesIO(), io.BytesIO()
    opt.save(ours)
    np.savez(plain, *arrays)

    def load():
        plain.seek(0)
        list(map(np.copyto, arrays, np.load(plain).values()))

    if action == "load":
        return lambda: (ours.seek(0), opt.load(ours)), load, p, arrays[:count]
    return (
        lambda: opt.save(io.BytesIO()),
        lambda: np.savez(io.BytesIO(), *arrays),
        p,
        arrays[:count],
    )


@case("state_dict, {} arrays of {:,}", (60, 90), (2, 300_007))
def _(count, size):
    opt, *_ = _after_a_step(count, size)
    state = opt.state_dict()["state"]
    return lambda: opt.state_dict()["state"], partial(copy.deepcopy, state)


@case("load_state_dict, {} arrays of {:,}", (60, 90), (2, 2_000_003))
def _(count, size):
    trained, p, _ = _after_a_step(count, size)
    saved, opt, keys = trained.state_dict(), fo.Adam(p, ema=0.9), ("m", "v", "average")

    def arrays(state_dict):
        return [entry[key] for entry in state_dict["state"].values() for key in keys]

    sources, targets = arrays(saved), arrays(opt.state_dict())
    ours, plain = partial(opt.load_state_dict, saved), lambda: [*map(np.copyto, targets, sources)]
    return ours, plain, lambda: arrays(opt.state_dict()), targets


@case("Adam, build and first step on {} arrays of {:,}", (60, 90), (2, 300_007))
def _(count, size):
    p, q, g = (list(x) for x in twins(count, size))

    def plain():
        for w, d in zip(q, g, strict=True):
            fo.reference.adam(w, d, np.zeros_like(w), np.zeros_like(w), step=1, lr=0.1)

    return lambda: fo.Adam(p, lr=0.1).step(g), plain, p, q


@case("assign, moving the {:,} rows of width {}", (700, 3), (300_007, 3), (20_011, 48))
def _(height, width):
    p, _, g = twins(height, width)
    opt, rng = fo.Adam(p), np.random.default_rng(0)
    opt.step(g)
    moments = [opt.state_dict()["state"][""][key] for key in "mv"]
    index = np.concatenate([rng.permutation(height)[50:], [-1] * 50])

    def plain():
        moments[:] = [moment[index] for moment in moments]
        for moment in moments:
            moment[index < 0] = 0

    def ours():
        return [opt.state_dict()["state"][""][key] for key in "mv"]

    return partial(opt.assign, p, rows={"": index}), plain, ours, moments


@case("a step with a report, {:,} weights", 13, 400_009)
def _(size):
    p, q, g = twins(size)
    ours, unreported = fo.Adam(p, lr=0.1), fo.Adam(q, lr=0.1)

    def plain():
        before = q.copy()
        unreported.step(g)
        return [*map(np.linalg.norm, (g, q - before, q))]

    return partial(ours.step, g, report=True), plain
