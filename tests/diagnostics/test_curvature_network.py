"""Curvature on the demo's ReLU network, against derivatives taken without differences."""

import re
import runpy
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from observing import ROOT
from scipy.sparse.linalg import LinearOperator
from scipy.special import softmax

from fastoptim import curvature


@pytest.fixture(scope="module")
def demo():
    return runpy.run_path(str(ROOT / "examples/digits.py"))


def flat(layers):
    return np.concatenate([a.ravel() for layer in layers for a in (layer["W"], layer["b"])])


def problem(demo, layers, rows):
    """The demo's gradient function, and its exact Hessian, by a complex step of backprop."""
    x, y = demo["x_train"][:rows].astype(layers[0]["W"].dtype), demo["y_train"][:rows]
    point = flat(layers).astype(float)
    ends = np.cumsum([a.size for layer in layers for a in (layer["W"], layer["b"])])

    def product(v):
        parts = np.split(point + 1e-30j * v, ends[:-1])
        matrices = [w.reshape(-1, len(b)) for w, b in zip(parts[::2], parts[1::2], strict=True)]
        inputs = [x]
        for matrix, bias in zip(matrices, parts[1::2], strict=True):
            z = inputs[-1] @ matrix + bias
            inputs.append(z * (z.real > 0))
        delta, grads = (np.exp(z) / np.exp(z).sum(1, keepdims=True) - np.eye(10)[y]) / rows, []
        for matrix, h in zip(matrices[::-1], inputs[-2::-1], strict=True):
            grads.insert(0, {"W": (h.T @ delta).imag, "b": delta.sum(0).imag})
            delta = delta @ matrix.T * (h.real > 0)
        return flat(grads) * 1e30

    hessian = LinearOperator((point.size,) * 2, product, dtype=float)
    return lambda layers: demo["gradients"](layers, x, y), hessian


def test_a_million_float32_weights(demo):
    layers = demo["initial_layers"](np.random.default_rng(0))
    before = flat(layers)
    assert before.size > 1e6
    grad, hessian = problem(demo, layers, rows=8)
    g = flat(grad(layers)).astype(float)
    exact = hessian @ g
    product = flat(curvature.hessian_vector(grad, layers, grad(layers)))
    assert np.linalg.norm(product - exact) < 1e-2 * np.linalg.norm(exact)
    assert_allclose(curvature.optimal_step(grad, layers), g @ g / (g @ exact), 1e-2)
    with pytest.raises(curvature.ConvergenceError, match="no convergence"):
        curvature.extreme_eigenvalues(grad, layers, max_products=1)
    assert np.array_equal(flat(layers), before)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-4), (np.float32, 3e-2)])
def test_a_narrow_copy_against_its_dense_hessian(demo, dtype, rtol):
    rng = np.random.default_rng(0)
    layers = [
        {"W": rng.normal(0, 0.3, shape).astype(dtype), "b": np.full(shape[1], 0.1, dtype)}
        for shape in pairwise((64, 6, 6, 10))
    ]
    grad, hessian = problem(demo, layers, rows=64)
    identity = np.eye(hessian.shape[0])
    dense, g = np.array([hessian @ unit for unit in identity]), flat(grad(layers))
    expected = np.linalg.eigvalsh(dense)[[0, -1]]
    assert_allclose(curvature.extreme_eigenvalues(grad, layers), expected, rtol)
    for found, exact in (
        (curvature.hessian_vector(grad, layers, grad(layers)), dense @ g),
        (curvature.newton_step(grad, layers, 3), -np.linalg.solve(dense + 3 * identity, g)),
    ):
        assert np.linalg.norm(flat(found) - exact) < rtol * np.linalg.norm(exact)
    assert curvature.classify(grad, layers) == "not critical"
    # Blank pixels make the Hessian singular.
    with pytest.raises(curvature.ConvergenceError):
        curvature.condition_number(grad, layers, max_products=1000)


@pytest.mark.parametrize(("widths", "seed"), [((8, 10, 3), 0), ((30, 40, 5), 1)])
def test_a_well_conditioned_system_is_not_called_singular(widths, seed):
    """In float32, 2,000 rows put kinks within the shortest step that rounding allows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2000, widths[0])).astype(np.float32)
    hot = np.eye(widths[2], dtype=np.float32)[rng.integers(widths[2], size=2000)]
    shapes = widths[:2], widths[1], widths[1:], widths[2]
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]

    def grad(p):
        hidden = np.maximum(x @ p[0] + p[1], 0)
        delta = (softmax(hidden @ p[2] + p[3], axis=1) - hot) / 2000
        back = delta @ p[2].T * (hidden > 0)
        return [x.T @ back, back.sum(0), hidden.T @ delta, delta.sum(0)]

    damping = widths[2] / 4 - 0.2  # The condition number is below 10.
    exact = curvature.newton_step(grad, [w.astype(float) for w in weights], damping)
    try:
        step = curvature.newton_step(grad, weights, damping)
    except curvature.ConvergenceError as error:  # Which of the two depends on BLAS's rounding.
        assert re.match("the noise in the gradients hides the step.*float64", str(error))  # noqa: PT017
    else:
        step, exact = (np.concatenate(arrays, axis=None) for arrays in (step, exact))
        assert abs(step - exact).max() < 0.02 * abs(exact).max()
