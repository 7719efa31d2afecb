"""Containers, layouts, dtypes, kinds of gradient, memory, and what is refused."""

import copy
import dataclasses
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from objectives import bowl, rosenbrock
from observing import traced_memory

import fastoptim as fo

both = pytest.mark.parametrize("cls", [fo.LBFGS, fo.BFGS])


@dataclasses.dataclass
class Layer:
    b: np.ndarray
    w: np.ndarray


@both
def test_any_container_and_layout_takes_the_steps_of_a_flat_vector(cls):
    function, flat = bowl(20), np.zeros(20)
    cls(flat, bounds=(-0.8, None)).minimize(lambda: function(flat), 12)
    leaves = [
        np.zeros(()),
        np.zeros(9)[::-3],
        np.zeros((4, 3)).T,
        np.zeros((0, 2)),
        np.zeros((2, 2)),
    ]
    params = {"c": (leaves[3], None, [leaves[4]]), "b": Layer(*leaves[1:3]), "a": leaves[0]}

    def closure():
        loss, g = function(np.concatenate([leaf.ravel() for leaf in leaves]))
        w, last = np.asfortranarray(g[4:16].reshape(3, 4)), g[16:].reshape(2, 2).tolist()
        layer = {"w": w, "b": np.repeat(g[1:4], 2)[::2]}
        return np.array(loss), {"a": g[0], "b": layer, "c": [None, None, [last]]}

    cls(params, bounds=(-0.8, None)).minimize(closure, 12)
    assert_array_equal(np.concatenate([leaf.ravel() for leaf in leaves]), flat)


@both
def test_mixed_and_complex_dtypes(cls):
    dtypes = [np.float32, np.complex128, np.float64, np.complex64]
    params, targets = [np.zeros(3, d) for d in dtypes], [0.1, 1 - 2j, -3.3, 0.7j]

    def closure():
        offsets = [p - target for p, target in zip(params, targets, strict=True)]
        loss = sum(k * np.sum(abs(d) ** 2, dtype=float) for k, d in enumerate(offsets, 1))
        return loss, [2 * k * d for k, d in enumerate(offsets, 1)]

    result = cls(params).minimize(closure)
    assert result.converged
    assert result.loss == closure()[0]
    assert_allclose([p[0] for p in params], targets, atol=1e-5)


@both
def test_bfloat16_weights_stop_at_their_spacing(cls):
    x, function = np.zeros(10, ml_dtypes.bfloat16), bowl(10, 10)
    result = cls(x, bounds=(-0.9, None)).minimize(lambda: function(x.astype(float)))
    assert result.loss == function(x.astype(float))[0]
    assert x.astype(float).min() >= -0.9
    assert_allclose(x.astype(float), np.maximum(function.centre, -0.9), atol=0.1)


def test_rows_outer_and_none_stand_for_their_arrays():
    rng = np.random.default_rng(0)
    a, b, ids = rng.standard_normal((9, 3)), rng.standard_normal((9, 2)), np.array([2, 0, 2])
    params = [np.zeros((3, 2)), np.zeros((4, 2)), np.ones(2)]

    def closure():
        residual, rows = a @ params[0] - b, params[1][ids] - b[:3]
        loss = (np.sum(residual**2) + np.sum(rows**2)) / 2
        return loss, [fo.Outer(a, residual), fo.Rows(ids, rows), None]

    assert fo.LBFGS(params).minimize(closure).converged
    assert_allclose(params[0], np.linalg.lstsq(a, b, rcond=None)[0], atol=1e-6)
    assert_allclose(params[1], [b[1], [0, 0], (b[0] + b[2]) / 2, [0, 0]], atol=1e-6)
    assert_array_equal(params[2], 1)


def test_each_parameter_may_have_its_own_bounds_and_they_may_be_assigned():
    params = {"a": np.zeros((2, 2)), "b": np.zeros(2)}
    opt = fo.LBFGS(params, bounds=(None, {"a": [1, 2], "b": None}))

    def closure():
        grads = {name: p - 5 for name, p in params.items()}
        return sum(np.sum(g**2) for g in grads.values()) / 2, grads

    opt.minimize(closure)
    assert_allclose([*params["a"], params["b"]], [[1, 2], [1, 2], [5, 5]])
    opt.bounds = 6, None
    params["b"] = np.zeros(2)  # An array that is replaced is found too.
    opt.minimize(closure)
    assert_array_equal([*params["a"], params["b"]], 6)


@pytest.mark.parametrize(("bounds", "vectors"), [(None, 7), ((-1, 1), 10)])
def test_memory_is_the_history_and_a_few_vectors(bounds, vectors):
    x, function = np.zeros(50_000), bowl(50_000)
    with traced_memory() as memory:
        opt = fo.LBFGS(x, history=4, bounds=bounds)
        opt.minimize(lambda: function(x), 12)
    assert memory.held / x.nbytes == pytest.approx(2 * 4 + vectors, abs=0.5)


def test_a_long_history_takes_memory_only_as_it_fills():
    x = np.zeros(100_000)
    with traced_memory() as memory:
        fo.LBFGS(x, history=1000).step(lambda: (np.sum((x - 1) ** 2), 2 * (x - 1)))
    assert memory.peak < 20 * x.nbytes


