"""What each `nonfinite` mode does with gradients that are NaN or infinite."""

import contextlib
import copy

import numpy as np
import pytest
from array_cases import MATRIX_LAYOUTS, assert_same_bits, bfloat16, widened
from observing import refused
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


@each_class
@pytest.mark.parametrize("value", NONFINITE)
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}, {"clip_value": 1.0}], ids=str)
def test_dropped_step_leaves_no_trace(variant, value, nonfinite, options):
    options = options | {"nonfinite": nonfinite, "state_dtype": "bfloat16"}
    opt, params, grads = warmed_up(variant, np.float32, **options)
    twin, twin_params = copy.deepcopy((opt, params))
    spoiled = copy.deepcopy(grads)
    spoiled["last"][-1] = value

    skips = nonfinite == "skip"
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
            results.append(np.hstack([p, *state]))
        assert_close(*results)


@each_precision
@pytest.mark.parametrize("gradient_dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_one_bad_element_is_found_in_any_lane(isa, dtype, gradient_dtype):
    p = np.zeros(301, dtype)
    raising, skipping = fo.SGD(p, lr=1), fo.SGD(p, lr=1, nonfinite="skip")
    for i in range(301):
        g = np.ones(301, gradient_dtype)
        g[i] = NONFINITE[i % 3]
        skipping.step(g)
        with pytest.raises(FloatingPointError):
            raising.step(g)
    assert skipping.skipped_steps == 301
    assert not p.any()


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
    np.testing.assert_array_equal(p, 0)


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


@each_class
def test_weight_decay_leaves_an_infinite_weight_and_its_state_alone(variant):
    variant = variant.with_options(weight_decay=0.1)
    p, q = np.array([[[1, -np.inf], [2, 3]]] * 2)
    opt, state = variant.build(p), variant.initial_state(q)
    for step in (1, 2):
        opt.step(np.eye(2))
        variant.apply(variant.reference, q, np.eye(2), state, step=step)
    assert np.isfinite(p).sum() == 3
    assert p[0, 1] == -np.inf
    np.testing.assert_allclose(p, q, rtol=1e-12)


def test_centered_rmsprop_keeps_a_weight_finite_when_a_square_overflows():
    p = np.ones(1, np.float32)
    fo.RMSprop(p, centered=True, nonfinite="propagate").step(np.float32([1e22]))
    assert np.isfinite(p).all()


def test_halving_a_loss_scale_until_the_step_passes_takes_one_step():
    p, scale = np.zeros(4, np.float32), 2.0**16
    opt = fo.Adam(p, lr=0.1)
    while not opt.step_count:
        with np.errstate(over="ignore"), contextlib.suppress(FloatingPointError):
            opt.step((np.array([1, 1, 1, 100]) * scale).astype(np.float16), grad_scale=1 / scale)
        scale /= 2
    np.testing.assert_allclose(p, -0.1, rtol=1e-6)


@each_variant
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(np.float32, None), (np.float64, None), (np.float64, "bfloat16")]
)
def test_no_finite_gradient_makes_anything_infinite(variant, dtype, state_dtype):
    """Each size is tried three times, and the momentum that it leaves then runs out."""
    refusals = 0
    for size in np.finfo(dtype).max ** np.array([0.3, 0.45, 0.5, 0.52, 0.55, 0.9, 0.99, 0.9999]):
        p = np.ones(3, dtype)
        opt = variant.build({"p": p}, lr=1, state_dtype=state_dtype, nonfinite="skip")
        for g in [size] * 3 + [0] * 20:
            opt.step({"p": np.array([1, g, 1], dtype)})
        refusals += opt.skipped_steps
        assert opt.skipped_steps <= 3
        state = slots_of(opt.state_dict()["state"]["p"])
        assert all(np.isfinite(widened(array)).all() for array in [p, *state.values()])
    assert refusals or variant.cls in (fo.Adamax, fo.Lion)  # These keep no squares.


@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"clip_norm": np.inf}, {"state_dtype": "bfloat16"}])
def test_a_gradient_that_would_overflow_the_state_is_refused(threads, layout, options):
    params = {name: MATRIX_LAYOUTS[layout].place(np.ones((300, 400), np.float32)) for name in "ab"}
    grads = {name: np.ones((300, 400), np.float32) for name in "ab"}
    grads["a"][0, 0], grads["b"][-1, -1] = 1e18, 1e21
    opt = fo.Adam(params, **options)
    with refused(FloatingPointError, "gradient 'b'", params, opt):
        opt.step(grads)
    with refused(FloatingPointError, "gradient 'b'", params, opt):
        opt.step(grads | {"b": fo.Rows([5, 5], np.full((2, 400), 5e20))})
    opt.step(grads, grad_scale=1e-3)
    np.testing.assert_allclose(params["b"], 0.999, rtol=1e-6)


@pytest.mark.parametrize("function", [fo.kernels.sgd, fo.reference.sgd])
def test_momentum_takes_a_huge_gradient_until_it_would_overflow(function):
    p, b, g = np.zeros(1, np.float32), np.zeros(1, np.float32), np.float32([3e38])
    function(p, g, b, momentum=0.9)
    with refused(FloatingPointError, "too large", p, b):
        function(p, g, b, momentum=0.9)
    np.testing.assert_allclose(p, -3e35, rtol=1e-6)


@pytest.mark.parametrize("clip", [{"clip_norm": 1.0}, {"clip_value": 1.0}])
def test_clipping_makes_a_huge_gradient_harmless(clip):
    p = np.zeros(1, np.float32)
    fo.Adam(p, lr=1, **clip).step(np.float32([1e30]))
    np.testing.assert_allclose(p, -1, rtol=1e-6)


def test_a_rate_that_would_overflow_the_weights_is_refused():
    p = np.zeros(2, np.float32)
    for lr, g in [(1e30, 1e10), (1e39, 0)]:
        with refused(FloatingPointError, "too large", p):
            fo.SGD(p, lr=lr).step(np.float32([g, g]))
