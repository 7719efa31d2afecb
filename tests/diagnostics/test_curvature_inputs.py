"""Curvature with weights and gradient functions as people really write them."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from interrupting import interrupts
from numpy.testing import assert_allclose, assert_array_equal
from observing import run_python, traced_memory

from fastoptim import curvature

CALLS = {
    "hessian_vector": lambda grad, x: curvature.hessian_vector(grad, x, x),
    "extreme_eigenvalues": curvature.extreme_eigenvalues,
    "condition_number": curvature.condition_number,
    "optimal_step": curvature.optimal_step,
    "step_terms": lambda grad, x: curvature.step_terms(grad, x, 0.1),
    "classify": curvature.classify,
    "newton_step": curvature.newton_step,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
@pytest.mark.parametrize("n", [3, 300])
def test_gradient_functions_that_share_memory(call, n):
    x, buffer = np.linspace(1, 2, n), np.empty(n)

    def loads_into_the_weights(w):
        x[...] = w
        return np.sinh(x)

    expected = call(np.sinh, x.copy())
    assert_array_equal(call(lambda w: np.sinh(w, out=buffer), x), expected)
    assert_array_equal(call(lambda w: np.sinh(w, out=w), x), expected)
    assert_array_equal(call(loads_into_the_weights, x), expected)
    assert_array_equal(call(lambda w: w, x), call(np.copy, x))
    assert_array_equal(x, np.linspace(1, 2, n))


@every_call
@pytest.mark.parametrize("failing_call", [0, 1])
def test_weights_survive_a_gradient_function_that_raises(call, failing_call):
    a, b = np.ones(2), np.ones(2)
    x, calls = {"a": a, "b": b}, iter(range(failing_call))

    def grad(w):
        a[...] = w["a"] + 1
        x["b"] = w["b"]
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return w

    with pytest.raises(KeyboardInterrupt):
        call(grad, x)
    assert x["b"] is b
    assert_array_equal([a, b], np.ones((2, 2)))


@every_call
@pytest.mark.parametrize("n", [3, 300])
def test_a_closure_over_the_live_weights_is_refused(call, n):
    x = np.ones(n)
    with pytest.raises(ValueError, match="ignores its argument"):
        call(lambda _: 2 * x, x)
    assert_array_equal(x, np.ones(n))


def test_an_interrupt_never_leaves_the_weights_moved():
    weights = np.ones((30, 2))
    x = list(weights)

    def loads_into_the_weights(w):
        weights[...] = w
        return weights.sum()

    end = list(weights + 1)
    for _ in interrupts(lambda: curvature.loss_along(loads_into_the_weights, x, end, points=2)):
        assert_array_equal(weights, 1)


def test_a_loss_that_closes_over_the_weights_is_refused():
    end = np.ones(2)
    with pytest.raises(ValueError, match="ignores its argument"):
        curvature.loss_along(lambda _: end @ end, np.zeros(2), end)
    assert_array_equal(end, [1, 1])


def test_the_weights_may_also_be_a_constant_of_the_loss():
    x = np.ones(3)
    assert_allclose(curvature.extreme_eigenvalues(lambda w: 2 * (w - x), x), 2)


@pytest.mark.parametrize("n", [3, 300])
def test_a_constant_gradient_gives_zero_curvature_but_not_silently(n):
    with pytest.warns(UserWarning, match="constant"):
        assert curvature.extreme_eigenvalues(np.ones_like, np.ones(n)) == (0, 0)
    with pytest.warns(UserWarning, match="constant"):
        assert curvature.classify(np.ones_like, np.ones(n)) == "not critical"


@every_call
def test_a_random_batch_is_refused(call):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="two different gradients"):
        call(lambda x: x + rng.normal(size=3), np.ones(3))


@pytest.mark.parametrize("n", [3, 300])
def test_a_field_that_is_no_gradient_is_refused(n):
    with pytest.raises(ValueError, match="not symmetric"):
        curvature.extreme_eigenvalues(lambda x: x + np.roll(x, 1) + np.cumsum(x), np.ones(n))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [150, 300, 5000])
@pytest.mark.parametrize(("i", "j"), [(0, 1), (-1, 70), (31, -9)])
def test_one_wrong_entry_is_refused_at_any_size(n, dtype, i, j):
    diagonal = np.linspace(1, 2, n, dtype=dtype)

    def grad(x):
        g = diagonal * x
        g[i] += x[j]
        return g

    with pytest.raises(ValueError, match="not symmetric"):
        curvature.newton_step(grad, np.ones(n, dtype))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("x", [1.0, np.ones(2), [np.ones(3), np.ones(3)], {"W": np.ones((9, 9))}])
def test_a_function_that_returns_the_loss_too_is_told_so(x, order):
    with pytest.raises(TypeError, match=r"^grad_fn returned a loss together with the gradients"):
        curvature.optimal_step(lambda p: (np.float32(1), p)[::order], x)
    with pytest.raises(TypeError, match=r"^loss_fn returned a tuple"):
        curvature.loss_along(lambda p: (1.0, p), x, x)


def test_a_pair_of_gradients_that_begins_with_a_number_is_not_taken_for_a_loss():
    assert curvature.optimal_step(lambda p: p, (np.array(1.0), np.ones(2))) == pytest.approx(1)


@pytest.mark.parametrize(
    "x",
    [
        [1, 2],
        (1.0, 2.0),
        [[1.0], [2.0]],
        np.array([1, 2], np.int8),
        np.array([1, 2], np.float16),
        np.array([1, 2], ">f8"),
        np.array([2.0, 0, 1])[::-2],
        np.broadcast_to([1.0, 2.0], (3, 2)),
        np.asfortranarray([[1.0, 2], [1.5, 1.25]]),
    ],
)
def test_any_array_like(x):
    assert_allclose(curvature.extreme_eigenvalues(lambda w: w**2, x), (2, 4), 1e-4)
    assert_allclose(curvature.newton_step(lambda w: w**2, x), np.array(x) / -2, 1e-4)


@pytest.mark.parametrize("x", [3, 3.0, np.float32(3), np.array(3.0)])
def test_one_number(x):
    step = curvature.newton_step(lambda w: w * w, x)
    assert np.isscalar(step)
    assert_allclose(step, -1.5, 1e-4)


def test_a_tree_keeps_its_structure_and_dtypes():
    Layer = namedtuple("Layer", "W b")
    x = {"layer": Layer(np.ones((2, 3), np.float32), np.full(3, 2.0)), "rest": [np.empty(0), 3.0]}

    def grad(w):
        assert (w["layer"].W.dtype, w["layer"].b.dtype) == (np.float32, np.float64)
        return {"rest": (w["rest"][0], w["rest"][1] ** 2), "layer": [a**2 for a in w["layer"]]}

    product = curvature.hessian_vector(grad, x, x)
    assert product["layer"].W.dtype == np.float32
    assert_allclose(product["layer"].W, np.full((2, 3), 2), 1e-3)
    assert_allclose(product["layer"].b, np.full(3, 8), 1e-3)
    assert_allclose(product["rest"][1], 18, 1e-3)
    assert_allclose(curvature.extreme_eigenvalues(grad, x), (2, 6), 1e-3)


def test_dataclasses_and_namedtuples_match_by_field():
    @dataclass
    class Model:
        points: list
        bias: object = None

    Point, Swapped = namedtuple("Point", "a b"), namedtuple("Swapped", "b a")
    x = Model(points := [Point(1.0, 2.0)])

    def grad(w):
        x.points = w.points
        return {"points": [Swapped(a=3 * x.points[0].a, b=5 * x.points[0].b)]}

    product = curvature.hessian_vector(grad, x, Model([Swapped(a=1, b=10)]))
    assert product == Model([Point(pytest.approx(3), pytest.approx(50))])
    assert x.points is points
    assert curvature.newton_step(lambda w: w, points)[0].b == pytest.approx(-2)


@pytest.mark.parametrize(
    ("grad", "x", "error", "message"),
    [
        (lambda w: {"W": w["W"].T}, {"W": np.ones((2, 3))}, ValueError, r"'W' has shape \(3, 2\)"),
        (lambda w: {}, {"W": np.ones(2)}, ValueError, "'W' is missing"),
        (lambda w: {"W": None}, {"W": np.ones(2)}, TypeError, "'W'.*NoneType"),
        (lambda w: w, {"a": 1.0, "b": np.array([np.nan])}, ValueError, "weight 'b' holds a NaN"),
        (np.log, np.zeros(2), ValueError, "gradient holds a NaN or an inf"),
        (lambda w: w, np.ones(2, complex), TypeError, "real numbers"),
        (lambda w: w, np.ones(0), ValueError, "no weights"),
        (np.sqrt, np.zeros(1), curvature.ConvergenceError, "NaN or infinite"),
    ],
)
def test_bad_input_is_named(grad, x, error, message):
    with pytest.raises(error, match=message):
        curvature.extreme_eigenvalues(grad, x)


def test_bad_numbers_are_named():
    with pytest.raises(ValueError, match="damping"):
        curvature.newton_step(np.sinh, 1.0, -1)
    with pytest.raises(ValueError, match="lr"):
        curvature.step_terms(np.sinh, 1.0, np.nan)
    with pytest.raises(ValueError, match="points"):
        curvature.loss_along(np.cosh, 0.0, 1.0, points=1)
    with pytest.raises(ValueError, match="end weight has shape"):
        curvature.loss_along(np.sum, np.ones(2), np.ones(3))


def test_progress_is_shown_only_on_request(capsys):
    curvature.extreme_eigenvalues(np.sinh, np.ones(2))
    assert capsys.readouterr() == ("", "")
    curvature.extreme_eigenvalues(np.sinh, np.ones(2), progress=True)
    assert "5 gradients" in capsys.readouterr().err


def test_memory_is_linear_in_the_weights():
    diagonal = np.r_[-3, np.ones(100_000), 7]
    with traced_memory() as memory:
        found = curvature.extreme_eigenvalues(lambda x: diagonal * x, np.ones_like(diagonal))
    assert_allclose(found, (-3, 7))
    assert memory.peak < 80 * diagonal.nbytes


def test_without_scipy():
    script = """
import sys
sys.modules["scipy"] = None
from fastoptim import constrained, curvature
print(curvature.classify(lambda x: x, 0.0))
try:
    constrained.least_squares_in_ball([[1]], [1])
except ImportError as error:
    print(error)
"""
    output = run_python(script)
    assert output.startswith("minimum\n")
    assert "pip install scipy" in output
