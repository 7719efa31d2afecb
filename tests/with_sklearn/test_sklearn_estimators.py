"""fastoptim.sklearn beside scikit-learn's own estimators."""

import copy
import functools
import io
import pickle
import runpy
import sys

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from observing import run_python
from scipy import sparse
from sklearn import neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import _multilayer_perceptron as mlp
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

import fastoptim.sklearn
from fastoptim.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
solvers = pytest.mark.parametrize("solver", ["adam", "sgd"])

rng = np.random.default_rng(0)
X = rng.normal(size=(70, 6)) * (rng.random((70, 6)) < 0.7)
SCORES = X @ rng.normal(size=(6, 3))
WEIGHTS = rng.uniform(0.1, 3, 70)
TASKS = {
    "binary": ("MLPClassifier", np.where(SCORES[:, 0] > 0, "yes", "no")),
    "multiclass": ("MLPClassifier", SCORES.argmax(1)),
    "multilabel": ("MLPClassifier", (SCORES > 0).astype(int)),
    "regression": ("MLPRegressor", SCORES[:, 0]),
    "multioutput": ("MLPRegressor", SCORES),
}
# The last batch is short, and the penalty is large enough to show in the weights.
USUAL = {
    "hidden_layer_sizes": (9, 5),
    "batch_size": 16,
    "alpha": 0.3,
    "learning_rate_init": 0.01,
    "max_iter": 6,
    "random_state": 0,
}


def pair(task="multiclass", **options):
    """Our estimator, scikit-learn's, and the targets."""
    name, y = TASKS[task]
    ours, theirs = (
        getattr(m, name)(**USUAL | options) for m in (fastoptim.sklearn, neural_network)
    )
    return ours, theirs, y


def assert_same(ours, theirs, tolerance=1e-10):
    assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=tolerance)
    for a, b in zip(
        ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True
    ):
        assert_allclose(a, b, rtol=0, atol=tolerance, strict=True)


@solvers
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("x", "weights", "tolerance"),
    [
        (X, None, 1e-10),
        (X.astype(np.float32), None, 1e-4),
        (np.asfortranarray(X, np.float32), WEIGHTS, 1e-4),
        (sparse.csr_matrix(X), WEIGHTS, 1e-10),
        (sparse.csc_array(X.astype(np.float32)), None, 1e-4),
    ],
    ids=["float64", "float32", "weighted", "csr weighted", "csc"],
)
def test_a_fit_has_the_same_losses_and_weights(solver, task, x, weights, tolerance):
    ours, theirs, y = pair(task, solver=solver)
    assert_same(ours.fit(x, y, weights), theirs.fit(x, y, weights), tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "tanh", "beta_1": 0, "beta_2": 0.5, "epsilon": 0.1},
        {"activation": "logistic", "alpha": 0, "shuffle": False},
        {"activation": "identity", "batch_size": 1, "max_iter": 2},
        {"hidden_layer_sizes": (), "batch_size": "auto"},
        {"beta_1": np.float64(0.5), "alpha": np.int64(1), "batch_size": np.int32(9)},
        {"solver": "sgd", "momentum": 0},
        {"solver": "sgd", "momentum": 1, "nesterovs_momentum": np.False_},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.3},
    ],
    ids=str,
)
def test_each_option_means_the_same(options):
    ours, theirs, y = pair(**options)
    assert_same(ours.fit(X, y), theirs.fit(X, y))


def test_the_poisson_loss():
    ours, theirs, y = pair("regression", loss="poisson")
    assert_same(ours.fit(X, np.abs(y)), theirs.fit(X, np.abs(y)))


def test_sample_weights_with_a_negative_sum():
    ours, theirs, y = pair()
    assert_same(ours.fit(X, y, WEIGHTS - 2), theirs.fit(X, y, WEIGHTS - 2))


@solvers
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_wide_layers_and_small_batches(solver, dtype, tolerance, container):
    """These take `Outer`, but for a sparse input."""
    options = {"hidden_layer_sizes": (512,), "batch_size": 4, "max_iter": 2, "epsilon": 1e-3}
    ours, theirs, y = pair(solver=solver, activation="tanh", **options)
    x, y, weights = container(np.tile(X[:9], 90).astype(dtype) / 9), y[:9], WEIGHTS[:9]
    assert_same(ours.fit(x, y, weights), theirs.fit(x, y, weights), tolerance)


def test_the_adaptive_rate_falls_at_the_same_epochs(capsys):
    options = {"learning_rate": "adaptive", "tol": 0.02, "n_iter_no_change": 1, "max_iter": 99}
    ours, theirs, y = pair(solver="sgd", verbose=True, **options)
    ours.fit(X, y)
    printed = capsys.readouterr().out
    assert_same(ours, theirs.fit(X, y))
    assert printed == capsys.readouterr().out
    assert "Setting learning rate" in printed


