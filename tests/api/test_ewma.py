"""`ewma` and `EMA`, against pandas."""

import copy
import math
import pickle

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from interrupting import interrupts
from numpy.testing import assert_allclose, assert_array_equal
from observing import bits, refused

import fastoptim as fo

BETAS = [0, 0.5, 0.9, 0.98, 1 - 1e-9]


def noise(*shape):
    return np.random.default_rng(0).normal(5, 1, shape)


def by_pandas(x, beta):
    return pd.DataFrame(x).ewm(alpha=1 - beta).mean().to_numpy().reshape(np.shape(x))


@pytest.mark.parametrize("beta", BETAS)
def test_ewma_equals_pandas(beta):
    x = noise(500, 3)
    assert_allclose(fo.ewma(x, beta), by_pandas(x, beta), rtol=1e-13)
    assert_array_equal(x, noise(500, 3))


@given(st.lists(st.just(math.nan) | st.floats(1, 1e6), min_size=1), st.sampled_from(BETAS))
def test_ewma_passes_over_gaps_as_pandas_does(x, beta):
    assert_allclose(fo.ewma(x, beta), by_pandas(x, beta), rtol=1e-13)


def test_ewma_without_bias_correction_starts_from_zero():
    assert_allclose(fo.ewma([8, 8, 0], 0.5, bias_correction=False), [4, 6, 3], rtol=1e-15)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_ewma_along_any_axis_of_any_layout(axis):
    x = noise(4, 10, 6).T[::-1, ::2]
    assert_allclose(fo.ewma(x, 0.9, axis), np.apply_along_axis(by_pandas, axis, x, 0.9), rtol=1e-13)


@pytest.mark.parametrize(
    "x",
    [
        pd.Series([1, None, 4]),
        pd.Series([1, None, 4], dtype="Int64"),
        pd.array([1, None, 4], dtype="Float64"),
        np.ma.masked_equal([1, -999, 4], -999),
        np.array([1, np.nan, 4], ">f8"),
    ],
    ids=["series", "nullable series", "nullable array", "masked", "big-endian"],
)
def test_ewma_takes_series_as_users_have_them(x):
    assert_allclose(fo.ewma(x, 0.5), [1, 1, 3.4], rtol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "result"), [("e", "f"), (ml_dtypes.bfloat16, "f"), *zip("fdB?", "fddd", strict=True)]
)
def test_ewma_result_dtype(dtype, result):
    assert bits(fo.ewma(np.ones(2, dtype), 0.5)) == bits(np.ones(2, result))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_ewma_of_nothing(shape):
    assert fo.ewma(np.zeros(shape), 0.9).shape == shape


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([1], 1), ValueError, "beta must be at least 0 and below 1"),
        (([1], math.nan), ValueError, "beta must be at least 0 and below 1"),
        (([1], 0.5, 1), ValueError, "axis must be at most 0"),
        ((1.0, 0.5), ValueError, "x must be a series, not one number"),
        (([1j], 0.5), TypeError, "x must hold real numbers, but has dtype complex128"),
        ((["1"], 0.5), TypeError, "x must hold real numbers"),
    ],
)
def test_ewma_refusals(arguments, kind, message):
    with refused(kind, message):
        fo.ewma(*arguments)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("corrected", [True, False])
def test_the_streaming_average_equals_ewma(beta, corrected):
    x, average, seen = noise(50), fo.EMA(beta, corrected), []
    for value in x.tolist():
        average.update(value)
        seen.append(average.value)
    assert {type(value) for value in seen} == {float}
    assert_allclose(seen, fo.ewma(x, beta, bias_correction=corrected), rtol=1e-13)


def test_the_streaming_average_of_a_tree():
    average = fo.EMA(0.5)
    first = {"W": np.ones((2, 3), np.float32), "rest": (np.array([1, 1]), 1)}
    average.update(first)
    average.value["W"][...] = 99
    average.update({"rest": [[4, 4], 4], "W": np.full((3, 2), 4.0).T})
    assert bits(average.value) == bits({"W": np.full((2, 3), 3, "f"), "rest": (np.full(2, 3.0), 3)})
    assert_array_equal(first["W"], 1)


@pytest.mark.parametrize("shape", [(3,), (9, 5), (401, 333)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ">f4", np.int16])
def test_the_streaming_average_of_any_layout(isa, shape, dtype):
    x, average = (9 * noise(3, *shape)).astype(dtype), fo.EMA(0.7)
    for value in np.asfortranarray(x[0]), x[1], np.repeat(x[2], 2, 0)[::2]:
        average.update(value)
    assert_allclose(average.value, fo.ewma(x, 0.7)[-1], rtol=2e-7, atol=1e-14)


def test_a_slow_average_of_float32_follows_a_small_change():
    x = np.repeat(np.float32([[1], [1 + 2**-16]]), 2000, axis=0)
    average = fo.EMA(0.999)
    for value in x:
        average.update(value)
    assert bits(average.value) == bits(fo.ewma(x, 0.999)[-1])
    assert average.value > 1


@pytest.mark.parametrize("beta", BETAS)
def test_finite_values_never_overflow_the_streaming_average(beta):
    signs, largest, average = [1, 1, -1, 1, -1, -1, -1], np.finfo(float).max, fo.EMA(beta)
    for sign, expected in zip(signs, by_pandas(signs, beta), strict=True):
        average.update(sign * largest)
        assert average.value / largest == pytest.approx(expected, abs=1e-14)


def test_the_streaming_average_outgrows_the_dtype_of_its_first_value():
    average = fo.EMA(0.5)
    average.update(np.zeros(1, np.float32))
    average.update([3e300])
    assert_allclose(average.value, 2e300)


def test_a_beta_of_zero_forgets_a_large_past():
    average = fo.EMA(0)
    average.update(1e20)
    average.update(1.0)
    assert average.value == 1


@pytest.mark.parametrize(
    ("last", "kind", "message"),
    [
        (np.ones(3), ValueError, "value '1' has shape (3,) but the earlier values had shape (2,)"),
        (np.array([1, np.nan]), FloatingPointError, "value '1' has elements that are NaN"),
        (np.ones(2) * 1j, TypeError, "value '1' has dtype complex128"),
        (None, TypeError, "value '1' is None"),
    ],
)
def test_a_bad_value_leaves_the_streaming_average_as_it_was(last, kind, message):
    average = fo.EMA(0.5)
    average.update([1, np.ones(2)])
    with refused(kind, message):
        average.update([100, last])
    average.update([4, np.full(2, 4)])
    assert bits(average.value) == bits([3.0, np.full(2, 3.0)])


def test_the_streaming_average_has_no_value_at_first():
    average = fo.EMA(0.5)
    with pytest.raises(FloatingPointError):
        average.update(math.nan)
    with refused(ValueError, "no value before the first update"):
        _ = average.value


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_the_streaming_average_goes_its_own_way(clone):
    average = fo.EMA(0.5)
    average.update(1)
    twin = clone(average)
    twin.update(4)
    assert (average.value, twin.value) == (1, 3)


def test_an_interrupt_never_tears_the_streaming_average():
    average = fo.EMA(0.999, bias_correction=False)
    average.update([1] * 50)
    for _ in interrupts(lambda: average.update([1] * 50)):
        assert len(set(average.value)) == 1
