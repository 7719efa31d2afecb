"""Curvature against closed forms, dense Hessians and scipy.optimize."""

import contextlib
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimizer_table import each_precision
from scipy.optimize import minimize, rosen, rosen_der, rosen_hess, rosen_hess_prod
from scipy.special import expit

from fastoptim import curvature
from fastoptim.curvature import ConvergenceError

MANY = 250
NO_COLUMNS = {"max_products": 700}  # Too few for MANY weights to be measured by columns.
both_solvers = pytest.mark.parametrize("n", [6, MANY])


def quadratic(eigenvalues, dtype=np.float64):
    """A rotated quadratic's Hessian, gradient function and critical point."""
    rng = np.random.default_rng(0)
    q, _ = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))
    hessian = (q * eigenvalues @ q.T).astype(dtype)
    centre = rng.normal(size=len(q)).astype(dtype)
    return hessian, lambda x: hessian @ (x - centre), centre


def assert_close_in_norm(found, expected, rtol):
    assert np.linalg.norm(found - expected) <= rtol * np.linalg.norm(expected)


@each_precision
@pytest.mark.parametrize("n", [1, 2, 3, 40, MANY])
def test_everything_on_a_quadratic(n, dtype):
    eigenvalues = np.linspace(2, 50, n)
    hessian, grad, centre = quadratic(eigenvalues, dtype)
    x, v = np.random.default_rng(1).normal(size=(2, n)).astype(dtype)
    g, rtol = grad(x), 1e-3 if dtype is np.float32 else 1e-6
    product, step = curvature.hessian_vector(grad, x, v), curvature.newton_step(grad, x)
    assert product.dtype == step.dtype == dtype
    assert_close_in_norm(product, hessian @ v, rtol)
    assert_close_in_norm(step, centre - x, max(rtol, 5e-6))
    damped = -np.linalg.solve(hessian + 3 * np.eye(n), g)
    assert_close_in_norm(curvature.newton_step(grad, x, 3), damped, max(rtol, 5e-6))
    assert_allclose(curvature.extreme_eigenvalues(grad, x), eigenvalues[[0, -1]], 10 * rtol)
    assert_allclose(curvature.condition_number(grad, x), eigenvalues[-1] / 2, 10 * rtol)
    assert_allclose(curvature.optimal_step(grad, x), g @ g / (g @ hessian @ g), rtol)
    assert_allclose(curvature.step_terms(grad, x, 0.1), (g @ g / 10, g @ hessian @ g / 200), rtol)
    assert curvature.classify(grad, x) == "not critical"
    assert curvature.classify(grad, centre) == "minimum"


@each_precision
@pytest.mark.parametrize("n", [2, 10, MANY])
def test_rosenbrock_agrees_with_scipys_hessian(n, dtype):
    x, v = np.random.default_rng(n).uniform(-1.5, 1.5, (2, n)).astype(dtype)
    exact, rtol = x.astype(float), 2e-3 if dtype is np.float32 else 1e-5
    hessian = rosen_hess(exact)
    values = np.linalg.eigvalsh(hessian)
    assert_close_in_norm(curvature.hessian_vector(rosen_der, x, v), rosen_hess_prod(exact, v), rtol)
    assert_allclose(curvature.extreme_eigenvalues(rosen_der, x), values[[0, -1]], rtol)
    damping = 100 + abs(values[0])
    expected = -np.linalg.solve(hessian + damping * np.eye(n), rosen_der(exact))
    assert_close_in_norm(curvature.newton_step(rosen_der, x, damping), expected, 10 * rtol)


def test_newton_reaches_the_minimum_that_scipy_finds():
    x = np.array([-1.2, 1.0])
    found = minimize(rosen, x, jac=rosen_der).x
    assert curvature.classify(rosen_der, found) == "minimum"
    for _ in range(8):
        x = x + curvature.newton_step(rosen_der, x)
    assert_allclose(x, found, atol=1e-5)


