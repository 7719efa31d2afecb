"""What each `nonfinite` mode does with gradients that are NaN or infinite."""

import contextlib
import copy

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, assert_same_bits, bfloat16
from optimizer_table import each_class, each_precision, each_variant, slots_of
from reference_optimizer import assert_close

import fastoptim as fo

NONFINITE = [np.nan, np.inf, -np.inf]


def warmed_up(variant, dtype, size=41, **options):
    """An optimizer with nonzero state, its parameters, and gradients for the next step."""
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=size).astype(dtype) for name in ("first", "last")}
    grads = {name: rng.normal(size=size).astype(dtype) for name in params}
    opt = variant.build(params, lr=0.1, weight_decay=0.1, ema=0.9, **options)
    opt.step(grads)
    return opt, params, grads


def written(opt, params, name):
    return [params[name].copy(), *slots_of(opt.state_dict()["state"][name]).values()]


@each_class
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(np.float32, None), (np.float64, None), (bfloat16, "bfloat16")]
)
def test_raise_holds_back_the_bad_elements_alone(variant, isa, dtype, state_dtype):
    opt, params, grads = warmed_up(variant, dtype, state_dtype=state_dtype, clip_value=1.0)
    clean_opt, clean_params = copy.deepcopy((opt, params))
    before = written(opt, params, "last")
    clean_opt.step(grads)

    bad = [0, 17, 40]
    grads["last"][bad] = NONFINITE
    with pytest.raises(FloatingPointError, match="'last'"):
        opt.step(grads)

    expected = written(clean_opt, clean_params, "last")
    for array, old in zip(expected, before, strict=True):
        array[bad] = old[bad]
    assert_same_bits(written(opt, params, "last"), expected)
    assert_same_bits(written(opt, params, "first"), written(clean_opt, clean_params, "first"))
    assert np.isfinite(opt.state_dict()["state"]["last"]["average"]).all()


@each_class
@pytest.mark.parametrize("value", NONFINITE)
@pytest.mark.parametrize(
    "options", [{"nonfinite": "skip"}, {"nonfinite": "skip", "clip_norm": 1.0}, {"clip_norm": 1.0}]
)
def test_dropped_step_leaves_no_trace(variant, value, options):
    opt, params, grads = warmed_up(variant, np.float32, state_dtype="bfloat16", **options)
    twin, twin_params = copy.deepcopy((opt, params))
    spoiled = copy.deepcopy(grads)
    spoiled["last"][-1] = value

    skips = "nonfinite" in options
    with contextlib.nullcontext() if skips else pytest.raises(FloatingPointError, match="'last'"):
        opt.step(spoiled)
    for _ in range(2):  # now, and after one more step
        expected = twin.state_dict() | {"skipped_steps": int(skips)}
        assert_same_bits([params, opt.state_dict()], [twin_params, expected])
        opt.step(grads)
        twin.step(grads)


@each_variant
@pytest.mark.parametrize("nonfinite", ["raise", "skip", "propagate"])
@np.errstate(all="ignore")
def test_kernel_and_reference_treat_them_alike(variant, nonfinite):
    rng = np.random.default_rng(0)
    start, *grads = rng.normal(size=(4, 19))
    grads[1][[1, 9, 18]] = NONFINITE
    for stage in ({}, {"clip_value": 1.0}, {"clip_norm": 1.0}):
        results = []
        for function in (variant.kernel, variant.reference):
            p, state = start.copy(), variant.initial_state(start)
            for t, g in enumerate(grads, 6):
                raises = nonfinite == "raise" and g is grads[1]
                with pytest.raises(FloatingPointError) if raises else contextlib.nullcontext():
                    variant.apply(function, p, g, state, step=t, nonfinite=nonfinite, **stage)
            results.append(np.array([p, *state]))
        assert_close(*results)


@each_precision
@pytest.mark.parametrize("gradient_dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_one_bad_element_is_found_in_any_lane(isa, dtype, gradient_dtype):
    p = np.zeros(35, dtype)
    raising, skipping = fo.SGD(p, lr=1), fo.SGD(p, lr=1, nonfinite="skip")
    for i in range(35):
        g = np.ones(35, gradient_dtype)
        g[i] = NONFINITE[i % 3]
        skipping.step(g)
        with pytest.raises(FloatingPointError):
            raising.step(g)
    assert skipping.skipped_steps == 35
    assert (p == -34).all()


@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_first_bad_gradient_is_named_whichever_thread_meets_it(threads, layout, clip_norm):
    params = {name: np.zeros((250, 260), np.float32) for name in "abcd"}
    grads = {name: MATRIX_LAYOUTS[layout].place(p + 1) for name, p in params.items()}
    grads["b"][-1, -1] = grads["c"][0, 0] = grads["d"][0, 0] = np.nan
    with pytest.raises(FloatingPointError, match="'b'"):
        fo.SGD(params, clip_norm=clip_norm).step(grads)


@pytest.mark.parametrize(
    ("g", "grad_scale"), [(np.array([1, 1e39]), 1), (np.array([1, 1e30], np.float32), 1e10)]
)
def test_gradient_too_large_for_the_weights_counts_as_infinite(isa, g, grad_scale):
    p = np.zeros(2, np.float32)
    skipping = fo.SGD(p, lr=1, nonfinite="skip")
    skipping.step(g, grad_scale)
    assert skipping.skipped_steps == 1
    with pytest.raises(FloatingPointError, match="too large"):
        fo.SGD(p, lr=1).step(g, grad_scale)
    np.testing.assert_array_equal(p, [-grad_scale, 0])


@each_precision
def test_largest_finite_gradients_are_not_skipped(isa, dtype):
    p, g = np.zeros(40, dtype), np.full(40, np.finfo(dtype).max)
    fo.SGD(p, lr=1, nonfinite="skip").step(g)
    assert_same_bits(p, -g)


def test_skip_drops_a_step_that_a_huge_clip_norm_leaves_out_of_range():
    p = np.ones(3, np.float32)
    opt = fo.SGD(p, lr=1, clip_norm=1e300, nonfinite="skip")
    opt.step(np.array([1, 1e100, 1]))
    assert (opt.skipped_steps, p.tolist()) == (1, [1, 1, 1])


def test_an_infinite_weight_is_its_own_average():
    p = np.array([-np.inf, 0])
    opt = fo.SGD(p, ema=0.9)
    for _ in range(3):
        opt.step(np.zeros(2))
    with opt.averaged():
        assert p.tolist() == [-np.inf, 0]


def test_centered_rmsprop_keeps_a_weight_finite_when_a_square_overflows():
    p = np.ones(1, np.float32)
    fo.RMSprop(p, centered=True).step(np.float32([1e22]))
    assert np.isfinite(p).all()
