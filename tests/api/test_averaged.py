"""`opt.averaged()`: the average that an optimizer keeps of its weights."""

import copy

import ml_dtypes
import numpy as np
import pytest
from interrupting import interrupts
from numpy.testing import assert_allclose, assert_array_equal
from observing import bits, refused, traced_memory

import fastoptim as fo


def noise(*shape):
    return np.random.default_rng(0).normal(5, 1, shape)


def average_of(history, beta):
    return np.average(history, axis=0, weights=float(beta) ** np.arange(len(history))[::-1])


@pytest.fixture
def run():
    params = {"W": np.ones((5, 2))}
    opt = fo.Adam(params, lr=0.1, ema=0.9)
    for g in noise(3, 5, 2):
        opt.step({"W": g})
    return params, opt


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("beta", [0, 0.5, 0.99])
def test_averaged_gives_the_average_of_the_updated_weights(beta, sparse):
    p, history = np.ones((5, 2)), []
    opt = fo.Adam(p, lr=0.1, ema=beta)
    for k, g in enumerate(noise(12, 5, 2)):
        opt.step(fo.Rows([k % 3], g[:1]) if sparse and k != 7 else g)
        history.append(p.flatten())
        before = bits([p, opt])
        with opt.averaged():
            assert_allclose(p.ravel(), average_of(history, beta), rtol=0, atol=1e-14)
        assert bits([p, opt]) == before


def test_averaged_leaves_alone_what_has_no_average():
    params = [np.ones(1), np.ones(1), np.ones(1)]
    opt = fo.SGD(params, lr=1, ema=0.5, groups=[fo.Group("1", ema=None)])
    opt.step([[1], [1], None])
    opt.step([[3], [3], None])
    with opt.averaged():
        assert_allclose(params, [[-2], [-3], [1]])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_averaged_restores_the_weights_after_an_error_and_after_writes(dtype):
    p = noise(8).astype(dtype)[::-2]
    opt = fo.SGD(p, lr=1, ema=0.9)
    opt.step(np.ones(4))
    opt.step(np.ones(4))

    def evaluate():
        with opt.averaged():
            p[...] = 0
            raise KeyError("evaluation failed")

    with refused(KeyError, "evaluation failed", p, opt):
        evaluate()
    opt.step(np.ones(4))
    assert opt.step_count == 3


@pytest.mark.parametrize(
    "action",
    [
        lambda opt, path: opt.step({"W": np.ones((5, 2))}),
        lambda opt, path: opt.save(path),
        lambda opt, path: opt.load(path),
        lambda opt, path: opt.load_state_dict(opt.state_dict()),
        lambda opt, path: copy.deepcopy(opt),
        lambda opt, path: opt.averaged().__enter__(),
    ],
    ids=["step", "save", "load", "load_state_dict", "deepcopy", "averaged"],
)
def test_what_would_mistake_the_average_for_the_weights_is_refused(run, action, tmp_path):
    params, opt = run
    opt.save(tmp_path / "run")
    before = bits(run)
    with opt.averaged(), refused(RuntimeError, "inside `with optimizer.averaged():`", params, opt):
        action(opt, tmp_path / "run")
    assert bits(run) == before


