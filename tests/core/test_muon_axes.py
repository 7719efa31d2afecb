"""Muon's `matrix_axes`: each matrix of a parameter is stepped as if it were a parameter itself."""

import math

import numpy as np
import pytest
from array_cases import assert_same_bits
from observing import refused
from reference_optimizer import assert_close

import fastoptim as fo

# The shape, the axes, and the order of axes that gives a stack of (outputs, inputs) matrices.
CASES = {
    "x @ W": ((5, 12), (1, 0), (1, 0)),
    "convolution": ((8, 3, 2, 2), (0, (1, 2, 3)), (0, 1, 2, 3)),
    "tall convolution": ((40, 3, 2, 2), (0, [1, 2, 3]), (0, 1, 2, 3)),
    "channels last": ((2, 2, 3, 8), (-1, (0, 1, 2)), (3, 0, 1, 2)),
    "experts": ((3, 7, 9), (1, 2), (0, 1, 2)),
    "tall experts": ((2, 3, 9, 7), (-2, -1), (0, 1, 2, 3)),
    "scattered": ((3, 4, 2, 5, 2), ((3, 0), (4, 1)), (2, 3, 0, 4, 1)),
    "several tasks": ((3, 150, 170), (2, 1), (0, 2, 1)),
    "one matrix in the stack": ((1, 6, 4), (1, 2), (0, 1, 2)),
}


@pytest.mark.parametrize(("shape", "axes", "order"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_matrix_moves_as_it_would_alone(shape, axes, order, layout, dtype):
    rng = np.random.default_rng(0)
    sides = [math.prod(shape[axis] for axis in np.ravel(side)) for side in axes]

    def matrices(array):
        return [matrix.copy() for matrix in array.transpose(order).reshape(-1, *sides)]

    p = np.array(rng.normal(size=shape), dtype, order=layout)
    alone, options = matrices(p), {"lr": 0.1, "adjust_lr_fn": "spectral_unclamped"}
    opt = fo.Muon({"p": p}, **options, groups=[fo.Group("p", matrix_axes=axes)])
    twin = fo.Muon(alone, **options)
    for _ in range(3):
        g = rng.normal(size=shape).astype(dtype)
        g[0] *= 100  # In a stack, a shared norm would show.
        opt.step({"p": g})
        twin.step(matrices(g))
    tolerance = 1e-4 if dtype is np.float32 else 1e-10
    np.testing.assert_allclose(matrices(p), alone, rtol=0, atol=tolerance)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("axes", [(0, (1, 2)), (2, 1), ((0, 2), 1)])
def test_narrow_state_follows_float32(state_dtype, axes):
    full, narrow = np.zeros((2, 3, 20, 150), np.float32)
    for p, dtype in ((full, None), (narrow, state_dtype)):
        opt = fo.Muon(p, matrix_axes=axes, state_dtype=dtype)
        for g in np.random.default_rng(0).normal(size=(3, *p.shape)):
            opt.step(g)
    assert np.linalg.norm(narrow - full) < 0.05 * np.linalg.norm(full)


def test_a_stack_has_the_same_bits_on_any_number_of_threads(restore_runtime):
    g = np.random.default_rng(0).normal(size=(3, 150, 170)).astype(np.float32)
    results = np.zeros((2, *g.shape), np.float32)
    for p, threads in zip(results, (1, 3), strict=True):
        fo.set_num_threads(threads)
        fo.Muon(p, matrix_axes=(1, 2)).step(g)
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("axes", "adjust_lr_fn", "adjustment"),
    [(None, None, 1), ((1, 0), None, 2), (None, "spectral_unclamped", 0.5)],
)
def test_the_adjustment_counts_outputs_over_inputs(axes, adjust_lr_fn, adjustment):
    p, g = np.zeros((2, 8)), np.full((2, 8), 0.25)  # Its norm is 1, so scaling keeps it.
    fo.Muon(p, lr=1, ns_steps=0, matrix_axes=axes, adjust_lr_fn=adjust_lr_fn).step(g)
    assert_close(p, -adjustment * g)


@pytest.mark.parametrize(
    "axes", [0, (0,), (0, 1, 2), (0, 0), ((0, 1), 1), (0, ()), (0, 1.0), (0, 99), "01", (0, True)]
)
def test_malformed_axes_are_refused(axes):
    with pytest.raises((TypeError, ValueError), match="matrix_axes"):
        fo.Muon(np.zeros((2, 2)), matrix_axes=axes)


@pytest.mark.parametrize("axes", [(1, 2), (0, -3), (0, -2), ((0, -2), 1)])
def test_a_parameter_that_lacks_an_axis_is_refused_by_name(axes):
    params = {"bias": np.ones(2), "W": np.ones((2, 2))}
    with refused(ValueError, "parameter 'W' does not have the axes that matrix_axes", params):
        fo.Muon(params, matrix_axes=axes).step({k: p + 1 for k, p in params.items()})
