"""The arguments that docs/conventions.md gives reproduce optax."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
from adapter_pair import params_of, run, snapshot
from adapter_rules import assert_close, build
from numpy.testing import assert_allclose

import fastoptim as fo

LR = 0.01
RMSPROP = partial(fo.RMSprop, alpha=0.9, eps_mode="inside")
SAME = {
    "sgd": (optax.sgd, fo.SGD),
    "nesterov": (
        partial(optax.sgd, momentum=0.9, nesterov=True),
        partial(fo.SGD, momentum=0.9, nesterov=True),
    ),
    "adagrad": (
        optax.adagrad,
        partial(fo.Adagrad, eps=1e-7, initial_accumulator_value=0.1, eps_mode="inside"),
    ),
    "rmsprop": (optax.rmsprop, RMSPROP),
    "centered": (partial(optax.rmsprop, centered=True), partial(RMSPROP, centered=True)),
    "adam": (optax.adam, fo.Adam),
    "adamw": (optax.adamw, partial(fo.AdamW, weight_decay=1e-4)),
    "adamax": (optax.adamax, fo.Adamax),
    "adadelta": (optax.adadelta, fo.Adadelta),
    "lion": (optax.lion, partial(fo.Lion, weight_decay=1e-3)),
    "clipping": (
        lambda lr: optax.chain(optax.clip_by_global_norm(2), optax.clip(1), optax.sgd(lr)),
        partial(fo.SGD, clip_norm=2, clip_value=1),
    ),
}
SAME_AT_A_CONSTANT_RATE = partial(optax.rmsprop, momentum=0.9), partial(RMSPROP, momentum=0.9)
DIFFERENT = {
    "amsgrad": (optax.amsgrad, partial(fo.Adam, amsgrad=True)),
    "nadam": (optax.nadam, fo.NAdam),
    "radam": (optax.radam, fo.RAdam),
    "rmsprop with momentum": SAME_AT_A_CONSTANT_RATE,
}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def distance(theirs, ours, lr):
    """After 30 steps on gradients of all sizes, so that the place of eps shows."""
    grads = np.random.default_rng(0).normal(size=(30, 12)) * np.logspace(-9, 0.5, 12)
    transformation, weights, p = theirs(lr), jax.numpy.ones(12), np.ones(12)
    state, opt = transformation.init(weights), ours(p, lr)
    for g in map(jax.numpy.asarray, grads):
        update, state = transformation.update(g, state, weights)
        weights = weights + update
        opt.step(g)
    return np.abs(p - np.asarray(weights)).max()


def falling(k):
    return LR / (1 + int(k))


@pytest.mark.parametrize("pair", SAME.values(), ids=SAME)
def test_the_same_path(pair):
    assert distance(*pair, falling) < 1e-12


def test_rmsprop_with_momentum_at_a_constant_rate():
    assert distance(*SAME_AT_A_CONSTANT_RATE, LR) < 1e-12


@pytest.mark.parametrize("pair", DIFFERENT.values(), ids=DIFFERENT)
def test_what_the_page_calls_different_is(pair):
    assert distance(*pair, falling) > 1e-6


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optax.linear_schedule(1.0, 0.1, 8), fo.schedules.linear(1, 0.1, 8)),
        (optax.cosine_decay_schedule(2.0, 8, alpha=0.1), fo.schedules.cosine(2, 8, end=0.2)),
        (optax.exponential_decay(1.0, 3, 0.5, staircase=True), fo.schedules.exponential(1, 0.5, 3)),
        (
            optax.warmup_cosine_decay_schedule(0.0, 2.0, 3, 10),
            fo.schedules.warmup(fo.schedules.cosine(2, 7), 3),
        ),
    ],
)
def test_schedules(theirs, ours):
    assert_allclose([*map(ours, range(13))], [*map(theirs, range(13))], rtol=1e-6, atol=1e-12)
    assert fo.SGD(np.ones(1), lr=theirs).lr == pytest.approx(ours(0))


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_lamb_for_200_steps_on_every_rank(weight_decay):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape) for shape in (5, (7, 5), (2, 3, 4))] + [np.zeros(3)]
    transformation, weights = (
        optax.lamb(LR, weight_decay=weight_decay),
        [*map(jax.numpy.array, params)],
    )
    state, opt = transformation.init(weights), fo.LAMB(params, LR, weight_decay=weight_decay)
    update = jax.jit(transformation.update)
    for _ in range(200):
        grads = [rng.normal(size=p.shape) for p in params]
        moves, state = update(grads, state, weights)
        weights = optax.apply_updates(weights, moves)
        opt.step(grads)
    for p, expected in zip(params, weights, strict=True):
        assert_allclose(p, expected, rtol=1e-10, atol=1e-10)


def test_the_adapters_lamb_follows_optax():
    optimizer = build("LAMB", lr=0.01)
    with jax.enable_x64():
        lamb, weights = (
            optax.lamb(0.01, weight_decay=0.1),
            [p.numpy() for p in snapshot(optimizer)[0]],
        )
        state, update = lamb.init(weights), jax.jit(lamb.update)
        for step in range(200):
            run(optimizer, 1, step)
            changes, state = update([p.grad.numpy() for p in params_of(optimizer)], state, weights)
            weights = [np.array(w + np.array(c)) for w, c in zip(weights, changes, strict=True)]
    assert_close(snapshot(optimizer)[0], [*map(torch.from_numpy, weights)])