@both_solvers
def test_an_indefinite_hessian(n):
    eigenvalues = np.r_[np.linspace(-9, -1, n // 2), 0.25, np.linspace(1, 4, n // 2 - 1)]
    _, grad, centre = quadratic(eigenvalues)
    x = np.zeros(n)
    assert_allclose(curvature.extreme_eigenvalues(grad, x, **NO_COLUMNS), (-9, 4), 1e-4)
    assert_allclose(curvature.condition_number(grad, x, **NO_COLUMNS), 36, 1e-4)
    assert_close_in_norm(curvature.newton_step(grad, x, **NO_COLUMNS), centre, 5e-6)


@pytest.mark.parametrize(("n", "condition"), [(6, 1e10), (MANY, 1e4)])
def test_an_ill_conditioned_hessian(n, condition):
    _, grad, centre = quadratic(np.geomspace(1, condition, n))
    x = np.zeros(n)
    assert_allclose(curvature.extreme_eigenvalues(grad, x), (1, condition), 1e-3)
    assert_allclose(curvature.condition_number(grad, x), condition, 1e-3)
    assert_close_in_norm(curvature.newton_step(grad, x), centre, 1e-4)


@each_precision
@both_solvers
def test_a_singular_system_gives_no_step(n, dtype):
    diagonal = np.r_[0, np.linspace(1, 2, n - 1)].astype(dtype)
    x = np.ones(n, dtype)
    with pytest.raises(ConvergenceError, match="singular"):
        curvature.newton_step(lambda w: diagonal * w + 1, x)
    step = curvature.newton_step(lambda w: diagonal * w + 1, x, damping=1)
    assert_allclose(step, -1, 1e-3)


@both_solvers
def test_a_condition_number_beyond_float32_is_not_guessed(n):
    _, grad, centre = quadratic(np.r_[1e-9, np.linspace(1, 2, n - 1)], np.float32)
    with pytest.raises(ConvergenceError, match=r"at least.*float64"):
        curvature.condition_number(grad, centre + 1)


def test_a_singular_hessian_has_an_infinite_condition_number():
    assert curvature.condition_number(lambda x: x * [2, 0], np.ones(2)) == math.inf


@pytest.mark.parametrize("solver", ["extreme_eigenvalues", "condition_number", "newton_step"])
def test_running_out_of_products_is_an_error(solver):
    _, grad, _ = quadratic(np.geomspace(1, 1e4, MANY))
    with pytest.raises(ConvergenceError, match="no convergence in 5 "):
        getattr(curvature, solver)(grad, np.zeros(MANY), max_products=5)


@each_precision
@both_solvers
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("first", "others", "kind"),
    [
        (1, 3, "minimum"),
        (-1, -3, "maximum"),
        (-1, 3, "saddle"),
        (0, 3, "degenerate"),
        (0, -3, "degenerate"),
    ],
)
def test_classify_whatever_the_scale_of_the_loss(first, others, kind, scale, n, dtype):
    _, grad, centre = quadratic(scale * np.r_[first, np.full(n - 1, others)], dtype)
    assert curvature.classify(grad, centre, **NO_COLUMNS) == kind
    assert curvature.classify(grad, np.nextafter(centre, dtype(9)), **NO_COLUMNS) == kind
    assert curvature.classify(grad, centre + dtype(0.1), **NO_COLUMNS) == "not critical"


@each_precision
@pytest.mark.parametrize(
    ("grad", "x", "kind"),
    [
        (lambda x: 4 * x**3, [0], "degenerate"),
        (lambda x: 4 * (x - 1) ** 3, [1], "degenerate"),
        (lambda x: 3 * x**2, [0], "degenerate"),
        (lambda x: 3 * x**2, [1e-7], "degenerate"),
        (lambda x: 3 * x**2 - 6 * x + 3, [1], "degenerate"),
        (lambda x: [3 * x[0] ** 2, 2 * x[1]], [1e-6, 1e-5], "degenerate"),
        (lambda x: [3 * x[0] ** 2 - 3 * x[1] ** 2, -6 * x[0] * x[1]], [0, 0], "degenerate"),
        (lambda x: (x[0] * x[1] - 1) * x[::-1], [2, 0.500001], "degenerate"),
        (lambda x: [20 * x[0] ** 2, x[1] / 800, x[2]], [5e-5, 0, 0], "degenerate"),
        (lambda x: x * [2, -2, 0], [0, 0, 0], "saddle"),
        (lambda x: x * [1e6, 1e-3], [1e-6, 5], "not critical"),
        (np.cos, [math.pi / 2], "maximum"),
        (np.exp, [-30], "not critical"),
        (np.cos, [1e4], "not critical"),
        (np.cos, [3183.5 * math.pi], "minimum"),
        (lambda x: x - 1e4, [1e4 + 0.05], "not critical"),
        (np.reciprocal, [1e-6], "not critical"),
        (lambda x: [2 * x[0], -3 * x[1] ** 2], [0, 1e-6], "degenerate"),
        (lambda x: (x @ [1e3, 1e-3]) * np.array([1e3, 1e-3]), [1e-6, 0], "degenerate"),
        (lambda x: [1e6 * x[0], 1e-9], [1e-6, 0], "not critical"),
    ],
)
def test_classify_hard_points(grad, x, kind, dtype):
    assert curvature.classify(lambda w: np.array(grad(w), dtype), np.array(x, dtype)) == kind


def test_optimal_step_is_infinite_without_upward_curvature():
    assert curvature.optimal_step(lambda x: -x, np.ones(3)) == math.inf
    assert curvature.optimal_step(lambda x: x * [1, -1], np.ones(2)) == math.inf


@both_solvers
def test_a_zero_gradient_or_direction(n):
    x = np.zeros(n)
    assert curvature.optimal_step(np.sinh, x) == math.inf
    assert curvature.step_terms(np.sinh, x, 0.1) == (0, 0)
    assert not curvature.newton_step(np.sinh, x).any()
    assert not curvature.hessian_vector(np.sinh, x + 1, x).any()


@pytest.mark.parametrize("lr", [0.01, 0.03, 0.1])
def test_step_terms_give_the_change_in_a_quadratic_loss(lr):
    _, grad, centre = quadratic([1.0, 20, 50])
    x = np.ones(3)
    before, after = (grad(w) @ (w - centre) / 2 for w in (x, x - lr * grad(x)))
    gain, cost = curvature.step_terms(grad, x, lr)
    assert_allclose(after - before, cost - gain)


@pytest.mark.parametrize(
    ("grad", "second", "x", "dtype"),
    [
        (np.sin, np.cos, [1e8], np.float64),
        (np.sin, np.cos, [1e3], np.float32),
        (lambda x: x + np.sin(x), lambda x: 1 + np.cos(x), [1e6], np.float64),
        (np.log, np.reciprocal, [1e12], np.float64),
        (np.log, np.reciprocal, [1e12], np.float32),
        (np.log, np.reciprocal, [1e-9], np.float64),
        (np.log, np.reciprocal, [1e-9], np.float32),
        (np.reciprocal, lambda x: -(x**-2), [1e-9], np.float64),
        (np.log, np.reciprocal, [1e6, 1e-3], np.float32),
        (lambda x: np.exp(x) - 1 + x, lambda x: np.exp(x) + 1, [1e-20], np.float64),
        (lambda x: np.exp(x) - 1 + x, lambda x: np.exp(x) + 1, [1e-20], np.float32),
        (lambda x: x / 1e3 + 100, lambda x: x * 0 + 1e-3, [0], np.float32),
        (lambda x: x + 1e4, np.ones_like, [0.5], np.float32),
        (lambda x: np.sin(x.astype(np.float32)), np.cos, [0.5, 300], np.float64),
        (lambda x: np.sin(x.astype(np.float32)).astype(float), np.cos, [0.5, 2], np.float64),
    ],
)
def test_the_step_fits_badly_scaled_weights(grad, second, x, dtype):
    x = np.array(x, dtype)
    product = curvature.hessian_vector(grad, x, np.ones_like(x))
    assert_allclose(product, second(x.astype(float)), 5e-3)


@pytest.mark.parametrize("size", [1e-200, 1e-20, 1e20, 1e200])
@both_solvers
def test_tiny_and_huge_directions_and_losses(size, n):
    x = np.linspace(0, 1, n)
    assert_allclose(curvature.hessian_vector(np.exp, x, np.full(n, size)), size * np.exp(x), 1e-7)
    found = curvature.extreme_eigenvalues(lambda w: size * np.exp(w), x)
    assert_allclose(found, (size, size * math.e), 1e-3)
    assert_allclose(curvature.newton_step(lambda w: size * np.exp(w), x), -1, 1e-6)


@pytest.mark.parametrize(("n", "condition"), [(2, 1e12), (9, 1e20), (300, 1e12)])
def test_nothing_is_fooled_by_units(n, condition):
    diagonal, x = np.geomspace(1, condition, n), np.ones(n)

    def grad(w):
        return diagonal * w

    assert_allclose(curvature.newton_step(grad, x), -1, 1e-6)
    assert_allclose(curvature.extreme_eigenvalues(grad, x), (1, condition), 1e-6)
    assert_allclose(curvature.condition_number(grad, x), condition, 1e-6)
    assert curvature.classify(grad, 0 * x) == "minimum"


@pytest.mark.parametrize("flat", [1e-6, 1e-9, 1e-12, 1e-16, 1e-30])
def test_a_flat_direction_among_very_many_is_solved_or_refused(flat):
    diagonal = np.r_[flat, np.linspace(1, 2, 2000)]
    with contextlib.suppress(ConvergenceError if flat < 1e-9 else ()):
        assert_allclose(curvature.newton_step(lambda w: diagonal * w, np.ones(2001)), -1, 1e-3)


@pytest.mark.parametrize("flat", [1e-9, 1e-11, 1e-12, 3e-13, 1e-13, 1e-14])
def test_a_small_correction_does_not_pass_for_a_solved_flat_direction(flat):
    _, grad, centre = quadratic(np.r_[flat, np.linspace(1, 3, MANY - 1)])
    with contextlib.suppress(ConvergenceError if flat < 1e-9 else ()):
        step = curvature.newton_step(grad, np.ones(MANY), **NO_COLUMNS)
        assert_close_in_norm(step, centre - 1, 0.01)


@each_precision
@pytest.mark.parametrize("n", [3, MANY, 2000])
@pytest.mark.parametrize("last", [0.5, -0.5, -1e6])
def test_a_steep_direction_does_not_hide_a_long_way_down_another(last, n, dtype):
    diagonal, (centre, x) = np.r_[1e6, np.ones(n - 2), last].astype(dtype), np.zeros((2, n), dtype)
    centre[1], x[0] = 10, 5e-5
    assert curvature.classify(lambda w: diagonal * (w - centre), x) == "not critical"


@pytest.mark.parametrize("seed", range(60))
def test_random_badly_scaled_quadratics_are_answered_rightly_or_refused(seed):
    rng, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
    signs = rng.choice([-1, 1]) * np.r_[rng.choice([-1, 1]), np.ones(4)]
    kind = {5: "minimum", -5: "maximum"}.get(signs.sum(), "saddle")
    units = 10 ** rng.uniform(0, 2 if dtype is np.float32 else 5, 5)
    hessian = (quadratic(signs * rng.uniform(1, 9, 5))[0] * np.outer(units, units)).astype(dtype)
    centre = (rng.normal(size=5) * rng.choice([0, 1, 30])).astype(dtype)
    cancelled = (units**2 * rng.choice([0, 100])).astype(dtype)

    def grad(w):
        # Not `@`, whose rounding depends on the CPU. The noise can hide an eigenvalue's sign.
        return ((hessian * w).sum(1) + cancelled) - ((hessian * centre).sum(1) + cancelled)

    away = centre + (0.3 * np.eye(5)[units.argmin()]).astype(dtype)
    with contextlib.suppress(ConvergenceError if dtype is np.float32 else ()):
        assert curvature.classify(grad, away) == "not critical"
        assert_close_in_norm(curvature.newton_step(grad, away), centre - away, 0.02)
        assert curvature.classify(grad, np.nextafter(centre, dtype(99))) == kind


def test_an_entry_of_a_direction_that_is_too_small_to_move_its_weight_still_counts():
    product = curvature.hessian_vector(lambda x: (x - 1) * [1, 1e20], np.ones(2), [1, 1e-20])
    assert_allclose(product, 1, 1e-6)


def test_a_rate_that_is_lost_in_noise_is_not_infinite():
    hessian, grad, centre = quadratic([1, 1e7, 1e7], np.float32)
    flat = np.linalg.eigh(hessian.astype(float))[1][:, 0]
    with pytest.raises(ConvergenceError, match="cannot be resolved"):
        curvature.optimal_step(lambda w: grad(w) + flat, centre)


@both_solvers
def test_an_eigenvalue_that_is_lost_in_noise_has_no_sign(n):
    _, grad, centre = quadratic(np.r_[0, 0, np.linspace(1, 2, n - 2)])
    assert curvature.extreme_eigenvalues(grad, centre + 1)[0] == 0


def test_a_direction_without_curvature_gives_zero():
    product = curvature.hessian_vector(lambda x: np.full(2, np.sin(x.sum())), [0.3, 0.4], [1, -1])
    assert_allclose(product, 0, atol=1e-9)


@each_precision
def test_logistic_regression_is_measured_locally_not_at_its_quadratic_tails(dtype):
    rng = np.random.default_rng(0)
    data, w = rng.normal(size=(400, MANY)).astype(dtype), rng.normal(0, 0.1, MANY).astype(dtype)
    p = expit(data @ w).astype(float)
    hessian = data.T * (p * (1 - p)) @ data + 5 * np.eye(MANY)
    found = curvature.extreme_eigenvalues(lambda w: data.T @ (expit(data @ w) - 1) + 5 * w, w)
    assert_allclose(found, np.linalg.eigvalsh(hessian)[[0, -1]], 1e-2)


def test_a_point_on_a_kink_has_no_curvature_to_report():
    with pytest.raises(ConvergenceError, match="jumps"):
        curvature.hessian_vector(np.sign, 0.0, 1.0)
    with pytest.raises(ConvergenceError, match="jumps"):
        curvature.extreme_eigenvalues(np.sign, np.zeros(2))


@pytest.mark.parametrize("seed", range(30))
def test_kinks_within_the_first_step_do_not_pass_for_curvature(seed):
    rng = np.random.default_rng(seed)
    data, bias = rng.normal(0, 200, (24, 8)).astype(np.float32), rng.normal(size=24)
    bias = np.copysign(abs(bias) + 0.02, bias).astype(np.float32)

    def grad(w):
        z = data @ w + bias
        return data.T @ ((z > 0) * (z + 1))

    _, highest = curvature.extreme_eigenvalues(grad, np.zeros(8, np.float32))
    assert_allclose(highest, np.linalg.norm(data[bias > 0], 2) ** 2, 1e-2)


def test_a_kink_nearby_is_stepped_short_of():
    assert_allclose(curvature.hessian_vector(lambda x: np.sign(x) + 2 * x, 1e-7, 1.0), 2, 1e-6)


def test_loss_along_a_line():
    start, end = {"a": np.zeros(2), "b": 1.0}, {"b": 3.0, "a": np.array([3.0, 4.0])}
    losses = curvature.loss_along(lambda w: w["a"] @ w["a"] + w["b"], start, end)
    t = np.linspace(0, 1, 50)
    assert_allclose(losses, 25 * t**2 + 1 + 2 * t)


def test_loss_along_ends_exactly_at_the_given_weights():
    assert curvature.loss_along(float, 1e20, 0.1, points=2).tolist() == [1e20, 0.1]


@pytest.mark.parametrize("seed", range(8))
def test_a_gradient_far_from_its_zero_is_not_called_a_staircase(seed):
    """A short step changes this gradient by a few units in its last place, and some entries not."""
    rng = np.random.default_rng(seed)
    q = np.linalg.qr(rng.normal(size=(260, 260)))[0]
    h = (q * rng.uniform(0.5, 2, 260) * rng.choice([-1, 1], 260) @ q.T).astype(np.float32)
    b, v = rng.normal(size=(2, 260)).astype(np.float32)
    found = curvature.hessian_vector(lambda x: h @ x - 1000 * b, np.zeros(260, np.float32), v)
    assert np.linalg.norm(found - h @ v) < 0.01 * np.linalg.norm(h @ v)


@pytest.mark.parametrize("n", [1, 5, 300, 2000])
@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 1e6), (np.float64, 1e13)])
@pytest.mark.parametrize("only_the_first", [False, True])
def test_a_gradient_that_has_lost_its_digits_is_not_called_flat(n, dtype, large, only_the_first):
    offset = np.full(n, large, dtype)
    offset[1:] *= not only_the_first
    for question in (curvature.extreme_eigenvalues, curvature.optimal_step):
        with pytest.raises(ConvergenceError, match="flat between jumps"):
            question(lambda x: (x + offset) - offset, np.linspace(0.3, 1, n, dtype=dtype))


