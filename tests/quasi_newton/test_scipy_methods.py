"""`fastoptim.scipy` beside the methods that it replaces."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from objectives import bowl, rosenbrock
from scipy.optimize import Bounds, OptimizeWarning, minimize, rosen, rosen_der

from benchmarks.workloads.classic_problems import PROBLEMS, evaluations_to_solve, losses_seen
from fastoptim.scipy import bfgs, lbfgs

both = pytest.mark.parametrize(("ours", "theirs"), [(lbfgs, "L-BFGS-B"), (bfgs, "BFGS")])
either = pytest.mark.parametrize("method", [lbfgs, bfgs])
START = [-1.2, 1, 0.3]


def test_classic_problems_take_no_more_evaluations_than_in_scipy():
    options = {"ftol": 1e-15, "gtol": 1e-10}
    counts = [
        evaluations_to_solve(*(losses_seen(p, m, **options) for m in (lbfgs, "L-BFGS-B")))
        for p in PROBLEMS
    ]
    assert sum(ours is None for ours, _ in counts) <= sum(theirs is None for _, theirs in counts)
    assert np.exp(np.mean([np.log(a / b) for a, b in counts if a and b])) < 1.1


@both
@pytest.mark.parametrize(("fun", "jac"), [(rosenbrock, True), (rosen, rosen_der), (rosen, None)])
def test_the_result_has_scipys_fields(ours, theirs, fun, jac):
    calls = []

    def counted(x, factor):
        calls.append(x)
        return fun(x * factor)

    gradient = (lambda x, factor: jac(x)) if callable(jac) else jac
    expected = minimize(counted, START, 1.0, theirs, gradient)
    calls.clear()
    result = minimize(counted, START, 1.0, ours, gradient)
    assert result.keys() == expected.keys()
    assert type(result.hess_inv) is type(expected.hess_inv)
    assert (result.success, result.status, result.nfev) == (True, 0, len(calls))
    assert result.fun == rosen(result.x)
    assert len({id(x) for x in calls}) == len(calls)
    assert_allclose(result.x, 1, atol=1e-4)
    assert_allclose(result.jac, rosen_der(result.x), atol=1e-4)


@either
def test_hess_inv_approaches_the_inverse_hessian(method):
    diagonal = np.array([1.0, 3, 10])
    options = {"gtol": 1e-12} | ({"ftol": 0} if method is lbfgs else {})
    result = minimize(
        lambda x: (x @ (diagonal * x) / 2, diagonal * x), START, (), method, True, options=options
    )
    assert_allclose(result.hess_inv @ np.eye(3), np.diag(1 / diagonal), atol=0.1)


@either
@pytest.mark.parametrize("jac", [rosen_der, None])
@pytest.mark.parametrize(
    "bounds", [[(None, 0.5), (0.3, 0.3), (0, None)], Bounds([-np.inf, 0.3, 0], [0.5, 0.3, np.inf])]
)
def test_bounds_hold_also_for_differences(method, jac, bounds):
    def inside(x):
        assert (x[0] <= 0.5, x[1], x[2] >= 0) == (True, 0.3, True)
        return rosen(x)

    result = minimize(inside, [2, 1, -1], jac=jac, bounds=bounds, method=method)
    assert result.success
    assert_allclose(result.x, [0.5, 0.3, 0.09], atol=1e-5)


@both
def test_callbacks_and_limits(ours, theirs):
    def stops(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    for keywords in {"callback": stops}, {"options": {"maxiter": 3}}:
        found, expected = (
            minimize(rosenbrock, START, (), m, True, **keywords) for m in (ours, theirs)
        )
        assert (found.status, found.success) == (expected.status, False)
    result = minimize(rosenbrock, START, (), ours, True, callback=(points := []).append)
    assert len(points) == result.nit
    assert_allclose(points[-1], result.x, rtol=0)


def test_maxfun_is_kept_and_the_loss_is_that_of_x():
    for jac, limit in (rosen_der, 7), (None, 22):
        result = minimize(rosen, START, (), lbfgs, jac, options={"maxfun": limit})
        assert (result.status, result.fun) == (1, rosen(result.x))
        assert limit - 4 < result.nfev <= limit


@either
def test_default_tolerances_suit_a_small_loss_and_given_ones_are_absolute(method):
    def small(x):
        return 1e-12 * rosen(x), 1e-12 * rosen_der(x)

    assert_allclose(minimize(small, START, (), method, True).x, 1, atol=1e-3)
    assert minimize(small, START, (), method, True, tol=1e-6).nit == 0


def test_the_options_of_bfgs():
    function = bowl(11)
    hessian = np.array([function(function.centre + e)[1] for e in np.eye(11)])
    options = {"hess_inv0": np.linalg.inv(hessian), "return_all": True, "norm": 2}
    result = minimize(function, np.zeros(11), (), bfgs, True, options=options)
    assert_allclose(result.allvecs, [np.zeros(11), function.centre])
    assert_allclose(result.hess_inv, options["hess_inv0"], atol=1e-12)
    loose = minimize(rosenbrock, START, (), bfgs, True, options={"xrtol": 0.1, "c2": 0.5})
    assert "xrtol" in loose.message


@either
def test_a_nan_start_fails_and_what_is_not_used_is_reported(method):
    assert not minimize(lambda x: (np.nan, x), START, (), method, True).success
    with pytest.warns(OptimizeWarning, match="Unknown solver options: speed"):
        minimize(rosenbrock, START, (), method, True, options={"speed": 1})
    with pytest.raises(ValueError, match="constraints"):
        minimize(rosen, START, method=method, constraints={"type": "eq", "fun": sum})
    with pytest.raises(ValueError, match="bounds"):
        minimize(rosen, START, method=method, bounds=[(0, 1)] * 2)