@solvers
def test_early_stopping_and_a_warm_start_after_it(solver):
    options = {"early_stopping": True, "n_iter_no_change": 2, "tol": 0.05, "max_iter": 99}
    ours, theirs, y = pair("regression", solver=solver, warm_start=True, **options)
    for _ in range(2):
        assert_same(ours.fit(X, y), theirs.fit(X, y))
        assert_allclose(ours.validation_scores_, theirs.validation_scores_)
        assert ours.n_iter_ < 99


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_lbfgs_is_scikit_learns_even_after_another_solver(task):
    ours, theirs, y = pair(task)
    for model in (ours, theirs):
        model.fit(X, y).set_params(solver="lbfgs").fit(X, y, WEIGHTS)
    assert ours.n_iter_ == theirs.n_iter_
    assert_allclose(ours.loss_, theirs.loss_)
    assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=1e-9)


def through_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    file.seek(0)
    return joblib.load(file)


def with_assigned_weights(model):
    model.coefs_ = [np.asfortranarray(w / 2) for w in model.coefs_]
    return model


@solvers
@pytest.mark.parametrize(
    "between",
    [
        lambda model: model,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.set_params(alpha=2 * model.alpha, learning_rate_init=1, solver="sgd"),
        copy.deepcopy,
        through_joblib,
        with_assigned_weights,
    ],
    ids=["nothing", "pickle", "set_params", "deepcopy", "joblib", "assigned weights"],
)
def test_partial_fit_goes_on(solver, between):
    ours, theirs, y = pair(solver=solver)
    for rows in (slice(40), slice(40, 70), slice(5, 22), slice(70)):
        ours, theirs = (
            between(model.partial_fit(X[rows], y[rows], classes=[0, 1, 2]))
            for model in (ours, theirs)
        )
    assert_same(ours, theirs)


@solvers
def test_partial_fit_takes_data_and_weights_of_another_dtype(solver):
    ours, theirs, y = pair("regression", solver=solver)
    for model in (ours, theirs):
        model.partial_fit(X.astype(np.float32), y).partial_fit(X, y)
        model.coefs_ = [w.astype(np.float64) for w in model.coefs_]
        model.partial_fit(X.astype(np.float32), y)
    assert_same(ours, theirs, 1e-4)


def test_a_grid_search_has_the_same_scores():
    ours, theirs, y = pair("regression")
    grid = {"solver": ["adam", "sgd"], "alpha": [0.01, 3]}
    scores = [
        GridSearchCV(model, grid, cv=2).fit(X, y).cv_results_["mean_test_score"]
        for model in (ours, theirs)
    ]
    assert_allclose(*scores, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_diverging_fit_raises_scikit_learns_error():
    ours, _, y = pair("regression", solver="sgd", activation="identity", learning_rate_init=1e3)
    with pytest.raises(ValueError, match="non-finite parameter weights"):
        ours.fit(X, y)


def test_an_overflow_that_scikit_learn_has_too_is_not_silent():
    ours, _, y = pair("regression", batch_size="auto")
    with pytest.warns(RuntimeWarning, match="overflow"):
        ours.partial_fit(X.astype(np.float32), (1e25 * y).astype(np.float32))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("x_scale", "y_scale", "options"),
    [
        (1e11, 1e11, {}),
        (1e11, 1, {"batch_size": 1, "max_iter": 2}),
        (1e25, 1e25, {}),
        (1, 1e25, {}),
        (1, 1, {"alpha": 1e25}),
        (1e-25, 1, {"epsilon": 1e-35, "alpha": 0}),
    ],
    ids=str,
)
def test_unscaled_float32_features_with_float64_targets(container, x_scale, y_scale, options):
    ours, theirs, y = pair("regression", **options)
    x = container((x_scale * X).astype(np.float32))
    assert_same(ours.fit(x, y_scale * y), theirs.fit(x, y_scale * y), 1e-4)


def test_one_batch_of_outliers_in_mid_run():
    ours, theirs, y = pair("regression")
    for scale in (1, 1e12, 1, 1):
        for model in (ours, theirs):
            model.partial_fit((scale * X).astype(np.float32), y)
    assert_same(ours, theirs, 1e-4)


@solvers
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_ordinary_fit_takes_the_compiled_step_at_every_batch(solver, dtype, monkeypatch):
    calls, kernel = [], getattr(fastoptim.kernels, solver)
    monkeypatch.setattr(fastoptim.kernels, solver, lambda *a, **k: calls.append(kernel(*a, **k)))
    ours, _, y = pair("regression", solver=solver)
    ours.fit(X.astype(dtype), y)
    assert len(calls) == 6 * 5 * 6  # epochs, batches and arrays


def leaky_relu(x):
    np.maximum(x, 0.3 * x, out=x)


def leaky_relu_derivative(output, delta):
    delta[output < 0] *= 0.3


def test_an_activation_that_the_user_put_in_scikit_learns_tables(monkeypatch):
    monkeypatch.setitem(mlp.ACTIVATIONS, "relu", leaky_relu)
    monkeypatch.setitem(mlp.DERIVATIVES, "relu", leaky_relu_derivative)
    ours, theirs, y = pair()
    assert_same(ours.fit(X, y), theirs.fit(X, y))