@pytest.mark.parametrize(
    "flat", [lambda x: np.sign(x + 0.1), lambda x: x - np.clip(x, -0.02, 0.02)], ids=["abs", "zone"]
)
def test_a_gradient_that_is_truly_flat_has_no_curvature(flat):
    lowest, highest = curvature.extreme_eigenvalues(lambda x: [flat(x[0]), x[1]], [0.01, 1.0])
    assert_allclose([lowest, highest], [0, 1], atol=1e-6)


@pytest.mark.parametrize("decades", [0.3, 12])
def test_a_newton_step_of_148_weights_takes_columns_only_where_iteration_fails(decades):
    curvatures, x, calls = np.logspace(0, decades, 148), np.linspace(0.5, 1, 148), []
    step = curvature.newton_step(lambda x: calls.append(x) or curvatures * np.sinh(x), x)
    assert_allclose(step, -np.tanh(x), rtol=1e-6 if decades < 1 else 1e-3)
    assert (len(calls) < 25) == (decades < 1)


@pytest.mark.parametrize("n", [2, 148, 3000])
@pytest.mark.parametrize(
    ("question", "most"),
    [
        (lambda grad, x: curvature.hessian_vector(grad, x, x), 3),
        (curvature.optimal_step, 3),
        (curvature.classify, 2),
        (curvature.newton_step, 25),
        (curvature.extreme_eigenvalues, 200),
    ],
)
def test_a_smooth_problem_takes_few_gradients(question, most, n):
    calls = []
    question(lambda x: calls.append(x) or np.sinh(x), np.linspace(0.5, 1, n))
    assert len(calls) <= most


