"""However a run ends, the weights are the best accepted, and the result says why it ended."""

import numpy as np
import pytest
from interrupting import interrupts
from numpy.testing import assert_allclose, assert_array_equal
from objectives import Recorded, bowl, rosenbrock

import fastoptim as fo

pytestmark = pytest.mark.parametrize("cls", [fo.LBFGS, fo.BFGS])


def run(cls, function, start, *arguments, bounds=None, **options):
    """Also checks what holds for every run of a function without noise."""
    closure = Recorded(function, x := np.array(start))
    result = cls(x, bounds=bounds).minimize(closure, *arguments, **options)
    assert result.evaluations == len(closure.losses)
    assert result.loss == closure()[0] <= closure.losses[0]
    assert np.isfinite(closure.points).all()
    return x, result, closure


@pytest.mark.parametrize("start", [[-1.2, 1.0], [30.0, -40.0, 5.0], [1e-8] * 20])
def test_it_finds_the_minimum(cls, start):
    x, result, _ = run(cls, rosenbrock, start)
    assert result.converged
    assert_allclose(x, 1, atol=1e-6)


@pytest.mark.parametrize(("dtype", "power"), [(float, 700), (float, 40), (np.float32, 80)])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_scale_of_the_loss_changes_no_step(cls, dtype, power, sign):
    def scaled(x):
        return tuple(part * dtype(2.0 ** (sign * power)) for part in rosenbrock(x))

    plain, found = (run(cls, f, np.array([-1.2, 1], dtype), 30) for f in (rosenbrock, scaled))
    assert_array_equal(found[2].points, plain[2].points)
    assert_allclose(run(cls, scaled, np.array([-1.2, 1], dtype))[0], 1, atol=1e-4)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_weights_may_have_any_scale(cls, unit):
    def scaled(x):
        loss, gradient = rosenbrock(x / unit)
        return loss, gradient / unit

    x, result, _ = run(cls, scaled, [-1.2 * unit, unit])
    assert result.converged
    assert result.evaluations < 120
    assert_allclose(x / unit, 1, atol=1e-6)


