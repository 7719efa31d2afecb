"""The arguments that docs/conventions.md gives reproduce scikit-learn's MLP solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.neural_network import MLPRegressor

import fastoptim as fo

ROWS, EPOCHS, ALPHA = 20, 30, 0.3


def inverse_scaling(k):
    return 0.05 / (k * ROWS + 1) ** 0.5


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("theirs", "cls", "ours"),
    [
        ({"solver": "adam", "epsilon": 0.01}, fo.Adam, {"eps_mode": "uncorrected", "eps": 0.01}),
        ({"solver": "sgd"}, fo.SGD, {"momentum": 0.9, "nesterov": True, "lr_in_velocity": True}),
        (
            {"solver": "sgd", "nesterovs_momentum": False, "learning_rate": "invscaling"},
            fo.SGD,
            {"momentum": 0.9, "lr_in_velocity": True, "lr": inverse_scaling},
        ),
    ],
)
def test_a_linear_model_takes_the_same_path(theirs, cls, ours):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(ROWS, 3)), rng.normal(size=ROWS)
    model = MLPRegressor(
        hidden_layer_sizes=(),
        alpha=ALPHA,
        learning_rate_init=0.05,
        n_iter_no_change=EPOCHS,
        max_iter=1,
        warm_start=True,
        random_state=0,
        **theirs,
    ).fit(x, y)
    params = {"W": model.coefs_[0][:, 0].copy(), "b": model.intercepts_[0].copy()}
    model.t_ = 0  # A second fit keeps the weights and this count of samples, but not the solver.
    model.set_params(max_iter=EPOCHS).fit(x, y)

    groups = [fo.Group("W", weight_decay=ALPHA / ROWS)]
    opt = cls(params, **{"lr": 0.05} | ours, groups=groups)
    for _ in range(EPOCHS):
        error = x @ params["W"] + params["b"] - y
        opt.step({"W": x.T @ error, "b": [error.sum()]}, grad_scale=1 / ROWS)
    assert_allclose(params["W"], model.coefs_[0][:, 0], rtol=1e-10)
    assert_allclose(params["b"], model.intercepts_[0], rtol=1e-10)
