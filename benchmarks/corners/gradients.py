"""Gradients that are not one array, and weights of one column, beside a stored gradient."""

from functools import partial

import numpy as np

import fastoptim as fo
from benchmarks.corners import case, normal
from benchmarks.corners.steps import plain_step, twins


@case(
    "{}, {}, Outer of {:,} x {:,}, batch {:,}, copy={}",
    ("Adam", "clip_norm", 512, 512, 128, True),
    ("Adam", "clip_norm", 900, 1300, 24, True),
    ("Adafactor", "defaults", 512, 512, 128, True),
    ("Adafactor", "defaults", 900, 1300, 11, True),
    ("Adafactor", "defaults", 12, 14_000, 2, True),
    ("Adafactor", "Fortran weights", 14_000, 12, 2, True),
    ("LAMB", "defaults", 512, 512, 128, True),
    ("Adam", "defaults", 1024, 1024, 1024, True),
    ("Adam", "defaults", 100, 1, 10_000, True),
    ("Adam", "defaults", 100, 1, 10_000, False),
    ("Adam", "defaults", 3, 1, 99_000, False),
    ("Adam", "clip_norm", 200, 100, 128, True),
    ("SGD", "defaults", 5000, 16, 8, True),
    ("SGD", "defaults", 5942, 6, 19, True),
)
def _(name, option, m, n, batch, copy):
    (p, q, _), a, b = twins(m, n), normal(batch, m), normal(batch, n, seed=1)
    if option == "Fortran weights":
        p, q = p.copy("F"), q.copy("F")
    options = {"clip_norm": 1} if option == "clip_norm" else {}
    ours, plain = (getattr(fo, name)(x, **options) for x in (p, q))
    return lambda: ours.step(fo.Outer(a, b, copy=copy)), lambda: plain.step(a.T @ b), p, q


@case(
    "Adam on {}, Outer of {} x {}, batch {:,}, float32 factors in {} order, copy=False",
    ("float64", 100, 1, 10_000, "C"),
    ("float64", 512, 512, 128, "C"),
    ("float32", 3, 1, 99_000, "F"),
    ("float32", 100, 10, 1000, "F"),
    ("float32", 20, 3, 10_000, "F"),
)
def _(dtype, m, n, batch, order):
    p, q = np.zeros((2, m, n), dtype)
    a, b = normal(batch, m).copy(order), normal(batch, n, seed=1).copy(order)
    ours, plain = fo.Adam(p), fo.Adam(q)
    return lambda: ours.step(fo.Outer(a, b, copy=False)), lambda: plain.step(a.T @ b), p, q


@case("Adam, clip_norm, Outer of {:,} x {:,}, batch {}, plus an array", (9, 4, 5), (512, 512, 128))
def _(m, n, batch):
    (p, q, g), a, b = twins(m, n), normal(batch, m), normal(batch, n, seed=1)
    ours, plain = (fo.Adam(x, clip_norm=1) for x in (p, q))
    return lambda: ours.step(fo.Outer(a, b) + g), lambda: plain.step(a.T @ b + g), p, q


@case("SGD, Rows of {:,} ids in a vector of {:,}", (3000, 10_000), (30_000, 1_000_000))
def _(count, size):
    (p, q, _), g = twins(size), normal(count)
    ids, opt = np.random.default_rng(0).integers(len(p), size=count), fo.SGD(p, lr=0.1)
    return lambda: opt.step(fo.Rows(ids, g)), lambda: np.subtract.at(q, ids, 0.1 * g), p, q


@case(
    "Adagrad, Rows of {:,} ids in a vector of {:,}", (3000, 10_000), (9001, 7001), (70_001, 200_003)
)
def _(count, size):
    (p, q, _), g = twins(size), normal(count)
    ids = np.random.default_rng(0).integers(size, size=count)
    ours, plain = fo.Adagrad(p, lr=0.1), fo.Adagrad(q, lr=0.1)
    return lambda: ours.step(fo.Rows(ids, g)), lambda: plain.step(np.bincount(ids, g, size)), p, q


@case("SGD, sum() of {:,} Rows of 200 x 16", 300, 3000)
def _(count):
    p, q, _ = twins(50_000, 16)
    ids, g = np.random.default_rng(0).integers(len(p), size=(count, 200)), normal(200, 16)
    opt = fo.SGD(p, lr=0.1)

    def plain():
        for own in ids:
            np.subtract.at(q, own, 0.1 * g)

    return lambda: opt.step(sum(fo.Rows(own, g) for own in ids)), plain, p, q


@case("Row-wise Adagrad on 300,000 x 1, beside plain Adagrad")
def _():
    p, q, g = twins(300_000, 1)
    return partial(fo.Adagrad(p, rowwise=True).step, g), partial(fo.Adagrad(q).step, g), p, q


@case("Adafactor on {:,} x {}", (300_000, 1), (100_000, 3))
def _(*shape):
    p, q, g = twins(*shape)
    return partial(fo.Adafactor(p, lr=0.1).step, g), plain_step("adafactor", q, g), p, q


@case(
    "torch.SGD with momentum, {:,} sparse rows of {:,} x {}, first {} steps",
    *((256, 60_000, 32, 30), (256, 60_000, 32, 4), (40, 900, 4, 30), (40, 900, 4, 4)),
)
def _(count, height, width, steps):
    import torch

    import fastoptim.torch

    shape, values = (height, width), torch.from_numpy(normal(count, width))
    batches = torch.randint(height, (steps, 1, count), generator=torch.Generator().manual_seed(0))
    grads = [torch.sparse_coo_tensor(i, values, shape, check_invariants=True) for i in batches]

    def train(cls, p):
        """The buffer grows with the rows that it has seen, so each call starts a new one."""
        opt = cls([p], lr=0.1, momentum=0.9)
        for p.grad in grads:
            opt.step()

    p, q = torch.zeros(2, *shape)
    return partial(train, fastoptim.torch.SGD, p), partial(train, torch.optim.SGD, q), p, q


@case("torch.defer_gradients under clip_grad_norm_, Linear 1024², batch {}", 8, 64, 128)
def _(batch):
    import torch

    import fastoptim.torch

    x = torch.from_numpy(normal(batch, 1024))
    models = [(torch.manual_seed(0), torch.nn.Linear(1024, 1024))[1] for _ in range(2)]
    fastoptim.torch.defer_gradients(models[0])

    def iteration(model, opt):
        opt.zero_grad()
        model(x).cos().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        opt.step()

    steps = [partial(iteration, m, fastoptim.torch.AdamW(m.parameters(), 1e-5)) for m in models]
    return *steps, *(model.weight for model in models)