def with_l1_penalty(method):
    def hook(self, layer, total, activations, deltas, coef_grads, intercept_grads):
        method(self, layer, total, activations, deltas, coef_grads, intercept_grads)
        coef_grads[layer] += 0.1 * np.sign(self.coefs_[layer])

    return hook


def with_halved_inputs(method):
    return lambda self, activations: method(self, [activations[0] / 2, *activations[1:]])


def with_clipping(method):
    def hook(self, *arguments):
        loss, coef_grads, intercept_grads = method(self, *arguments)
        return loss, [np.clip(g, -0.01, 0.01) for g in coef_grads], intercept_grads

    return hook


HOOKS = {
    "_compute_loss_grad": with_l1_penalty,
    "_forward_pass": with_halved_inputs,
    "_backprop": with_clipping,
}


@solvers
@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("where", ["subclass", "instance", "scikit-learn's class"])
def test_a_replaced_method_takes_effect_also_in_mid_run(solver, name, where, monkeypatch):
    ours, theirs, y = pair("regression", solver=solver)
    plain = pair("regression", solver=solver)[0].partial_fit(X, y).partial_fit(X, y)
    for model in (ours, theirs):
        model.partial_fit(X, y)
    for model in (theirs,) if where == "scikit-learn's class" else (ours, theirs):
        method = getattr(type(model), name)
        hook = functools.wraps(method)(HOOKS[name](method))
        if where == "subclass":
            model.__class__ = type("Custom", (type(model),), {name: hook})
        elif where == "instance":
            setattr(model, name, hook.__get__(model))
        else:
            monkeypatch.setattr(mlp.BaseMultilayerPerceptron, name, hook)
    assert_same(ours.partial_fit(X, y), theirs.partial_fit(X, y))
    assert not np.allclose(ours.coefs_[0], plain.coefs_[0])


class SignDescent(mlp.AdamOptimizer):
    def _get_updates(self, grads):
        return [-0.01 * np.sign(g) for g in grads]


@pytest.mark.parametrize(
    "patch",
    [
        (mlp, "AdamOptimizer", SignDescent),
        (mlp.AdamOptimizer, "_get_updates", SignDescent._get_updates),
        (mlp.AdamOptimizer, "update_params", lambda self, params, grads: None),
    ],
    ids=lambda patch: patch[1],
)
def test_a_replaced_solver_takes_effect(patch, monkeypatch):
    monkeypatch.setattr(*patch)
    ours, theirs, y = pair()
    assert_same(ours.fit(X, y), theirs.fit(X, y))


def test_assigned_float16_weights_train_on():
    ours, theirs, y = pair()
    for model in (ours, theirs):
        model.partial_fit(X, y, classes=[0, 1, 2])
        model.coefs_ = [w.astype(np.float16) for w in model.coefs_]
        model.partial_fit(X, y)
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", [MLPClassifier, MLPRegressor])
def test_the_estimator_checks(cls):
    estimator = cls(hidden_layer_sizes=(16,), learning_rate_init=0.03, max_iter=25, random_state=0)
    with threadpool_limits(1):  # On a busy machine, BLAS's spinning threads stall small fits.
        check_estimator(estimator)


def test_imports_are_lazy_and_patch_nothing():
    run_python("""
        import sys
        import fastoptim
        assert "sklearn" not in sys.modules

        from sklearn.neural_network import MLPRegressor, _base, _stochastic_optimizers
        from sklearn.neural_network import _multilayer_perceptron as mlp

        def contents():
            classes = mlp.BaseMultilayerPerceptron, MLPRegressor, mlp.AdamOptimizer
            owners = mlp, _stochastic_optimizers, *classes
            return [dict(_base.DERIVATIVES), *(dict(vars(owner)) for owner in owners)]

        before = contents()
        import fastoptim.sklearn
        fastoptim.sklearn.MLPRegressor().partial_fit([[1.0]], [1.0])
        assert contents() == before
    """)


@pytest.mark.parametrize("version", ["1.6.1", "1.11.0", "1.70.dev0", "2.0.0"])
def test_an_unknown_release_warns_and_trains_with_its_own_code(version, monkeypatch):
    monkeypatch.setattr("sklearn.__version__", version)
    monkeypatch.setitem(sys.modules, "fastoptim.sklearn._backprop", None)  # It may not import.
    with pytest.warns(UserWarning, match=f"1.7 to 1.10, and this is {version}"):
        estimators = runpy.run_path(fastoptim.sklearn._estimators.__file__)
    _, theirs, y = pair()
    assert_same(estimators["MLPClassifier"](**USUAL).fit(X, y), theirs.fit(X, y), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sure_mistakes_have_scikit_learns_clipped_loss(dtype):
    x, y = 300 * np.eye(30, dtype=dtype), np.arange(30) % 3
    ours, theirs = (
        module.MLPClassifier(random_state=0).partial_fit(x, y, classes=range(3)).loss_
        for module in (fastoptim.sklearn, neural_network)
    )
    assert ours == pytest.approx(theirs, rel=1e-5)