@pytest.mark.parametrize("sparse", [False, True])
def test_a_slow_average_of_float32_weights_does_not_stall(sparse):
    p, beta, before, after = np.ones((2, 8), np.float32), 0.9999, 20_000, 30_000
    opt = fo.SGD(p, lr=1, ema=beta)
    zero = fo.Rows([0], np.zeros((1, 8))) if sparse else np.zeros_like(p)
    for k in range(before + after):
        opt.step(np.full_like(p, -5e-4) if k == before else zero)
    expected = 1 + (float(p[0, 0]) - 1) * (1 - beta**after) / (1 - beta ** (before + after))
    with opt.averaged():
        assert_allclose(p, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_average_of_a_skipped_parameter_goes_on(sparse):
    params, history = [np.ones((5, 2)), np.ones(1)], []
    opt = fo.Adam(params, lr=0.1, ema=0.9)
    for k, g in enumerate(noise(40, 5, 2)):
        given = fo.Rows([k % 3], g[:1]) if sparse else g
        opt.step([given if k in (3, 4, 5, 20, 22) else None, [1]])
        history.append(params[0].flatten())
        with opt.averaged():
            assert_allclose(params[0].ravel(), average_of(history, 0.9), rtol=1e-13)


def test_the_average_follows_edits_to_a_parameter_without_a_gradient():
    statistics, history = np.zeros((2, 3), order="F")[:, ::2], noise(20, 4)
    opt = fo.SGD({"statistics": statistics, "w": np.ones(1)}, ema=0.9)
    for values in history:
        statistics.flat = values
        opt.step({"statistics": None, "w": [1]})
    with opt.averaged():
        assert_allclose(statistics.ravel(), average_of(history, 0.9), rtol=1e-13)


def test_loading_weights_without_an_average_starts_it_again(run, tmp_path):
    params, opt = run
    fo.SGD({"W": np.full((5, 2), 100.0)}).save(tmp_path / "other")
    opt.load(tmp_path / "other", strict=False)
    opt.step({"W": np.ones((5, 2))})
    expected = params["W"].copy()
    with opt.averaged():
        assert_allclose(params["W"], expected, rtol=1e-15)


def test_an_interrupt_never_leaves_an_average_in_the_weights():
    weights = np.zeros((200, 50))
    opt = fo.SGD(list(weights), lr=1, ema=0.5)
    for _ in range(2):
        opt.step([np.ones(50)] * 200)

    def evaluate():
        with opt.averaged():
            assert weights[0, 0] == weights[-1, -1] != -2

    for _ in interrupts(evaluate):
        assert_array_equal(weights, -2)


def test_the_weights_come_back_to_an_array_that_was_bound_inside_averaged(run):
    params, opt = run
    before, old = bits(run), params["W"]
    with opt.averaged():
        params["W"] = params["W"].copy()
    assert bits(run) == before
    assert_array_equal(old, params["W"])
    with refused(ValueError, "parameter 'W' was changed inside", old), opt.averaged():
        params["W"] = params["W"].astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_averaged_takes_one_copy_of_a_table(dtype):
    table = np.ones((20_000, 32), dtype)
    opt = fo.SGD(table, lr=1, ema=0.9)
    for row in range(3):
        opt.step(fo.Rows([row], np.ones((1, 32))))
    with traced_memory() as memory, opt.averaged():
        assert table[2, 0] > 0
    assert memory.peak < 1.1 * table.nbytes


def test_averaged_needs_ema():
    with refused(RuntimeError, "needs an optimizer built with ema="), fo.SGD(np.ones(1)).averaged():
        pass


@pytest.mark.parametrize("by_group", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_new_ema_applies_only_to_later_steps(frozen, by_group):
    p, groups = np.zeros((2, 1)), [fo.Group("*", frozen=frozen)]
    opt = fo.SGD({"table": p}, lr=1, ema=0.5)
    for g in (0, -1):
        opt.step({"table": np.full((2, 1), g)})
    opt.groups = groups
    for _ in range(2):
        opt.step({"table": fo.Rows([0], [[0]])})
    if by_group:
        opt.groups = iter([*groups, fo.Group("*", ema=0.999)])
    else:
        opt.ema = 0.999
    with opt.averaged():
        assert_allclose(p, 14 / 15)  # of 0, 1, 1, 1, which count 1, 2, 4 and 8 times


def test_ema_cannot_change_while_the_weights_are_averaged():
    opt = fo.SGD(np.zeros(2), ema=0.5)
    with opt.averaged(), pytest.raises(RuntimeError, match="cannot assign ema inside"):
        opt.ema = 0.9
    assert opt.ema == 0.5
