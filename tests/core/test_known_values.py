"""Results worked out by hand. They hold for the reference too, and so check the checker."""

import numpy as np
import pytest
from array_cases import assert_same_bits
from optimizer_table import each_class, each_precision

import fastoptim as fo
from fastoptim import reference

pytestmark = pytest.mark.parametrize("rules", [fo.kernels, reference], ids=["kernels", "reference"])


def arrays(dtype, *values):
    return [np.full(19, value, dtype) for value in values]


@each_precision
@pytest.mark.parametrize(("eps_mode", "move"), [("outside", -9.901), ("inside", -0.1)])
def test_place_of_epsilon_in_rmsprop(rules, dtype, eps_mode, move):
    p, g, s = arrays(dtype, 0, 1e-5, 0)
    rules.rmsprop(p, g, s, lr=1, alpha=0.99, eps=1e-8, eps_mode=eps_mode)
    np.testing.assert_allclose(p, move, rtol=1e-4)


@each_precision
@pytest.mark.parametrize(
    ("eps_mode", "move"), [("outside", -0.5), ("inside", -1e-4), ("uncorrected", -0.030653)]
)
def test_place_of_epsilon_in_adam(rules, dtype, eps_mode, move):
    p, g, m, v = arrays(dtype, 0, 1e-8, 0, 0)
    rules.adam(p, g, m, v, step=1, lr=1, eps=1e-8, eps_mode=eps_mode)
    np.testing.assert_allclose(p, move, rtol=1e-4)


@each_precision
@pytest.mark.parametrize(
    ("rule", "slots", "gradient", "weight"),
    [
        ("adam", 2, 0, 0.9),
        ("adamw", 2, 0, 0.95),
        ("adamw", 2, 1, 0.85),
        ("lion", 1, 0, 0.95),
        ("lion", 1, -7, 1.05),
        ("sgd", 0, 1, 0.85),
    ],
)
def test_kind_of_weight_decay(rules, dtype, rule, slots, gradient, weight):
    p, g, *state = arrays(dtype, 1, gradient, *[0] * slots)
    getattr(rules, rule)(p, g, *state, step=1, lr=0.1, weight_decay=0.5)
    np.testing.assert_allclose(p, weight, rtol=1e-6)


def test_order_of_the_stages(rules):
    p = np.array([10.0, 10.0])
    options = {"grad_scale": 10, "clip_norm": 5, "clip_value": 3.5, "maximize": True}
    # The gradient becomes (30, 40), (3, 4), (3, 3.5), (-3, -3.5), and with decay (-2, -2.5).
    rules.sgd(p, np.array([3.0, 4.0]), lr=1, weight_decay=0.1, **options)
    np.testing.assert_allclose(p, [12, 12.5], rtol=1e-14)


def test_forms_of_momentum_part_when_the_rate_changes(rules):
    for lr_in_velocity, weight in [(False, -1 - 0.1 * 1.5), (True, -1 - (0.5 + 0.1))]:
        p, g, b = arrays(np.float64, 0, 1, 0)
        for lr in (1, 0.1):
            rules.sgd(p, g, b, lr=lr, momentum=0.5, lr_in_velocity=lr_in_velocity)
        np.testing.assert_allclose(p, weight, rtol=1e-14)


def test_averaged_momentum_approaches_a_constant_gradient(rules):
    p, g, v = arrays(np.float64, 0, 2, 0)
    for _ in range(10):
        rules.momentum(p, g, v, lr=1, beta=0.9)
    np.testing.assert_allclose(v, 2 * (1 - 0.9**10), rtol=1e-14)
    np.testing.assert_allclose(p, -2 * (10 - 9 * (1 - 0.9**10)), rtol=1e-14)


def test_coefficients_are_formed_in_double(rules):
    p, g, m, v = arrays(np.float32, 0, 1, 0, 0)
    rules.adam(p, g, m, v, step=1, lr=1, betas=(0.9, 0.99999))
    np.testing.assert_allclose(v.astype(np.float64), 1 - 0.99999, rtol=1e-7)
    np.testing.assert_allclose(p, -1, rtol=1e-6)


def test_bias_correction_keeps_its_digits_for_a_beta_near_one(rules):
    p, g, m, v = arrays(np.float64, 0, 1, 0, 0)
    for t in range(1, 6):
        rules.adam(p, g, m, v, step=t, lr=1, betas=(1 - 1e-9, 1 - 1e-10), eps=1e-30)
    np.testing.assert_allclose(p, -5, rtol=1e-14)


def test_centered_variance_of_a_steady_gradient_is_clamped(rules, isa):
    g = np.linspace(0.1, 3, 64, dtype=np.float32)
    p, s, mean = np.zeros((3, 64), np.float32)
    for _ in range(2000):
        rules.rmsprop(p, g, s, mean=mean, alpha=0.9, centered=True)
    assert (s < mean * mean).any()
    assert np.isfinite(p).all()


@each_class
@each_precision
def test_zero_gradient_on_fresh_state_moves_nothing(rules, variant, dtype):
    variant = variant.with_options(weight_decay=0.0)
    p, g = arrays(dtype, 3, 0)
    function = getattr(rules, variant.kernel.__name__)
    variant.apply(function, p, g, variant.initial_state(p), step=7)
    assert (p == 3).all()


@each_class
def test_gradient_is_never_written(rules, variant):
    p, g = np.random.default_rng(0).normal(size=(2, 50))
    before = g.copy()
    function = getattr(rules, variant.kernel.__name__)
    everything = {"grad_scale": 3, "clip_norm": 5, "clip_value": 1, "maximize": True}
    if "nesterov" in variant.kernel.__signature__.parameters:
        variant = variant.with_options(nesterov=True)
    for options in ({}, {"weight_decay": 0.1}, everything):
        variant.apply(function, p, g, variant.initial_state(p), step=7, **options)
    assert_same_bits(g, before)


@each_class
def test_zero_dimensional_and_empty_arrays(rules, variant):
    function = getattr(rules, variant.kernel.__name__)
    results = []
    for p, g in [(np.ones(()), 0.5), (np.ones(1), [0.5]), (np.ones((0, 3)), np.ones((0, 3)))]:
        variant.apply(function, p, g, variant.initial_state(p), step=7, clip_norm=0.1)
        results.append(p)
    assert results[0] == results[1][0] < 1