@pytest.mark.huge
def test_offsets_past_32_bits():
    x = np.zeros(150_000_000, np.float32)  # The solver's vectors together pass 4 GiB.
    gradient = np.zeros_like(x)

    def closure():
        gradient[-2:] = (x[-2:] - 3) * [1, 4]
        return gradient[-2:] @ (x[-2:] - 3) / 2, gradient

    fo.LBFGS(x, history=1).minimize(closure, 20)
    assert_allclose(x[-3:], [0, 3, 3], atol=1e-3)


SHARED = np.zeros(4)


@pytest.mark.parametrize(
    ("params", "options", "error", "words"),
    [
        ([], {}, ValueError, "0 weights"),
        ({"w": [1.0]}, {}, TypeError, "parameter 'w/0' is a float, which cannot be updated"),
        (np.arange(3), {}, TypeError, "dtype int"),
        (np.broadcast_to(1.0, 3), {}, ValueError, "read-only"),
        ([SHARED, SHARED[1:]], {}, ValueError, "share memory"),
        (SHARED, {"history": 0}, ValueError, "history"),
        (SHARED, {"history": 10**30}, ValueError, "history"),
        (SHARED, {"bounds": (1, 0)}, ValueError, "around a finite number"),
        (SHARED, {"bounds": (np.nan, None)}, ValueError, "around a finite number"),
        (SHARED, {"bounds": (np.zeros(3), None)}, ValueError, r"shape \(4,\)"),
        (SHARED, {"bounds": [(0, 1)] * 4}, ValueError, "bounds must be"),
        (SHARED[:2], {"bounds": [(0, 1), (0, 1)]}, ValueError, "as in SciPy"),
    ],
)
def test_bad_arguments_are_named(params, options, error, words):
    with pytest.raises(error, match=words):
        fo.LBFGS(params, **options)


def test_bfgs_refuses_a_large_model_and_names_lbfgs():
    with pytest.raises(ValueError, match=r"at most 20,000 weights.*use LBFGS"):
        fo.BFGS(np.zeros(20_001))


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (1.0, r"must return \(loss, grads\)"),
        ((np.ones(3), [np.ones(3)]), "loss must be one number"),
        ((1.0, []), "gradient '0' is missing"),
        ((1.0, [np.ones(1)]), "gradient '0'.*shape"),
        ((1.0, [np.ones(3) * 1j]), "gradient '0'.*complex"),
    ],
)
def test_a_bad_result_is_named_and_the_weights_come_back(returned, words):
    x, calls = np.zeros(3), iter([(1.0, [np.ones(3)]), returned])
    with pytest.raises((TypeError, ValueError), match=words):
        fo.LBFGS([x]).step(lambda: next(calls))
    assert not x.any()


def test_a_step_inside_a_step_is_refused():
    opt = fo.LBFGS(np.zeros(3))
    with pytest.raises(RuntimeError, match="taking a step"):
        opt.step(lambda: opt.step(lambda: rosenbrock(opt.params)))


@both
def test_threads_that_share_an_optimizer_take_turns(cls):
    opt, alone = cls(x := np.zeros(30)), np.zeros(30)
    cls(alone).minimize(lambda: rosenbrock(alone), 40)
    arguments = lambda: rosenbrock(x), 10
    threads = [threading.Thread(target=opt.minimize, args=arguments) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(x, alone)


def test_a_table_is_a_parameter_also_while_another_optimizer_has_rows_waiting():
    table = fo.Table(np.ones((5000, 4)))
    opt, adam = fo.LBFGS(table), fo.AdamW(table, lr=0.1, weight_decay=0.5)
    for row in range(4):
        adam.step(fo.Rows([row], np.ones((1, 4))))
    opt.minimize(lambda: (np.sum((table[0] - 3) ** 2), fo.Rows([0], 2 * (table[[0]] - 3))))
    np.testing.assert_allclose(table[[0, 99], 0], [3, 0.95**4])


@pytest.mark.parametrize("culprit", ["the callback", "loss_and_grads"])
def test_an_array_that_is_replaced_during_a_run_is_named(culprit):
    params = {"w": np.ones(3)}

    def replace(*_):
        params["w"] = params["w"].copy()

    def loss_and_grads():
        if culprit == "loss_and_grads":
            replace()
        return np.cosh(params["w"]).sum(), {"w": np.sinh(params["w"])}

    with pytest.raises(RuntimeError, match=f"{culprit} put another array"):
        fo.LBFGS(params).minimize(loss_and_grads, callback=replace)


def test_a_copy_that_has_lost_the_model_says_so():
    buffer = np.ones(4)
    buffer, opt = copy.deepcopy((buffer, fo.LBFGS(buffer[:2])))

    def loss_and_grads():
        return buffer @ buffer, 2 * buffer[:2]

    with pytest.raises(RuntimeError, match="this is a copy"):
        opt.minimize(loss_and_grads)
    opt.params = buffer[:2]
    assert opt.minimize(loss_and_grads).loss == pytest.approx(2)


def test_the_history_never_goes_to_another_array():
    a, b = np.ones(2), np.full(2, 2.0)
    opt = fo.LBFGS([a, b])
    opt.step(lambda: (np.cosh([a, b]).sum(), [np.sinh(a), np.sinh(b)]))
    with pytest.raises(ValueError, match="parameter '0' was '1', and the history cannot follow"):
        opt.params = [b, a]
    assert opt.params[0] is a
