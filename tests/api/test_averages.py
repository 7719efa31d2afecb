"""`ewma`, `EMA` and `opt.averaged()`."""

import copy
import math
import pickle
import tracemalloc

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


@pytest.fixture
def run():
    params = {"W": np.ones((5, 2))}
    opt = fo.Adam(params, lr=0.1, ema=0.9)
    for g in noise(3, 5, 2):
        opt.step({"W": g})
    return params, opt


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("beta", [0, 0.5, 0.99])
def test_averaged_gives_the_average_of_the_updated_weights(beta, sparse):
    p, history = np.ones((5, 2)), []
    opt = fo.Adam(p, lr=0.1, ema=beta)
    for k, g in enumerate(noise(12, 5, 2)):
        opt.step(fo.Rows([k % 3], g[:1]) if sparse and k != 7 else g)
        history.append(p.flatten())
        before = bits([p, opt])
        with opt.averaged():
            assert_allclose(p.ravel(), by_pandas(history, beta)[-1], rtol=0, atol=1e-14)
        assert bits([p, opt]) == before


def test_averaged_leaves_alone_what_has_no_average():
    params = [np.ones(1), np.ones(1), np.ones(1)]
    opt = fo.SGD(params, lr=1, ema=0.5, groups=[fo.Group("1", ema=None)])
    opt.step([[1], [1], None])
    opt.step([[3], [3], None])
    with opt.averaged():
        assert_allclose(params, [[-2], [-3], [1]])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_averaged_restores_the_weights_after_an_error_and_after_writes(dtype):
    p = noise(8).astype(dtype)[::-2]
    opt = fo.SGD(p, lr=1, ema=0.9)
    opt.step(np.ones(4))
    opt.step(np.ones(4))

    def evaluate():
        with opt.averaged():
            p[...] = 0
            raise KeyError("evaluation failed")

    with refused(KeyError, "evaluation failed", p, opt):
        evaluate()
    opt.step(np.ones(4))
    assert opt.step_count == 3


@pytest.mark.parametrize(
    "action",
    [
        lambda opt, path: opt.step({"W": np.ones((5, 2))}),
        lambda opt, path: opt.save(path),
        lambda opt, path: opt.load(path),
        lambda opt, path: opt.load_state_dict(opt.state_dict()),
        lambda opt, path: copy.deepcopy(opt),
        lambda opt, path: opt.averaged().__enter__(),
    ],
    ids=["step", "save", "load", "load_state_dict", "deepcopy", "averaged"],
)
def test_what_would_mistake_the_average_for_the_weights_is_refused(run, action, tmp_path):
    params, opt = run
    opt.save(tmp_path / "run")
    before = bits(run)
    with opt.averaged(), refused(RuntimeError, "inside `with optimizer.averaged():`", params, opt):
        action(opt, tmp_path / "run")
    assert bits(run) == before


@pytest.mark.parametrize("sparse", [False, True])
def test_a_slow_average_of_float32_weights_does_not_stall(sparse):
    p, beta, before, after = np.ones((2, 8), np.float32), 0.9999, 20_000, 30_000
    opt = fo.SGD(p, lr=1, ema=beta)
    zero = fo.Rows([0], np.zeros((1, 8))) if sparse else np.zeros_like(p)
    for k in range(before + after):
        opt.step(np.full_like(p, -5e-4) if k == before else zero)
    expected = 1 + (float(p[0, 0]) - 1) * (1 - beta**after) / (1 - beta ** (before + after))
    with opt.averaged():
        assert_allclose(p, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_average_of_a_skipped_parameter_goes_on(sparse):
    params, history = [np.ones((5, 2)), np.ones(1)], []
    opt = fo.Adam(params, lr=0.1, ema=0.9)
    for k, g in enumerate(noise(40, 5, 2)):
        given = fo.Rows([k % 3], g[:1]) if sparse else g
        opt.step([given if k in (3, 4, 5, 20, 22) else None, [1]])
        history.append(params[0].flatten())
        with opt.averaged():
            assert_allclose(params[0].ravel(), by_pandas(history, 0.9)[-1], rtol=1e-13)


def test_the_average_follows_edits_to_a_parameter_without_a_gradient():
    statistics, history = np.zeros((2, 3), order="F")[:, ::2], noise(20, 4)
    opt = fo.SGD({"statistics": statistics, "w": np.ones(1)}, ema=0.9)
    for values in history:
        statistics.flat = values
        opt.step({"statistics": None, "w": [1]})
    with opt.averaged():
        assert_allclose(statistics.ravel(), by_pandas(history, 0.9)[-1], rtol=1e-13)


def test_loading_weights_without_an_average_starts_it_again(run, tmp_path):
    params, opt = run
    fo.SGD({"W": np.full((5, 2), 100.0)}).save(tmp_path / "other")
    opt.load(tmp_path / "other", strict=False)
    opt.step({"W": np.ones((5, 2))})
    expected = params["W"].copy()
    with opt.averaged():
        assert_allclose(params["W"], expected, rtol=1e-15)


def test_an_interrupt_never_leaves_an_average_in_the_weights():
    weights = np.zeros((200, 50))
    opt = fo.SGD(list(weights), lr=1, ema=0.5)
    for _ in range(2):
        opt.step([np.ones(50)] * 200)

    def evaluate():
        with opt.averaged():
            assert weights[0, 0] == weights[-1, -1] != -2

    for _ in interrupts(evaluate):
        assert_array_equal(weights, -2)


def test_the_weights_come_back_to_an_array_that_was_bound_inside_averaged(run):
    params, opt = run
    before, old = bits(run), params["W"]
    with opt.averaged():
        params["W"] = params["W"].copy()
    assert bits(run) == before
    assert_array_equal(old, params["W"])
    with refused(ValueError, "parameter 'W' was changed inside", old), opt.averaged():
        params["W"] = params["W"].astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_averaged_takes_one_copy_of_a_table(dtype):
    table = np.ones((20_000, 32), dtype)
    opt = fo.SGD(table, lr=1, ema=0.9)
    for row in range(3):
        opt.step(fo.Rows([row], np.ones((1, 32))))
    tracemalloc.start()
    try:
        with opt.averaged():
            assert table[2, 0] > 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * table.nbytes


def test_averaged_needs_ema():
    with refused(RuntimeError, "needs an optimizer built with ema="), fo.SGD(np.ones(1)).averaged():
        pass


@pytest.mark.parametrize("by_group", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_new_ema_applies_only_to_later_steps(frozen, by_group):
    p, groups = np.zeros((2, 1)), [fo.Group("*", frozen=frozen)]
    opt = fo.SGD({"table": p}, lr=1, ema=0.5)
    for g in (0, -1):
        opt.step({"table": np.full((2, 1), g)})
    opt.groups = groups
    for _ in range(2):
        opt.step({"table": fo.Rows([0], [[0]])})
    if by_group:
        opt.groups = iter([*groups, fo.Group("*", ema=0.999)])
    else:
        opt.ema = 0.999
    with opt.averaged():
        assert_allclose(p, 14 / 15)  # of 0, 1, 1, 1, which count 1, 2, 4 and 8 times


def test_ema_cannot_change_while_the_weights_are_averaged():
    opt = fo.SGD(np.zeros(2), ema=0.5)
    with opt.averaged(), pytest.raises(RuntimeError, match="cannot assign ema inside"):
        opt.ema = 0.9
    assert opt.ema == 0.5
