"""A `Table` whose rows wait, against the dense rule."""

import numpy as np
import pytest
from array_cases import assert_same_bits
from observing import is_behind
from optimizer_table import VARIANTS, Variant, each_of

import fastoptim as fo

HEIGHT, WIDTH, USED = 2200, 19, 12
TOLERANCES = {np.float32: 1e-5, np.float64: 1e-9}

WAITING = [
    Variant(fo.SGD, {"weight_decay": 0.01}),
    Variant(fo.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    Variant(fo.Momentum, {}),
    Variant(fo.Adagrad, {"lr_decay": 0.001}),
    Variant(fo.RMSprop, {}),
    Variant(fo.RMSprop, {"momentum": 0.9}),
    Variant(fo.RMSprop, {"momentum": 0.5, "centered": True}),
    Variant(fo.NAdam, {}),
    Variant(fo.RAdam, {}),
    Variant(fo.Adam, {}),
    Variant(fo.Adam, {"amsgrad": True, "eps_mode": "inside"}),
    Variant(fo.AdamW, {"betas": (0.9, 0.95), "weight_decay": 0.1}),
]


def errors(variant, dtype, steps, scale=1.0, every=1, change=None, **options):
    """Steps a few rows of a table, and the same rows alone as a float64 array with dense gradients.

    Returns the error of the weights as a share of the distance moved, and whether any row waited.
    """
    rng = np.random.default_rng(0)
    table, dense = fo.Table(np.zeros((HEIGHT, WIDTH), dtype)), np.zeros((USED, WIDTH))
    ours, theirs = (variant.build(x, **options) for x in (table, dense))
    places = rng.choice(HEIGHT, USED, replace=False)
    chances = 0.7 ** np.arange(USED)  # Some rows wait for hundreds of steps.
    nothing, zeros = fo.Rows(places[:0], np.zeros((0, WIDTH))), np.zeros_like(dense)
    for step in range(steps):
        rows, gradient = nothing, zeros
        if step % every == 0:
            ids = rng.choice(USED, 2, p=chances / chances.sum()) if step else np.arange(USED)
            values = (scale * (0.5 + rng.normal(size=(len(ids), WIDTH)))).astype(dtype)
            rows, gradient = fo.Rows(places[ids], values), zeros + fo.Rows(ids, values)
        for opt, g in (ours, rows), (theirs, gradient):
            if change:
                change(opt, step)
            opt.step(g)
    waited = is_behind(table)
    return np.linalg.norm(table[places] - dense) / np.linalg.norm(dense), waited


@each_of(WAITING)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("scale", [1e-12, 1e-8, 1e-5, 1, 1e4])
def test_any_size_of_gradient_from_the_first_step(variant, dtype, scale):
    for steps in 3, 300:
        lr = fo.schedules.warmup(fo.schedules.cosine(0.01, steps + 9), 2)
        error, waited = errors(variant, dtype, steps, scale, lr=lr)
        assert error < TOLERANCES[dtype]
    # Without momentum or decay, a row with no gradient stands still, so it never falls behind.
    stands_still = variant.cls in (fo.Adagrad, fo.RMSprop) and "momentum" not in variant.options
    assert waited != stands_still


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_hundred_thousand_steps(dtype):
    error, waited = errors(Variant(fo.AdamW, {}), dtype, 100_000, 1e-4, every=200, lr=1e-3)
    assert waited
    assert error < TOLERANCES[dtype]


@each_of(VARIANTS, lambda v: v.is_elementwise)
def test_every_option_with_clipping_and_changing_settings(variant):
    def change(opt, step):
        if step % 10 == 9:
            opt.lr *= 0.8
            opt.weight_decay = opt.weight_decay * 2
            if hasattr(opt, "eps"):
                opt.eps *= 3 if step % 20 == 9 else 0.01
            if hasattr(opt, "betas"):
                opt.betas = (0.95 * opt.betas[0], opt.betas[1])

    options = {"lr": 0.01, "clip_norm": 6.0, "clip_value": 1.5}
    assert errors(variant, np.float64, 45, change=change, **options)[0] < 1e-9


@each_of(VARIANTS, lambda v: not v.is_elementwise)
def test_a_whole_tensor_rule_has_the_bits_of_its_dense_step(variant):
    start = np.random.default_rng(0).normal(size=(HEIGHT, WIDTH))
    table, dense = fo.Table(start), start.copy()
    ours, theirs = variant.build(table), variant.build(dense)
    for step in range(3):
        rows = fo.Rows([step, 77], start[:2])
        ours.step(rows)
        theirs.step(np.zeros_like(dense) + rows)
    assert_same_bits(np.asarray(table), dense)


def test_the_bits_do_not_depend_on_the_threads_or_the_instruction_set(isa, threads):
    def trained():
        rng = np.random.default_rng(0)
        table = fo.Table(rng.normal(size=(20_000, 37)).astype(np.float32))
        opt = fo.AdamW(table)
        for _ in range(12):
            ids = rng.integers(len(table), size=1500)
            opt.step(fo.Rows(ids, 1e-6 * table[ids]))
        assert is_behind(table)
        return np.asarray(table), opt.state_dict()

    result = trained()
    fo.set_num_threads(1)
    fo._core.runtime.set_isa(fo.info()["available_isas"][0])
    assert_same_bits(result, trained())


def test_a_variance_that_has_overflowed_stays_infinite():
    table = fo.Table(np.ones((HEIGHT, WIDTH), np.float32))
    opt = fo.RMSprop(table, alpha=0.5, nonfinite="propagate")
    for step in range(200):
        opt.step(fo.Rows([min(step, 1)], np.full((1, WIDTH), 1.0 if step else 1e30)))
    opt.step(fo.Rows([0], np.ones((1, WIDTH))))
    assert (table[0] == 1).all()
