"""The gradients' norm keeps its digits and its range, and clipping follows it."""

import math

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, bfloat16, widened

import fastoptim as fo
from fastoptim import reference
from fastoptim._core import runtime


def clipped(grads, clip_norm=math.inf, dtype=np.float32, grad_scale=1.0):
    """The norm, and the gradients as the rule receives them."""
    params = [np.zeros(g.shape, dtype) for g in grads]
    opt = fo.SGD(params, lr=1, clip_norm=clip_norm, maximize=True)
    opt.step(grads, grad_scale)
    return opt.grad_norm, params


def test_long_sum_loses_no_digits(isa, threads):
    norm, _ = clipped([np.full(2**22, 0.1, np.float32)])
    assert norm == pytest.approx(2048 * float(np.float32(0.1)), rel=1e-12)


@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64, np.int32, ">f4"])
def test_norm_is_right_and_has_the_same_bits_everywhere(restore_runtime, layout, dtype):
    rng = np.random.default_rng(0)
    shapes = [(3, 5), (301, 401), (0, 2), (1, 1), (2, 17001)]
    grads = [MATRIX_LAYOUTS[layout].place(rng.normal(0, 9, s).astype(dtype)) for s in shapes]
    norms = set()
    for isa in fo.info()["available_isas"]:
        runtime.set_isa(isa)
        for threads in (1, 2, 3):
            fo.set_num_threads(threads)
            norms.add(clipped(grads)[0])
    (norm,) = norms
    assert norm == pytest.approx(math.sqrt(sum(np.sum(widened(g) ** 2) for g in grads)), rel=1e-13)


def test_every_element_is_counted_once_at_any_length(isa):
    for n in range(70):
        norm, _ = clipped([np.ones(n + 16, np.float32)[:n], np.ones(n + 16)[:n]])
        assert norm == math.sqrt(2 * n)


def test_float32_squares_do_not_overflow(isa):
    g = np.array([1e20, 1, 1], np.float32)
    norm, (p,) = clipped([g], clip_norm=1)
    assert norm == pytest.approx(1e20, rel=1e-7)
    np.testing.assert_allclose(p, [1, 1e-20, 1e-20], rtol=1e-6)
    reference.sgd(p := np.zeros_like(g), g, lr=1, clip_norm=1)
    np.testing.assert_allclose(-p, [1, 1e-20, 1e-20], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "gradient_dtype", "size", "clip_norm"),
    [
        (np.float32, np.float32, 8e37, 1e-6),  # The factor is far below float32's range.
        (np.float32, np.float32, 1e-30, 1e-33),
        (np.float32, np.float64, 1e200, 1),  # Clipping brings it into the weights' range.
        (np.float64, np.float64, 3e307, 1e-9),
        (np.float64, np.float64, 1e160, 1),
        (np.float64, np.float64, 1e-160, 1e-170),
        (np.float64, np.float64, 1e-300, 1e-303),
    ],
)
def test_clipping_at_the_ends_of_the_range(isa, dtype, gradient_dtype, size, clip_norm):
    grads = [np.array([3 * size], gradient_dtype), np.array([-4 * size], gradient_dtype)]
    norm, params = clipped(grads, clip_norm, dtype)
    tolerance = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(norm, 5 * size, rtol=tolerance)
    np.testing.assert_allclose(params, [[0.6 * clip_norm], [-0.8 * clip_norm]], rtol=tolerance)


def test_norm_beyond_the_largest_double_still_clips():
    norm, (p,) = clipped([np.full(4, 1.5e308)], clip_norm=2, dtype=np.float64)
    assert norm == math.inf
    np.testing.assert_allclose(p, 1, rtol=1e-15)


@pytest.mark.parametrize(
    ("grad_scale", "norm", "first"), [(0.1, 0.5, 0.3), (-2, 10, -0.6), (0, 0, 0), (1e38, 5e38, 0.6)]
)
def test_norm_comes_after_the_scale_and_before_clipping(grad_scale, norm, first):
    measured, (p,) = clipped([np.array([3, 4], np.float32)], clip_norm=1, grad_scale=grad_scale)
    assert measured == pytest.approx(norm)
    np.testing.assert_allclose(p, [first, first * 4 / 3], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_gradient_has_norm_zero(dtype):
    norm, (p,) = clipped([np.zeros(5, dtype)], clip_norm=1)
    assert norm == 0
    assert not p.any()
