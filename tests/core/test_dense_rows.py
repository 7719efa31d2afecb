"""Rows that stand for the dense gradient that is zero elsewhere, against that gradient."""

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, assert_same_bits, assert_sentinels_intact, bfloat16
from observing import refused
from optimizer_table import FULLEST, each_of

import fastoptim as fo
from fastoptim._gradients import as_dense, pooled_rows


def draw(rng, shape, count):
    """Bags and plain rows of whole numbers, whose sums are exact, and their dense gradient."""
    ids = rng.integers(shape[0], size=(2, count))
    values = rng.integers(-4, 5, (2, count, *shape[1:])).astype(np.float32)
    offsets = np.r_[0, np.sort(rng.integers(count + 1, size=count - 1)), count]
    dense = np.zeros(shape, np.float32)
    np.add.at(dense, ids[0], values[0])
    np.add.at(dense, ids[1], np.repeat(values[1], np.diff(offsets), axis=0))
    return fo.Rows(ids[0], values[0]) + pooled_rows(ids[1], offsets, values[1]), dense


def assert_steps_alike(variant, shape, place=np.array, dtype=np.float32, flag=as_dense, **options):
    def trained(is_stored):
        rng = np.random.default_rng(0)
        p = place(rng.normal(size=shape).astype(dtype))
        opt = variant.build({"p": p}, lr=0.1, **options)
        for count in 3, 1 + shape[0] // 2:
            rows, dense = draw(rng, shape, count)
            opt.step({"p": dense if is_stored else flag(rows)}, grad_scale=0.3)
        result = p.copy(), opt.state_dict()
        if place is not np.array:
            assert_sentinels_intact(p)
        return result

    assert_same_bits(trained(False), trained(True))


@each_of(FULLEST)
@pytest.mark.parametrize("shape", [(3000, 1), (900, 23), (7, 2500), (3, 9001)], ids=str)
def test_every_rule_has_the_bits_of_its_dense_step(variant, shape):
    assert_steps_alike(variant, shape, weight_decay=0.1)


@each_of(FULLEST, lambda v: not v.takes_rows)
def test_a_rule_that_moves_every_row_takes_plain_rows_as_dense(variant):
    assert_steps_alike(variant, (50, 7), flag=lambda rows: rows)


@each_of(FULLEST, lambda v: v.cls in (fo.AdamW, fo.Momentum))
@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(float, None), (bfloat16, "bfloat16"), (np.float32, "int8")]
)
def test_every_layout_storage_and_stage(variant, layout, dtype, state_dtype):
    stages = {"clip_norm": 30.0, "clip_value": 1.0, "ema": 0.9, "bounds": (-2, 2)}
    for shape in (2100, 5), (70, 300):
        place = MATRIX_LAYOUTS[layout].place
        assert_steps_alike(variant, shape, place, dtype, state_dtype=state_dtype, **stages)


@each_of(FULLEST, lambda v: v.cls in (fo.AdamW, fo.Adafactor))
@pytest.mark.parametrize("shape", [(150_001,), (4001, 37), (50, 60, 47)], ids=str)
def test_rows_that_straddle_tasks(threads, variant, shape):
    assert_steps_alike(variant, shape)


def test_the_norm_and_the_report_are_the_dense_gradients():
    rows, dense = draw(np.random.default_rng(0), (4000, 33), 500)
    reports = [
        fo.Adam({"p": np.ones(dense.shape)}).step({"p": g}, report=True)["p"]
        for g in (as_dense(rows), dense)
    ]
    np.testing.assert_allclose(*reports, rtol=1e-13)


def test_a_sum_is_dense_if_a_term_is():
    p = np.ones(3)
    opt = fo.SGD(p, lr=1, weight_decay=0.5)
    opt.accumulate(fo.Rows([0], [1]) + 2 * as_dense(fo.Rows([], [])))
    opt.step(fo.Rows([1], [2]))
    np.testing.assert_array_equal(p, [-0.5, -1.5, 0.5])


@pytest.mark.parametrize("cls", [fo.AdamW, fo.LAMB])
@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize(
    ("row", "value", "error"),
    [(9, np.nan, FloatingPointError), (9, 1e30, FloatingPointError), (5000, 1, IndexError)],
)
def test_refusals(cls, width, row, value, error):
    params = {"p": np.ones((5000, width), np.float32)}
    opt = cls(params)
    with refused(error, "gradient 'p'", params, opt):
        opt.step({"p": as_dense(fo.Rows([3, row], np.full((2, width), value, np.float32)))})
