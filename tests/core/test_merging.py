"""Every way of merging repeated ids gives the sums of `np.add.at` in float64, rounded once."""

import numpy as np
import pytest
from array_cases import assert_same_bits, bfloat16
from observing import refused

import fastoptim as fo
from fastoptim._gradients import pooled_rows

# A hash table, a bitmap, and a table of totals that one thread fills, or several.
HEIGHTS_AND_COUNTS = [(40_000, 200), (9000, 1000), (300, 4000), (1, 70), (270_000, 70_000)]


def draw_ids(rng, height, count, skewed):
    return (rng.zipf(1.3, count) - 1) % height if skewed else rng.integers(height, size=count)


def assert_sums(gradient, ids, terms, height, dtype):
    """SGD shows the merged gradient, and its decay shows which rows were stepped."""
    totals = np.zeros((height, *terms.shape[1:]))
    np.add.at(totals, ids, terms)
    p = np.zeros(totals.shape, dtype)
    fo.SGD(p, lr=1, maximize=True).step(gradient)
    np.testing.assert_array_equal(p, totals.astype(dtype))
    p = np.ones(totals.shape, dtype)
    fo.SGD(p, lr=1, weight_decay=1).step(gradient, grad_scale=0)
    np.testing.assert_array_equal(np.flatnonzero(p.reshape(height, -1)[:, -1] == 0), np.unique(ids))