def test_a_steep_start_is_not_taken_for_convergence(cls):
    x, result, _ = run(cls, lambda x: (np.cosh(x).sum(), np.sinh(x)), [60.0, -3.0])
    assert result.converged
    assert_allclose(x, 0, atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("in_gradient", [False, True])
def test_a_trial_that_is_not_finite_shortens_the_step(cls, bad, in_gradient):
    def barrier(x):
        if (x <= 0).any():
            return (-1.0, np.full(3, bad)) if in_gradient else (bad, None)
        return np.sum(1e3 * x - np.log(x)), 1e3 - 1 / x

    x, result, closure = run(cls, barrier, [0.1, 0.002, 0.3])
    assert np.min(closure.points) < 0
    assert result.converged
    assert_allclose(x, 1e-3, rtol=1e-4)


def test_a_wall_of_nan_is_named(cls):
    x, result, _ = run(cls, lambda x: (np.sqrt(x[0]) * 0 + x[0], np.ones(1)), [1.0])
    assert 0 <= x[0] < 1e-6
    assert not result.converged
    assert "NaN or infinite" in result.reason


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loss_without_a_minimum_leaves_finite_weights(cls, dtype):
    _, result, _ = run(cls, lambda x: (-x @ x, -2 * x), np.ones(2, dtype), 100)
    assert result.loss < -1e30
    assert not result.converged


@pytest.mark.parametrize("returned", [(np.nan, np.ones(2)), (1.0, np.array([0, np.inf]))])
def test_a_bad_start_raises_and_changes_nothing(cls, returned):
    opt = cls(x := np.array([-1.2, 1]))
    with pytest.raises(FloatingPointError, match="at the start"):
        opt.step(lambda: returned)
    assert_array_equal(x, [-1.2, 1])
    assert opt.minimize(lambda: rosenbrock(x)).converged


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float32_loss_stops_at_its_noise(cls, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((200, 30), np.float32), rng.standard_normal(200, np.float32)

    def squares(x):
        residual = a @ x.astype(np.float32) - b
        return residual @ residual, 2 * residual @ a

    x, result, _ = run(cls, squares, np.zeros(30, dtype), tolerance=0)
    assert result.converged
    assert "noise" in result.reason
    assert result.evaluations < 100
    assert_allclose(x, np.linalg.lstsq(a, b, rcond=None)[0], atol=2e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_loss_ends_near_the_minimum(cls, seed):
    rng, function, x = np.random.default_rng(seed), bowl(20), np.zeros(20)

    def noisy():
        loss, gradient = function(x)
        return loss + 1e-4 * rng.standard_normal(), gradient + 1e-4 * rng.standard_normal(20)

    assert cls(x).minimize(noisy).evaluations < 400
    assert function(x)[0] < 1.01


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wrong_gradient_is_not_convergence(cls, dtype):
    x, result, _ = run(cls, lambda x: (x @ x, -2 * x), np.array([1, 2], dtype))
    assert_array_equal(x, [1, 2])
    assert not result.converged
    assert "gradient is wrong" in result.reason


def test_a_bracket_that_collapses_on_a_kink_ends_the_run(cls):
    x, result, _ = run(cls, lambda x: (abs(x - 0.3).sum(), np.copysign(1, x - 0.3)), [2.0])
    assert_allclose(x, 0.3, atol=1e-6)
    assert result.steps < 100


def test_a_stationary_start_costs_one_evaluation_and_spoils_no_later_call(cls):
    opt = cls(x := np.ones(3))
    assert opt.minimize(lambda: rosenbrock(x))[:4] == (0, 0, 1, True)
    x[:] = 0
    assert opt.minimize(lambda: rosenbrock(x), tolerance=0).converged
    function = bowl(3)
    assert opt.minimize(lambda: function(x)).converged
    assert_allclose(x, function.centre, atol=1e-6)


def test_running_out_of_evaluations_leaves_a_point_of_the_unbroken_run(cls):
    x, path = np.array([-1.2, 1.0]), [[-1.2, 1.0]]
    cls(x).minimize(lambda: rosenbrock(x), callback=lambda _: path.append(x.tolist()))
    for limit in range(1, 30):
        x, result, _ = run(cls, rosenbrock, [-1.2, 1.0], max_evaluations=limit)
        assert (result.evaluations, result.converged) == (limit, False)
        assert "evaluations" in result.reason
        assert x.tolist() == path[result.steps]


def test_an_exception_leaves_the_best_point_and_the_run_goes_on_as_before(cls):
    expected, whole, _ = run(cls, rosenbrock, [-1.2, 1.0, 0.0])
    opt, calls = cls(x := np.array([-1.2, 1.0, 0.0])), []

    def failing():
        calls.append(None)
        if len(calls) % 9 == 0:
            raise OSError
        return rosenbrock(x)

    accepted = [rosenbrock(x)[0]]
    while opt.step_count < whole.steps:
        try:
            opt.minimize(failing, callback=lambda result: accepted.append(result.loss))
        except OSError:
            assert rosenbrock(x)[0] == accepted[-1]
    assert_array_equal(x, expected)


def test_ctrl_c_leaves_whole_weights_that_were_accepted(cls):
    flat = np.full(40, -1.0)
    opt = cls(list(flat.reshape(20, 2)))

    def closure():
        loss, gradient = rosenbrock(flat)
        return loss, list(gradient.reshape(20, 2))

    path = [flat.copy()]
    opt.minimize(closure, 25, callback=lambda _: path.append(flat.copy()))
    flat[:] = -1
    start = cls(opt.params).state_dict()

    def restart_and_run():
        opt.load_state_dict(start)
        flat[:] = -1
        opt.minimize(closure, 25)

    for _ in interrupts(restart_and_run, 25):
        assert any(np.array_equal(flat, point) for point in path)


def test_the_callback_sees_each_step_and_may_stop_the_run(cls):
    def raises(result):
        raise StopIteration

    assert run(cls, rosenbrock, [-1.2, 1.0], callback=raises)[1].steps == 1
    _, result, _ = run(cls, rosenbrock, [-1.2, 1.0], callback=lambda r: np.less(r.loss, 1))
    assert 0.1 < result.loss < 1
    assert (result.converged, result.reason) == (False, "the callback stopped the run")


def test_edits_in_a_callback_and_between_steps_are_kept(cls):
    opt, closure = cls(x := np.array([-1.2, 1.0])), Recorded(rosenbrock, x)
    result = opt.minimize(closure, 3, callback=lambda r: r.steps == 3 and x.fill(0.5))
    assert (result.loss, *x) == (rosenbrock(x)[0], 0.5, 0.5)
    x[:] = 1
    assert (opt.step(closure), *x) == (0, 1, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(4))
def test_bounds_hold_at_every_evaluation_and_the_end_is_optimal(cls, dtype, seed):
    rng, function = np.random.default_rng(seed), bowl(60, dtype=dtype)
    lower = rng.choice([-np.inf, -0.3, 0, 0.1], 60)
    upper = rng.choice([np.inf, 0.1, 0.7], 60)
    upper[lower == upper] = np.inf
    closure = Recorded(function, x := rng.standard_normal(60).astype(dtype))
    assert cls(x, bounds=(lower, upper)).minimize(closure).converged
    assert ((lower <= closure.points) & (closure.points <= upper)).all()
    assert_allclose(
        np.clip(x - function(x)[1], lower, upper), x, atol=0.02 if dtype is np.float32 else 1e-4
    )


@pytest.mark.parametrize("width", [1e-2, 1e-6])
def test_a_box_narrower_than_the_first_step_does_not_hide_the_curvature(cls, width):
    curvatures, centre = np.array([1.0, 1e3, 3.0]), width * np.array([2, 0.02, -2])

    def function(x):
        return curvatures @ (x - centre) ** 2 / 2, curvatures * (x - centre)

    x, result, _ = run(cls, function, np.zeros(3), bounds=(-width, width))
    assert result.converged
    assert result.evaluations < 40
    assert_allclose(x / width, [1, 0.02, -1], atol=1e-6)


def test_a_linear_loss_ends_exactly_in_its_corner(cls):
    slopes = np.geomspace(1e-3, 1, 50) * (-1) ** np.arange(50)
    x, result, _ = run(cls, lambda x: (slopes @ x, slopes), np.zeros(50), bounds=(-0.7, 1e3 / 3))
    assert_array_equal(x, np.where(slopes > 0, -0.7, 1e3 / 3))
    assert result.converged
    assert result.evaluations < 60


def test_the_smallest_positive_bound_keeps_zero_out(cls):
    bounds = np.nextafter(0, 1), None
    assert np.min(run(cls, lambda x: (x.sum(), x * 0 + 1), [1.0, 2.0], bounds=bounds)[2].points) > 0
