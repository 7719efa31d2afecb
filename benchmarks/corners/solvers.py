"""Whole solves and fits, beside SciPy and scikit-learn."""

import warnings
from functools import partial

import numpy as np

import fastoptim as fo
from benchmarks.corners import case, normal


def logistic(size, rows=300):
    """The loss and the gradient of a regularized logistic regression."""
    a = normal(rows, size, dtype=float) / size**0.5 + 0.02

    def objective(x):
        z = a @ x
        return np.logaddexp(0, z).sum() + x @ x / 2, (1 + np.tanh(z / 2)) @ a / 2 + x

    return objective


@case(
    "{}, {} weights, bounds {}",
    *(("fo.LBFGS", *x) for x in [(3, None), (700, None), (700, 0.1)]),
    *(("scipy.lbfgs", *x) for x in [(3, None), (3, 0.1), (700, 0.1)]),
    *((name, size, None) for name in ("fo.BFGS", "scipy.bfgs") for size in (3, 90)),
)
def _(name, size, limit):
    from scipy.optimize import Bounds, minimize

    import fastoptim.scipy

    f, (interface, name) = logistic(size), name.split(".")

    def with_scipy(method):
        box = limit and Bounds(-limit, limit)
        return minimize(f, np.zeros(size), jac=True, method=method, bounds=box).fun

    def with_class():
        opt = getattr(fo, name)(x := np.zeros(size), bounds=limit and (-limit, limit))
        return opt.minimize(lambda: f(x), tolerance=1e-4).loss

    ours = with_class if interface == "fo" else partial(with_scipy, getattr(fastoptim.scipy, name))
    return ours, partial(with_scipy, "BFGS" if name.lower() == "bfgs" else "L-BFGS-B")


@case(
    "sklearn.{}.{}, {}, {}, {}",
    ("MLPClassifier", "fit", "relu", "adam", "float64"),
    ("MLPClassifier", "fit", "tanh", "sgd", "float64"),
    ("MLPRegressor", "fit", "logistic", "adam", "float32"),
    ("MLPRegressor", "fit", "tanh", "lbfgs", "float64"),
    ("MLPClassifier", "partial_fit", "relu", "adam", "float64"),
    ("MLPRegressor", "partial_fit", "tanh", "sgd", "float32"),
)
def _(name, method, activation, solver, dtype):
    from sklearn import exceptions, neural_network

    import fastoptim.sklearn

    warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
    x = normal(900 if method == "fit" else 30, 37, dtype=dtype)
    y = x[:, :5].argmax(1) if name == "MLPClassifier" else x[:, :5].max(1)
    options = {"activation": activation, "solver": solver, "random_state": 0}
    options["max_iter"] = 12 if solver == "lbfgs" else 4
    extra = {"classes": range(5)} if (name, method) == ("MLPClassifier", "partial_fit") else {}
    models = [getattr(module, name)(**options) for module in (fastoptim.sklearn, neural_network)]
    return tuple(lambda m=m: getattr(m, method)(x, y, **extra).loss_ for m in models)


@case("least_squares_in_ball, {} x {}", (30, 4), (900, 70))
def _(m, n):
    from scipy.optimize import brentq

    a, b = normal(m, n, dtype=float), normal(m, dtype=float)

    def plain():
        u, s, vt = np.linalg.svd(a, full_matrices=False)
        c = s * (b @ u)
        shift = brentq(lambda t: np.linalg.norm(c / (s * s + t)) - 0.01, 0, 1e9)
        return c / (s * s + shift) @ vt

    return lambda: fo.constrained.least_squares_in_ball(a, b, 0.01)[0], plain


@case(
    "curvature.{}, {} weights",
    *((name, 130) for name in fo.curvature.__all__ if name.islower()),
    *((name, 1100) for name in ("newton_step", "extreme_eigenvalues")),
)
def _(name, size):
    from scipy.sparse.linalg import LinearOperator, eigsh, minres

    f, x = logistic(size, rows=130_000 // size), normal(size, dtype=float)
    loss, gradient = (lambda x: f(x)[0]), (lambda x: f(x)[1])

    def product(v):
        h = 1e-5 / np.linalg.norm(v)
        return (gradient(x + h * v) - gradient(x - h * v)) / (2 * h)

    def along(g):
        return g @ g, g @ product(g)

    def ends():
        return eigsh(hessian, 2, which="BE", tol=1e-3, return_eigenvectors=False)

    hessian = LinearOperator((size, size), product, dtype=float)
    arguments, plain = {
        "hessian_vector": ((x,), lambda: product(x)),
        "optimal_step": ((), lambda: np.divide(*along(gradient(x)))),
        "step_terms": ((1,), lambda: np.multiply(along(gradient(x)), [1, 0.5])),
        "newton_step": ((), lambda: minres(hessian, -gradient(x), rtol=1e-7)[0]),
        "extreme_eigenvalues": ((), ends),
        "condition_number": ((), lambda: np.divide(*ends()[::-1])),
        "classify": ((), lambda: np.linalg.norm(gradient(x)) > 1e-4),
        "loss_along": ((-x,), lambda: [loss(x - 2 * t * x) for t in np.linspace(0, 1, 50)]),
    }[name]
    ours = partial(getattr(fo.curvature, name), loss if "loss" in name else gradient, x, *arguments)
    return (lambda: ours() == "not critical") if name == "classify" else ours, plain


@case("check_gradient, 130 weights")
def _():
    from scipy.optimize import check_grad

    f, x = logistic(130), normal(130, dtype=float)
    plain = partial(check_grad, lambda x: f(x)[0], lambda x: f(x)[1], x)
    return lambda: fo.training.check_gradient(lambda: f(x), x) is None, lambda: plain() < 1e-2
