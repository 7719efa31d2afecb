"""Neither the place of an array in memory nor a gradient's format changes a bit of the result."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest
from array_cases import (
    MATRIX_LAYOUTS,
    Layout,
    assert_same_bits,
    assert_sentinels_intact,
    bfloat16,
    layouts,
    seeds,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from optimizer_table import FULLEST, Variant, each_precision
from reference_optimizer import assert_close

import fastoptim as fo
from fastoptim._core import runtime

ADAM = Variant(fo.Adam, {"lr": 0.1, "weight_decay": 0.1})
GRADIENT_DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdg"]
GRADIENT_DTYPES += [dtype.newbyteorder() for dtype in GRADIENT_DTYPES if dtype.itemsize > 1]
GRADIENT_DTYPES += [np.dtype(bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)]


def gradient_values(rng, shape, dtype):
    """Whole numbers for the integer types. All are exact in float32."""
    values = rng.normal(size=shape) * (1 if dtype.kind not in "iu" else 20)
    values = {"b": values > 0, "u": abs(values)}.get(dtype.kind, values)
    return np.asarray(values, np.float32).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
def test_every_length_and_offset_is_updated_and_nothing_else(isa, dtype):
    buffer = np.ones((131, 16, 176), dtype)
    expected = buffer.copy()
    params = []
    for length, offset in np.ndindex(131, 16):
        place = (length, offset, slice(16 + offset, 16 + offset + length))
        params.append(buffer[place])
        expected[place] = 0.5
    fo.SGD(params, lr=0.5).step([np.ones_like(p) for p in params])
    assert_same_bits(buffer, expected)


@each_precision
def test_state_has_nothing_written_around_it(isa, dtype):
    for length in range(1, 36):
        arrays = [Layout((0,), (1,)).place(np.ones(length, dtype)) for _ in range(5)]
        fo.kernels.adam(*arrays, step=1, amsgrad=True, grad_scale=100)
        for array in arrays[:1] + arrays[2:]:
            assert (array != 1).all()
            assert_sentinels_intact(array)


def check_kernel(variant, dtype, gradient, array_layouts, rng):
    """One step on arrays in the given layouts, beside one on C-ordered copies."""
    p = np.asarray(rng.normal(size=gradient.shape), dtype)
    state = variant.initial_state(p)
    variant.apply(variant.kernel, p, rng.normal(size=p.shape), state, step=1)
    plain = [p, *state]
    placed = [layout.place(array) for layout, array in zip(array_layouts, plain, strict=False)]
    before = gradient.tobytes()

    variant.apply(variant.kernel, placed[0], gradient, placed[1:], step=7)
    if dtype == np.float64:
        wide = [array.copy() for array in plain]
        variant.apply(variant.reference, wide[0], gradient, wide[1:], step=7)
        assert_close(placed[0], wide[0])
    variant.apply(variant.kernel, p, gradient.astype(dtype, order="C"), state, step=7)

    assert_same_bits(placed, plain)
    assert gradient.tobytes() == before
    for array in placed:
        assert_sentinels_intact(array)


@each_precision
def test_each_array_in_each_common_layout(dtype):
    rng = np.random.default_rng(0)
    for of_gradient, *others in itertools.product(MATRIX_LAYOUTS.values(), repeat=4):
        gradient = of_gradient.place(rng.normal(size=(19, 37)).astype(dtype))
        check_kernel(ADAM, dtype, gradient, others, rng)


@pytest.mark.parametrize("stride", [0, 1, -7, 2**40])
def test_stride_of_an_axis_of_length_one_does_not_matter(stride):
    plain = list(np.random.default_rng(0).uniform(size=(4, 5, 1, 20)))
    odd = [as_strided(array.copy(), strides=(160, stride, 8)) for array in plain]
    fo.kernels.adam(*plain, step=1)
    fo.kernels.adam(*odd, step=1)
    assert_same_bits(odd, plain)


@each_precision
@pytest.mark.parametrize("gradient_dtype", GRADIENT_DTYPES, ids=str)
def test_gradient_of_any_real_dtype_aligned_or_not(isa, dtype, gradient_dtype):
    rng = np.random.default_rng(0)
    for order, offset in [((0, 1), 0), ((0, 1), 1), ((1, 0), 3)]:
        layout = Layout(order, (1, 1), offset=offset)
        gradient = layout.place(gradient_values(rng, (21, 35), gradient_dtype))
        check_kernel(ADAM, dtype, gradient, [MATRIX_LAYOUTS["C"]] * 3, rng)


@pytest.mark.parametrize("code", "bBhHiIqQ")
def test_extreme_integer_gradients(code):
    g = np.array([np.iinfo(code).min, np.iinfo(code).max], code)
    p = np.zeros(2)
    fo.kernels.sgd(p, g, lr=1)
    np.testing.assert_array_equal(p, -g.astype(np.float64))


@st.composite
def gradients(draw, shape, rng):
    """In any dtype and layout, and perhaps broadcast along some axes."""
    dtype = draw(st.sampled_from([np.dtype("f"), np.dtype("d")]) | st.sampled_from(GRADIENT_DTYPES))
    stored = [draw(st.sampled_from([n, n, n, n, 1])) for n in shape]
    layout = dataclasses.replace(draw(layouts(len(shape))), offset=draw(st.sampled_from([0, 0, 1])))
    return np.broadcast_to(layout.place(gradient_values(rng, stored, dtype)), shape)


small_shapes = (
    st.lists(st.integers(0, 40), max_size=3) | st.lists(st.integers(1, 3), min_size=4, max_size=9)
).map(tuple)

# Each has several tiles and tasks, and work for two threads or more.
large_shapes = (
    st.sampled_from(
        [(131101,), (1103, 263), (3, 40009), (33, 4099), (47, 53, 59), (2, 3, 129, 131), (7,) * 6]
    )
    .flatmap(st.permutations)
    .map(tuple)
)


def check_any_kernel(data, shape, seed):
    runtime.set_isa(data.draw(st.sampled_from(fo.info()["available_isas"])))
    fo.set_num_threads(data.draw(st.integers(1, 3)))
    rng = np.random.default_rng(seed)
    check_kernel(
        data.draw(st.sampled_from([v for v in FULLEST if v.is_elementwise])),
        data.draw(st.sampled_from([np.float32, np.float64])),
        data.draw(gradients(shape, rng)),
        [data.draw(layouts(len(shape))) for _ in range(4)],
        rng,
    )


@settings(max_examples=150)
@given(data=st.data(), shape=small_shapes, seed=seeds)
def test_kernels_on_small_arrays_in_any_layout(restore_runtime, data, shape, seed):
    check_any_kernel(data, shape, seed)


@settings(max_examples=40)
@given(data=st.data(), shape=large_shapes, seed=seeds)
def test_kernels_on_large_arrays_in_any_layout(restore_runtime, data, shape, seed):
    check_any_kernel(data, shape, seed)


@settings(max_examples=40)
@given(
    data=st.data(),
    shapes=st.tuples(small_shapes, large_shapes, small_shapes).flatmap(st.permutations),
    dtype=st.sampled_from([bfloat16, np.float32, np.float64]),
    state_dtype=st.sampled_from(["bfloat16", None]),
    seed=seeds,
)
def test_classes_round_and_average_alike_in_any_layout(
    restore_runtime, data, shapes, dtype, state_dtype, seed
):
    rng = np.random.default_rng(seed)
    plain = [np.asarray(rng.normal(size=shape)).astype(dtype) for shape in shapes]
    placed = [data.draw(layouts(p.ndim)).place(p) for p in plain]
    grads = [data.draw(gradients(shape, rng)) for shape in shapes]
    snapshots = []
    runs = [(plain, [g.astype(np.float32, order="C") for g in grads], 1), (placed, grads, 3)]
    for params, given_grads, threads in runs:
        fo.set_num_threads(threads)
        opt = ADAM.build(params, state_dtype=state_dtype, ema=0.9)
        opt.step(given_grads)
        opt.step(given_grads)
        snapshots.append([params, opt.state_dict()])
    assert_same_bits(*snapshots)
    for p in placed:
        assert_sentinels_intact(p)


def test_highest_rank_that_numpy_allows():
    rank = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    shape = (2, 1) * 12 + (1,) * (rank - 24)
    g = np.arange(2.0**12).reshape(shape[::-1]).T
    p = np.zeros(shape)
    fo.SGD(p, lr=1, momentum=0.9).step(g)
    assert p.tobytes() == (0 - g).tobytes()


@each_precision
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_convolution_filters_with_the_gradient_in_any_order_of_axes(dtype, order):
    rng = np.random.default_rng(0)
    stored = rng.normal(size=np.take((20, 150, 3, 3), order)).astype(dtype)
    gradient = stored.transpose(np.argsort(order))[:, :, ::-1]
    check_kernel(ADAM, dtype, gradient, [Layout((0, 1, 2, 3), (1, 1, 1, 1))] * 3, rng)
