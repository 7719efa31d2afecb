"""`check_gradient` passes right gradients, and names the parameters of wrong ones."""

import re

import numpy as np
import pytest
from interrupting import interrupts
from observing import bits
from optimizer_table import each_precision

import fastoptim as fo
from fastoptim.training import check_gradient, softmax_cross_entropy


def network(dtype, seed=0, scale=1, activation="relu", rows=50):
    """An embedding, a hidden layer and an unused parameter, with each kind of gradient."""
    rng = np.random.default_rng(seed)
    shapes = {"table": (30, 4), "W": (4, 12), "b": 12, "out": (12, 3), "unused": 2}
    p = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}
    ids, labels = rng.integers(20, size=rows), rng.integers(3, size=rows)

    def loss_and_grads():
        x = p["table"][ids] * scale
        z = x @ p["W"] + p["b"]
        hidden = np.maximum(z, 0) if activation == "relu" else np.tanh(z)
        loss, delta = softmax_cross_entropy(hidden @ p["out"], labels)
        back = delta @ p["out"].T * (z > 0 if activation == "relu" else 1 - hidden**2)
        table = fo.Rows(ids, back @ p["W"].T * scale)
        grads = table, fo.Outer(x, back), back.sum(0), hidden.T @ delta, None
        return loss, dict(zip(p, grads, strict=True))

    return p, loss_and_grads


def named(loss_and_grads, params):
    with pytest.raises(ValueError, match="the gradient is not that of the loss") as caught:
        check_gradient(loss_and_grads, params)
    return re.findall(r"parameter '(.*)':", str(caught.value))


@each_precision
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_a_right_gradient_passes_and_the_weights_are_as_they_were(dtype, activation, scale):
    for seed in range(3):
        params, loss_and_grads = network(dtype, seed, scale, activation)
        before = bits(params)
        check_gradient(loss_and_grads, params)
        assert bits(params) == before


MISTAKES = {
    "sign": ("b", lambda g: -g),
    "a factor": ("out", lambda g: 1.05 * g),
    "one entry": ("b", lambda g: np.r_[g[:-1], g[-1] + abs(g).max()]),
    "reversed": ("b", lambda g: g[::-1]),
    "None": ("W", lambda g: None),
    "a row left out": ("table", lambda g: fo.Rows(g.ids[10:], g.values[10:])),
    "of an unused parameter": ("unused", lambda g: np.array([0, 0.01])),
}


@each_precision
@pytest.mark.parametrize(("name", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_found_and_only_its_parameter_named(dtype, name, mistake):
    params, loss_and_grads = network(dtype)

    def wrong():
        loss, grads = loss_and_grads()
        return loss, grads | {name: mistake(grads[name])}

    before = bits(params)
    assert named(wrong, params) == [name]
    assert bits(params) == before


def test_float64_finds_a_small_penalty_that_was_left_out_of_each_parameter():
    params = [np.linspace(1, 2, 50), np.ones(())]
    assert named(lambda p: (sum((1.0001 * w**2).sum() for w in p), [2 * w for w in p]), params) == [
        "0",
        "1",
    ]


@each_precision
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x @ x, 2 * x), [0, 0]),
        (lambda x: (1e4 + x @ x, 2 * x), [1e-3, 0]),
        (lambda x: (abs(x).sum(), np.sign(x)), [0, 1]),
        (lambda x: (np.maximum(x, 0).sum(), x > 0), [0, 0]),
        (lambda x: (np.log(x).sum(), 1 / x), [1e-5, 1e5]),
        (lambda x: (float(np.float32(x @ x)), 2 * x), [1.1, 2.3]),
        (lambda x: (np.sin(1e3 * x).sum(), 1e3 * np.cos(1e3 * x)), [0.1, 0.2]),
    ],
    ids=["minimum", "offset", "abs", "relu", "log", "rounded loss", "fast"],
)
def test_hard_points_are_no_false_alarm(dtype, function, x):
    check_gradient(function, np.array(x, dtype))


def test_a_complex_gradient_is_torchs():
    params = {"z": np.array([1 + 2j, -1j])}
    check_gradient(lambda p: ((abs(p["z"]) ** 2).sum(), {"z": 2 * p["z"]}), params)
    assert named(lambda p: ((abs(p["z"]) ** 2).sum(), {"z": 2 * p["z"].conj()}), params) == ["z"]


def test_a_function_of_another_copy_of_the_weights_fails():
    other = np.ones(3)
    assert named(lambda: (other @ other, [2 * other]), [np.ones(3)]) == ["0"]


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: 2 * x, np.ones(2), "must return a pair"),
        (lambda x: (2 * x, x @ x), np.ones(2), "must return a pair"),
        (lambda x: ([x[0], x[1]], 1.0), [np.ones(2), np.ones(3)], "must return a pair"),
        (lambda x: (np.nan, x), np.ones(2), "the loss is nan"),
        (lambda x: (1.0, np.nan * x), np.ones(2), "^the gradient holds a NaN"),
        (lambda x: (1.0, np.ones(3)), np.ones(2), "shape"),
        (lambda x: (np.random.default_rng().random(), x), np.ones(2), "two different losses"),
        (lambda x: (np.sqrt(-x @ x), x), np.zeros(2), "right beside these weights"),
        (lambda x: (1.0, x), np.ones(2, int), "writable NumPy array of floats"),
        (lambda x: (1.0, x), np.broadcast_to(1.0, 2), "writable NumPy array of floats"),
    ],
)
def test_what_cannot_be_checked_is_named(function, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_gradient(function, x)


def test_an_interrupt_leaves_the_weights_as_they_were():
    x = np.linspace(1, 2, 5)
    for _ in interrupts(lambda: check_gradient(lambda: (x @ x, 2 * x), x)):
        assert np.array_equal(x, np.linspace(1, 2, 5))