@pytest.mark.parametrize("seed", range(20))
def test_a_kink_that_only_a_later_product_crosses_does_no_harm(seed):
    rng = np.random.default_rng(seed)
    eigenvalues = np.linspace(1, 5, 40)
    hessian, smooth, _ = quadratic(eigenvalues)
    x, normal = rng.normal(size=(2, 40))

    def grad(w):
        return smooth(w) + 10.0 ** -(3 + seed % 7) * normal * (normal @ (w - x) > 2e-7)

    assert_close_in_norm(curvature.newton_step(grad, x), -np.linalg.solve(hessian, grad(x)), 1e-4)
    assert_allclose(curvature.extreme_eigenvalues(grad, x), (1, 5), 1e-3)


@each_precision
@pytest.mark.parametrize("n", [3, 30, 1500])
def test_a_constant_gradient_has_an_exact_damped_step(n, dtype):
    with pytest.warns(UserWarning, match="constant"):
        assert_allclose(curvature.newton_step(np.ones_like, np.ones(n, dtype), 2), -0.5, 1e-6)


def test_a_weight_too_large_for_a_short_step_to_move_keeps_its_curvature():
    diagonal, x = np.r_[9, np.linspace(1, 2, 1500)].astype(np.float32), np.ones(1501, np.float32)
    x[0] = 1e9
    found = curvature.extreme_eigenvalues(lambda w: diagonal * (w - x), x)
    assert_allclose(found, (1, 9), 1e-2)
