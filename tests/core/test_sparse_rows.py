"""The arithmetic of `Rows`. test_stages.py has it in combination with the other options."""

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, assert_same_bits, assert_sentinels_intact, bfloat16
from optimizer_table import FULLEST, Variant, each_of, slots_of
from reference_optimizer import ReferenceOptimizer, ReferenceParameter

import fastoptim as fo


def test_repeats_are_summed_before_the_rule():
    p = np.zeros((3, 1))
    opt = fo.Adagrad({"p": p}, lr=1)
    opt.step({"p": fo.Rows([2, 0, 2], [[1.0], [5.0], [2.0]])})
    np.testing.assert_array_equal(opt.state_dict()["state"]["p"]["s"], [[25], [0], [9]])


def test_repeats_are_summed_before_clipping():
    rows = fo.Rows([0, 1, 0, 1], [10.0, 2.0, -7.0, 2.0])
    by_norm, by_value = np.zeros((2, 3))
    opt = fo.SGD(by_norm, lr=1, clip_norm=1)
    opt.step(rows)
    fo.SGD(by_value, lr=1, clip_value=3.5).step(rows)
    assert opt.grad_norm == 5
    np.testing.assert_allclose(by_norm, [-0.6, -0.8, 0], rtol=1e-15)
    np.testing.assert_array_equal(by_value, [-3, -3.5, 0])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.int8, ">f4"])
def test_many_repeats_lose_no_digits(isa, dtype):
    values = np.full((5000, 19), 1.1).astype(dtype)
    p = np.zeros((2, 19))
    fo.SGD(p, lr=1).step(fo.Rows(np.ones(5000, np.uint8), values))
    np.testing.assert_array_equal(p[1], -5000 * float(values[0, 0]))


@pytest.mark.parametrize("cls", [fo.SGD, fo.AdamW, fo.Lion])
def test_a_touched_row_decays_once_and_the_others_not_at_all(cls):
    p = np.ones((3, 2))
    cls(p, lr=0.1, weight_decay=0.5).step(fo.Rows([1, 1], np.zeros((2, 2))))
    np.testing.assert_allclose(p[:, 0], [1, 0.95, 1], rtol=1e-15)


def test_bias_correction_uses_the_count_of_the_parameter():
    p = np.zeros(2)
    opt = fo.Adam(p, lr=1, eps=1e-30)
    opt.step(fo.Rows([], []))
    opt.step(fo.Rows([1], [1.0]))
    np.testing.assert_allclose(p, [0, -np.sqrt(1 + 0.999) / (1 + 0.9)], rtol=1e-14)


@each_of(FULLEST, lambda v: v.takes_rows)
@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize(("dtype", "state_dtype"), [(np.float32, None), (bfloat16, "bfloat16")])
def test_touched_rows_get_the_bits_of_a_dense_step(variant, layout, dtype, state_dtype):
    rng = np.random.default_rng(0)
    start, first, second = rng.normal(size=(3, 30, 21)).astype(dtype)
    ids = rng.permutation(30)[:12].reshape(3, 4)

    def after(*grads):
        p = MATRIX_LAYOUTS[layout].place(start)
        opt = variant.build({"p": p}, lr=0.1, weight_decay=0.1, state_dtype=state_dtype)
        for g in grads:
            opt.step({"p": g})
        arrays = [p.copy(), *slots_of(opt.state_dict()["state"]["p"]).values()]
        assert_sentinels_intact(p)
        return arrays

    expected = after(first)
    for array, dense in zip(expected, after(first, second), strict=True):
        array[ids] = dense[ids]
    assert_same_bits(after(first, fo.Rows(ids, second[ids])), expected)


def follow_the_reference(p, gradients, ema):
    variant, params = Variant(fo.AdamW, {}), {"p": p}
    opt = variant.build(params, lr=0.05, ema=ema, clip_norm=3.0)
    model = ReferenceOptimizer({"p": ReferenceParameter(variant, p, 0.05, ema=ema)}, clip_norm=3.0)
    for g in gradients:
        opt.step({"p": g})
        model.step({"p": g})
        model.assert_matches(opt, params)


@pytest.mark.parametrize("ema", [0.0, 0.5, 0.99])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kinds", ["s" * 40, "ddsssdsdd-ss-dsssssssssd", "-sdsd"])
def test_average_is_that_of_all_the_weights_at_every_step(kinds, dtype, ema):
    rng = np.random.default_rng(0)
    draw = {
        "s": lambda: fo.Rows(rng.integers(11, size=2), rng.normal(size=(2, 5))),  # Row 11 rests.
        "d": lambda: rng.normal(size=(12, 5)),
        "-": lambda: None,
    }
    follow_the_reference(rng.normal(size=(12, 5)).astype(dtype), (draw[k]() for k in kinds), ema)


@pytest.mark.parametrize("shape", [(150001,), (4001, 37), (5, 30011), (50, 60, 47)])
def test_rows_that_straddle_tasks_and_threads(restore_runtime, shape):
    fo.set_num_threads(3)
    rng = np.random.default_rng(0)
    ids = rng.integers(shape[0], size=2 * shape[0])
    rows = fo.Rows(ids, rng.normal(size=ids.shape + shape[1:]))
    p = np.asfortranarray(rng.normal(size=shape))
    follow_the_reference(p, [rows, rng.normal(size=shape)], ema=0.9)


def test_nonfinite_sum_of_repeats_is_refused():
    p = np.zeros((2, 2), np.float32)
    with pytest.raises(FloatingPointError):
        fo.SGD(p, lr=1).step(fo.Rows([1, 1], np.array([[3e38, 1], [3e38, 1]], np.float32)))
    assert not p.any()


@pytest.mark.parametrize("width", [1, 48, 300])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_large_gradient_with_some_repeats_equals_its_dense_sum(threads, width, dtype):
    rng = np.random.default_rng(0)
    height = 300_000 // width
    ids = rng.integers(height, size=height)
    values = rng.normal(size=(height, width)).astype(dtype)
    dense = np.zeros((height, width))
    np.add.at(dense, ids, values)
    p, expected = np.ones((2, height, width))
    opt, dense_opt = (fo.Adagrad(x, eps=1e-3, clip_norm=1) for x in (p, expected))
    opt.step(fo.Rows(ids, values))
    dense_opt.step(dense)
    assert opt.grad_norm == pytest.approx(np.linalg.norm(dense), rel=1e-13)
    np.testing.assert_allclose(p, expected, rtol=1e-13)
