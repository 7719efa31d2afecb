"""Sums that leave the arithmetic's range, though every term is in it."""

import numpy as np
import pytest
from array_cases import bfloat16, widened
from observing import refused
from optimizer_table import each_precision

import fastoptim as fo

each_relative_rule = pytest.mark.parametrize("rule", [fo.LAMB, fo.Adafactor])
each_shape = pytest.mark.parametrize("shape", [(2100,), (30, 70)], ids=str)


def normal(shape, count):
    return np.random.default_rng(0).normal(size=(count, *shape))


@each_relative_rule
@each_shape
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_infinite_weights_stay_and_count_as_zero_in_the_norm(rule, shape, dtype, weight_decay):
    start, g = normal(shape, 2)
    masked = np.arange(start.size).reshape(shape) % 9 == 0
    p, twin = (np.where(masked, fill, start).astype(dtype, order="F") for fill in (-np.inf, 0))
    for weights in (p, twin):
        rule(weights, lr=0.1, weight_decay=weight_decay).step(np.where(masked, 0, g))
    expected = np.where(masked, -np.inf, widened(twin))
    np.testing.assert_allclose(widened(p), expected, 0.01 if dtype is bfloat16 else 1e-5, 1e-6)


@pytest.mark.parametrize(("name", "slots"), [("lamb", 2), ("adafactor", 1)])
def test_reference_treats_infinite_weights_alike(name, slots):
    p, q = np.array([[1, -np.inf, 2]] * 2)
    for module, weights in ((fo.kernels, p), (fo.reference, q)):
        getattr(module, name)(weights, np.ones(3), *np.zeros((slots, 3)), step=1, weight_decay=0.1)
    np.testing.assert_allclose(p, q, equal_nan=False)


@each_shape
@each_precision
@pytest.mark.parametrize("power", [-0.7, 0.7])
@pytest.mark.parametrize(("rule", "options"), [(fo.LAMB, {}), (fo.Adafactor, {"eps": (None, 0)})])
def test_step_is_relative_to_weights_of_any_size(rule, options, shape, dtype, power):
    start, g = normal(shape, 2).astype(dtype)
    size = np.ldexp(dtype(1), int(power * np.finfo(dtype).maxexp))
    p, twin = start * size, start.copy()
    for weights in (p, twin):
        rule(weights, lr=0.1, **options).step(g)
    np.testing.assert_allclose(p / size, twin, 1e-5, 1e-6)


@each_precision
def test_lamb_decays_huge_weights(dtype):
    size = np.finfo(dtype).max ** 0.7
    p = np.full(50, size, dtype)
    fo.LAMB(p, lr=0.1, weight_decay=0.1).step(np.ones(50))
    np.testing.assert_allclose(p, 0.9 * size, 1e-5)


@each_precision
def test_lamb_keeps_its_step_length_while_the_momentum_fades(dtype):
    """The squares of the move underflow long before the move does, and the smallest first."""
    p, g = normal((500,), 2).astype(dtype)
    opt = fo.LAMB(p, lr=0.01, betas=(0.5, 0.999))
    opt.step(g)
    for _ in range(int(0.7 * np.finfo(dtype).maxexp)):
        before = p.copy()
        opt.step(np.zeros_like(p))
        assert np.linalg.norm(p - before) / np.linalg.norm(before) == pytest.approx(0.01, 1e-3)
    for _ in range(int(0.4 * np.finfo(dtype).maxexp)):
        before = p.copy()
        opt.step(np.zeros_like(p))
        assert np.linalg.norm(p - before) / np.linalg.norm(before) < 0.0101


@pytest.mark.parametrize(("dtype", "g"), [(np.float32, 0), (np.float64, 0), (np.float64, 1e-170)])
def test_muon_stays_finite_with_a_tiny_eps(dtype, g):
    p = np.ones((3, 5), dtype)
    fo.Muon(p, eps=1e-200, weight_decay=0).step(np.full(p.shape, g))
    np.testing.assert_allclose(p, 1, atol=2e-3)


@pytest.mark.parametrize(("factor", "dense"), [(1, np.float64(1e60)), (1e19, np.float32(3e38))])
def test_outer_plus_a_term_that_overflows_before_the_scale_is_refused(factor, dense):
    p = np.zeros((4, 4), np.float32)
    opt, x = fo.SGD(p), np.full(4, 0.7 * factor, np.float32)
    with refused(FloatingPointError, "too large", opt, p):
        opt.step(fo.Outer(x, x) + np.full(p.shape, dense), grad_scale=1e-60)


@each_precision
def test_nonfinite_factor_is_refused_at_a_scale_of_zero(dtype):
    p = np.zeros((40, 40), dtype)
    opt, x = fo.SGD(p), np.full(40, np.nan, dtype)
    with refused(FloatingPointError, "NaN", opt, p):
        opt.step(fo.Outer(x, x), grad_scale=0)
