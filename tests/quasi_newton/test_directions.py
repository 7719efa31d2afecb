"""The steps are those of the NumPy reference, with the same bits on any threads and CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from objectives import Recorded, bowl, rosenbrock

import fastoptim as fo
from fastoptim._core import runtime


def iterates(opt, function, count):
    """The points and the gradients of a run, and the first trial from each point, in float64."""
    closure, points, trials = Recorded(function, opt.params), [], []
    for _ in range(count):
        closure.points.clear()
        opt.step(closure)
        points.append(closure.points[0])
        trials.append(closure.points[1])
    return [np.array(a, float) for a in (points, [function(x)[1] for x in points], trials)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize(("size", "history"), [(13, 1), (37, 6), (5003, 9)])
def test_lbfgs_tries_the_two_loop_direction(isa, size, history, dtype, tolerance):
    opt = fo.LBFGS(np.zeros(size, dtype), history=history)
    x, g, trials = iterates(opt, bowl(size, 1e3, dtype), 14)
    assert_allclose(trials[0] - x[0], -g[0] / np.linalg.norm(g[0]), 0, tolerance)
    for k in range(1, len(x)):
        s, y = (np.diff(a[: k + 1], axis=0)[-history:] for a in (x, g))
        expected = fo.reference.lbfgs_direction(g[k], s, y)
        assert_allclose(trials[k] - x[k], expected, 0, tolerance * abs(expected).max())


def test_with_bounds_the_direction_is_that_of_the_free_weights(isa):
    size, function = 700, bowl(700)
    fixed = np.arange(size) % 3 == 0
    bounds = np.where(fixed, 0, -np.inf), np.where(fixed, 0, np.inf)
    x, g, trials = iterates(fo.LBFGS(np.zeros(size), history=4, bounds=bounds), function, 9)
    assert not trials[:, fixed].any()
    for k in range(1, len(x)):
        s, y = (np.diff(a[: k + 1, ~fixed], axis=0)[-4:] for a in (x, g))
        expected = fo.reference.lbfgs_direction(g[k, ~fixed], s, y)
        assert_allclose((trials[k] - x[k])[~fixed], expected, 0, 1e-12)


@pytest.mark.parametrize("self_scaling", [True, False])
@pytest.mark.parametrize("size", [3, 16, 301])
def test_bfgs_tries_the_direction_of_the_whole_matrix(isa, size, self_scaling):
    opt = fo.BFGS(np.linspace(-1, 0.5, size), self_scaling=self_scaling)
    x, g, trials = iterates(opt, rosenbrock, 10)
    s, y = np.diff(x, axis=0), np.diff(g, axis=0)
    h = np.eye(size) * (s[0] @ y[0]) / (y[0] @ y[0])
    for k in range(1, len(x)):
        h = fo.reference.bfgs_update(h, s[k - 1], y[k - 1], self_scaling=self_scaling and k > 1)
        assert_allclose(trials[k] - x[k], -h @ g[k], 0, 1e-11 * abs(h @ g[k]).max())


def test_the_two_references_agree_and_meet_the_secant_equation():
    rng = np.random.default_rng(0)
    s, g = rng.standard_normal((4, 7)), rng.standard_normal(7)
    y = s * np.arange(1, 8)
    h = np.eye(7) * (s[-1] @ y[-1]) / (y[-1] @ y[-1])
    for pair in zip(s, y, strict=True):
        h = fo.reference.bfgs_update(h, *pair, self_scaling=False)
    assert_allclose(h @ y[-1], s[-1], 1e-12)
    assert_allclose(fo.reference.lbfgs_direction(g, s, y), -h @ g, 1e-12)


@pytest.mark.parametrize("bounds", [None, (-0.5, 0.7)])
@pytest.mark.parametrize(
    ("cls", "size", "dtype"),
    [(fo.LBFGS, 70_001, np.float32), (fo.LBFGS, 40_003, np.float64), (fo.BFGS, 603, np.float64)],
)
def test_threads_and_instruction_sets_change_no_bit(restore_runtime, cls, size, dtype, bounds):
    results, function = [], bowl(size, dtype=dtype)
    for isa, threads in [*((isa, 1) for isa in runtime.ISAS), (runtime.ISAS[-1], 3)]:
        runtime.set_isa(isa)
        fo.set_num_threads(threads)
        results.append(x := np.zeros(size, dtype))
        assert cls(x, bounds=bounds).minimize(lambda x=x: function(x), 8).steps == 8
        assert_array_equal(x, results[0])
