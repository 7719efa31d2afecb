"""Each rule, option, precision and instruction set against the reference."""

import inspect

import numpy as np
import pytest
from array_cases import seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from optimizer_table import (
    each_elementwise_class,
    each_elementwise_variant,
    each_precision,
    each_variant,
)
from reference_optimizer import ReferenceOptimizer, ReferenceParameter

import fastoptim as fo
from fastoptim._core import runtime

pytestmark = pytest.mark.usefixtures("restore_runtime")

ISAS = fo.info()["available_isas"]
ULP_BOUND = {np.float32: 10, np.float64: 1e-12 / np.finfo(np.float64).eps}

DISTRIBUTIONS = {
    "uniform": lambda rng, n: rng.uniform(-1, 1, n),
    "lognormal": lambda rng, n: rng.lognormal(0, 3, n) * rng.choice([-1, 1], n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
}


def stepped(variant, function, inputs, options):
    g, p, *state = (array.copy() for array in inputs)
    variant.apply(function, p, g, state, **options)
    return np.array([p, *state])


def worst_error(variant, inputs, **options):
    """The largest error of one step's weights and state, in ULPs of the inputs' dtype.

    Where terms cancel, no arithmetic is accurate in ULPs of the small result. So the unit is the
    result's ULP or, if larger, the change that one ULP in one of the inputs makes to it.
    """
    dtype = inputs[0].dtype
    wide = [array.astype(np.float64) for array in inputs]
    exact = stepped(variant, variant.reference, wide, options)
    unit = np.spacing(np.abs(exact).astype(dtype)).astype(np.float64)
    for i, array in enumerate(inputs):
        nudged = [*wide[:i], wide[i] + np.where(array, np.spacing(array), 0), *wide[i + 1 :]]
        unit = np.maximum(unit, abs(stepped(variant, variant.reference, nudged, options) - exact))
    errors = []
    for isa in ISAS:
        runtime.set_isa(isa)
        errors.append(abs(stepped(variant, variant.kernel, inputs, options) - exact) / unit)
    return np.max(errors)


def inputs_at(variant, step, draw, dtype):
    """A gradient, weights, and the state that up to three earlier gradients have left."""
    p = draw()
    state = variant.initial_state(p)
    for t in range(1, min(step, 4)):
        variant.apply(variant.reference, draw(), draw(), state, step=t)
    return [array.astype(dtype) for array in (draw(), p, *state)]


def worst_error_on(variant, distribution, dtype, size):
    rng = np.random.default_rng(0)
    return np.max(
        [
            worst_error(
                variant,
                inputs_at(variant, step, lambda: distribution(rng, size), dtype),
                step=step,
                lr=0.3,
            )
            for step in (1, 7, 1000, 10**9)
        ]
    )


@each_elementwise_variant
@each_precision
def test_one_step_is_within_the_stated_bound(variant, dtype):
    for name, distribution in DISTRIBUTIONS.items():
        assert worst_error_on(variant, distribution, dtype, size=531) <= ULP_BOUND[dtype], name


@each_variant
def test_class_follows_the_reference_for_ten_steps(variant, isa):
    rng = np.random.default_rng(1)
    params = {"wide": rng.normal(size=37), "single": rng.normal(size=37).astype(np.float32)}
    opt = variant.build(params, lr=0.01)
    model = ReferenceOptimizer({k: ReferenceParameter(variant, p, 0.01) for k, p in params.items()})
    for _ in range(10):
        grads = {name: rng.normal(size=37).astype(p.dtype) for name, p in params.items()}
        opt.step(grads)
        model.step(grads)
    model.assert_matches(opt, params)


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


def or_zero(values):
    return values | st.just(0.0)


rates = or_zero(st.floats(0.01, 0.9) | powers_of_ten(-3, -1).map(lambda gap: 1 - gap))
HYPERPARAMETERS = {
    "lr": or_zero(powers_of_ten(-6, 1)),
    "eps": powers_of_ten(-16, 0),
    "weight_decay": or_zero(powers_of_ten(-4, -1.5)),
    "alpha": st.floats(0.1, 0.9999),  # Near 0, a centered variance is all rounding error.
    "beta": rates,
    "betas": st.tuples(rates, rates),
    "rho": rates,
    "momentum": st.floats(0.01, 1),
    "dampening": st.floats(0, 1),
    "lr_decay": or_zero(powers_of_ten(-6, 1)),
    "momentum_decay": or_zero(powers_of_ten(-6, 1)),
}
SHARED = {
    "grad_scale": st.sampled_from([1.0, -0.5, 1 / 3, 1024.0]),
    "clip_norm": st.none() | powers_of_ten(-2, 2),
    "clip_value": st.none() | powers_of_ten(-1, 1),
    "maximize": st.booleans(),
    "nonfinite": st.sampled_from(["raise", "skip", "propagate"]),
}


@each_elementwise_class
@settings(max_examples=25)
@given(data=st.data(), step=st.integers(1, 12) | st.integers(1, 2**40), seed=seeds)
def test_any_hyperparameters_agree_in_float64(variant, data, step, seed):
    accepted = inspect.signature(variant.cls).parameters
    own = data.draw(
        st.fixed_dictionaries({k: s for k, s in HYPERPARAMETERS.items() if k in accepted})
    )
    variant, rng = variant.with_options(**own), np.random.default_rng(seed)
    inputs = inputs_at(variant, step, lambda: rng.normal(size=21), np.float64)
    shared = data.draw(st.fixed_dictionaries(SHARED))
    assert worst_error(variant, inputs, step=step, **shared) <= ULP_BOUND[np.float64]