@pytest.mark.parametrize("width", [1, 3, 5, 8, 19, 64, 150])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("skewed", [False, True])
def test_rows_of_any_width_count_and_skew(isa, width, dtype, skewed):
    rng = np.random.default_rng(0)
    for height, count in HEIGHTS_AND_COUNTS[: 5 if width == 1 else 4]:
        height = min(height, 600_000 // width)
        ids = draw_ids(rng, height, count, skewed)
        values = rng.normal(size=(count, width)).astype(dtype)
        values[::3] = -0.0
        assert_sums(fo.Rows(ids, values), ids, values, height, dtype)


@pytest.mark.parametrize("shape", [(), (2,), (2, 9), (64,)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.parametrize("weights_dtype", [None, np.float32, np.float64, np.int8])
def test_bags(shape, dtype, weights_dtype):
    rng = np.random.default_rng(0)
    for height, count in HEIGHTS_AND_COUNTS[: 4 if shape else 5]:
        height = min(height, 600_000 // np.prod(shape, dtype=int))
        ids = draw_ids(rng, height, count, skewed=True)
        offsets = np.r_[0, 0, np.sort(rng.integers(count, size=count // 9)), count, count]
        values = rng.normal(size=(len(offsets) - 1, *shape)).astype(dtype)
        weights = weights_dtype and (5 * rng.normal(size=count)).astype(weights_dtype)
        terms = np.repeat(values.astype(float), np.diff(offsets), axis=0)
        terms = terms if weights is None else (terms.T * weights).T
        assert_sums(pooled_rows(ids, offsets, values, weights), ids, terms, height, np.float32)


@pytest.mark.parametrize(("height", "width"), [(600_000, 1), (200_000, 3), (9000, 40)])
def test_the_threads_change_no_bit(restore_runtime, height, width):
    rng = np.random.default_rng(0)
    rows = fo.Rows(draw_ids(rng, height, height // 3, False), rng.normal(size=(height // 3, width)))
    results = []
    for threads in 1, 2, 5:
        fo.set_num_threads(threads)
        opt = fo.Adagrad(p := np.ones((height, width)), clip_norm=1)
        opt.step(rows)
        results.append((p, opt.grad_norm))
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("height", "width", "count"),
    [(500_000, 1, 200_000), (3_000_000, 1, 200_000), (20_000, 8, 90_000)],
)
@pytest.mark.parametrize("in_bags", [False, True])
def test_totals_that_threads_share(isa, threads, height, width, count, in_bags):
    rng = np.random.default_rng(0)
    ids, values = rng.integers(height, size=count), rng.random((count, width), np.float32)
    bags = pooled_rows(ids, np.arange(0, count + 1, 10), values[::10].copy())
    terms = np.repeat(values[::10], 10, 0) if in_bags else values
    assert_sums(bags if in_bags else fo.Rows(ids, values), ids, terms, height, np.float32)


@pytest.mark.parametrize("rule", ["SGD", "Adam", "Adagrad", "FTRL"])
@pytest.mark.parametrize(("height", "width"), [(37, 1), (2051, 2), (150_001, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_ids_step_their_rows_alone_in_any_layout(isa, rule, height, width, dtype):
    """A contiguous table is stepped whole and stored in part, and a strided one is gathered."""
    rng = np.random.default_rng(0)
    start = rng.normal(size=(height, width)).astype(dtype)
    batches = rng.integers(height, size=(2, height * width // 3))
    values = rng.normal(size=(batches.shape[1], width)).astype(dtype)
    results = []
    for p in start.copy(), np.repeat(start, 2, 0)[::2]:
        opt = getattr(fo, rule)(p, lr=0.1, weight_decay=0.1, bounds=(-1, 1), ema=0.9)
        for ids in batches:
            opt.step(fo.Rows(ids, values))
        results.append((p, opt.state_dict()["state"]))
    assert_same_bits(*results)
    idle = np.setdiff1d(np.arange(height), batches)
    assert_same_bits(results[0][0][idle], start[idle])


def test_an_idle_row_that_would_overflow_refuses_no_step(isa):
    """The huge gradient gets a dry run, in which decay would overflow the last weight."""
    p = np.float32([0, 0, 3e38])
    fo.SGD(p, lr=1, weight_decay=4).step(fo.Rows([0, 1, 0], np.float32([1e30, 1, 1e30])))
    np.testing.assert_array_equal(p, np.float32([-2e30, -1, 3e38]))


def test_values_broadcast_over_a_bag_are_pooled():
    rng = np.random.default_rng(0)
    ids, values = rng.integers(50, size=(2, 3, 20)), rng.normal(size=(2, 3, 1, 8))
    values = np.broadcast_to(values, (2, 3, 20, 8))
    assert_sums(fo.Rows(ids, values), ids.ravel(), values.reshape(-1, 8), 50, np.float64)


@pytest.mark.parametrize(("height", "count"), HEIGHTS_AND_COUNTS)
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}], ids=str)
def test_a_bad_id_or_value_is_refused_by_every_way(height, count, width, options):
    params = {"p": np.ones((height, width), np.float32)}
    opt = fo.Adagrad(params, **options)
    for bad in -1, height, 2**32, -(2**63), 2**63 - 1:
        ids = np.r_[np.zeros(count - 2, int), bad, -7]
        with refused(IndexError, f"gradient 'p' has row id {bad} but", params):
            opt.step({"p": fo.Rows(ids, np.ones((count, width)))})
    for bad in np.nan, -np.inf, 1e30:
        values = np.ones((count, width), np.float32)
        values[-1, -1] = bad
        with refused(FloatingPointError, "gradient 'p'", params):
            opt.step({"p": fo.Rows(np.arange(count) % height, values)})


@pytest.mark.parametrize("width", [1, 16])
def test_the_check_judges_the_sums_and_not_their_terms(width):
    p = np.zeros((2, width), np.float32)
    opt, huge = fo.Adagrad(p, lr=1), np.full((2, width), 1e30, np.float32)
    opt.step(pooled_rows([0, 0], [0, 1, 2], huge, np.float32([1, -1])))
    opt.step(pooled_rows([1], [0, 1, 1], [[1.0] * width, [np.nan] * width]))  # in an empty bag
    np.testing.assert_array_equal(p[:, 0], [0, -1])
    for weight in 1e15, np.nan:
        with refused(FloatingPointError, "the gradient", p, opt):
            opt.step(pooled_rows([0], [0, 1], np.full((1, width), 1e10, np.float32), [weight]))


@pytest.mark.parametrize(
    ("offsets", "weights"),
    [([0, 2], None), ([1, 1, 2], None), ([0, 3, 2], None), ([0, 1, 1], None), ([0, 1, 2], [1])],
)
def test_malformed_bags_are_refused(offsets, weights):
    params = {"p": np.ones(3)}
    with refused(ValueError, "gradient 'p' has", params):
        fo.SGD(params).step({"p": pooled_rows([0, 1], offsets, [1.0, 1.0], weights)})
