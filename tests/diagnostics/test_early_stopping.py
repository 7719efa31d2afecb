"""`EarlyStopping` keeps the best weights, and restores them whole."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from interrupting import interrupts

import fastoptim as fo
from fastoptim.training import EarlyStopping


def test_early_stopping_counts_from_the_best_and_restores_it():
    weights = np.zeros(2)
    stopper, verdicts = EarlyStopping(weights, patience=3), []
    for loss in [np.nan, 5, 6, np.float32(4), np.nan, 4, -np.inf]:
        weights += 1
        verdicts.append(stopper.update(loss))
    assert verdicts == [False] * 6 + [True]
    assert (stopper.best_loss, stopper.best_update) == (4, 3)
    for _ in range(2):
        weights += 1
        stopper.restore()
        assert weights.tolist() == [4, 4]


def test_only_nan_losses_stop_the_run_and_leave_nothing_to_restore():
    stopper = EarlyStopping(np.ones(2), patience=2)
    assert [stopper.update(np.nan) for _ in range(2)] == [False, True]
    with pytest.raises(RuntimeError, match="no finite loss"):
        stopper.restore()


def test_early_stopping_follows_rebinding_and_reordering():
    params = {"a": np.zeros(2), "b": np.zeros(2)}
    stopper = EarlyStopping(params, patience=1)
    params["a"] = params.pop("a") + 1
    stopper.update(1)
    params["a"] = latest = np.full(2, 7.0)
    stopper.restore()
    assert (latest.tolist(), params["b"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("other", [np.ones(3), np.ones(2, int), np.broadcast_to(1.0, 2), 1.0])
def test_a_restore_that_cannot_finish_writes_nothing(other):
    params = {"a": np.zeros(2), "b": np.zeros(2)}
    stopper = EarlyStopping(params, patience=1)
    stopper.update(1)
    params.update(a=np.ones(2), b=other)
    with pytest.raises((TypeError, ValueError), match="'b'"):
        stopper.restore()
    assert params["a"].tolist() == [1, 1]


def test_early_stopping_is_pickled_with_its_weights():
    weights = np.ones(2)
    stopper = EarlyStopping(weights, patience=1)
    stopper.update(1)
    weights += 1
    weights, stopper = pickle.loads(pickle.dumps((weights, stopper)))
    stopper.restore()
    assert weights.tolist() == [1, 1]


def test_a_copy_of_early_stopping_that_has_lost_the_model_says_so():
    buffer = np.ones(4)
    stopper = EarlyStopping([buffer[:2], buffer[2:]], patience=1)
    stopper.update(1)
    buffer, stopper = pickle.loads(pickle.dumps((buffer + 1, stopper)))
    for action in (stopper.restore, lambda: stopper.update(0)):
        with pytest.raises(RuntimeError, match=r"Assign your model's arrays to `stopper\.params`"):
            action()
    with pytest.raises(ValueError, match="'1' was added or removed"):
        stopper.params = [buffer]
    stopper.params = [buffer[:2], buffer[2:]]
    stopper.restore()
    assert (buffer.tolist(), stopper.best_loss) == ([1] * 4, 1)


def test_an_interrupt_never_tears_early_stopping():
    weights = np.zeros((300, 50))
    stopper = EarlyStopping(list(weights), patience=1)
    stopper.update(0)

    def improve_and_restore():
        weights[...] = loss = stopper.best_loss - 1
        stopper.update(loss)
        weights[...] = 1
        stopper.restore()

    for _ in interrupts(improve_and_restore):
        assert weights.min() == weights.max()
        stopper.restore()
        assert (weights == stopper.best_loss).all()


@pytest.mark.parametrize("make", [partial(fo.SGD, ema=0.5), fo.ScheduleFreeAdamW])
def test_with_an_optimizer_the_best_average_comes_back(make):
    weights = np.zeros(1)
    opt = make(weights, lr=1)
    stopper, seen = EarlyStopping(opt, patience=100), []
    for step in range(1, 23):
        opt.step([-1])
        with opt.averaged():
            stopper.update(abs(step - 2))
            seen.append(weights[0])
    with opt.averaged(), pytest.raises(RuntimeError, match="cannot restore weights inside"):
        stopper.restore()
    stopper.restore()
    best = seen[1]
    assert weights[0] == best == pytest.approx(5 / 3 if opt.ema else 1.5)
    with opt.averaged():
        assert weights[0] == best
    opt.step([-1])
    with opt.averaged():
        assert best < weights[0] < best + 1.01


@pytest.mark.parametrize("cls", [fo.Adam, fo.LBFGS])
def test_early_stopping_follows_the_parameters_of_its_optimizer(cls):
    opt = cls({"a": np.zeros(2), "b": np.ones(2, complex)})
    stopper = EarlyStopping(opt, patience=1)
    stopper.update(2)
    opt.params = params = {"b": np.full(2, 7j), "a": np.full(2, 7.0)}
    stopper.restore()
    assert (params["a"].tolist(), params["b"].tolist()) == ([0, 0], [1, 1])
    opt.params = params = {"c": np.full(3, 4.0)}
    with pytest.raises(ValueError, match="'a' was added or removed"):
        stopper.restore()
    stopper.update(1)
    params["c"] += 1
    params, stopper = pickle.loads(pickle.dumps((params, stopper)))
    stopper.restore()
    assert params["c"].tolist() == [4] * 3


@pytest.mark.parametrize("cls", [fo.Adam, fo.LBFGS])
def test_early_stopping_refuses_a_copied_optimizer_that_has_lost_the_model(cls):
    stopper = pickle.loads(pickle.dumps(EarlyStopping(cls(np.ones(4)[:2]), patience=1)))
    with pytest.raises(RuntimeError, match=r"Assign your model's arrays to `opt\.params`"):
        stopper.update(1)


def test_a_shallow_copy_keeps_its_own_best():
    weights = np.ones(2)
    stopper = EarlyStopping(weights, patience=1)
    stopper.update(2)
    twin = copy.copy(stopper)
    weights += 1
    stopper.update(1)
    twin.restore()
    assert weights.tolist() == [1, 1]


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_table_is_kept_and_restored_with_its_waiting_rows_current(with_optimizer):
    params = {"table": fo.Table(np.ones((5000, 4))), "w": np.ones(2)}
    opt, seen = fo.AdamW(params, lr=0.1, weight_decay=0.1), []
    stopper = EarlyStopping(opt if with_optimizer else params, patience=9)
    for row, loss in enumerate([3, 2, 1, 4, 5]):
        opt.step({"table": fo.Rows([row], np.ones((1, 4))), "w": np.ones(2)})
        stopper.update(loss)
        seen.append([params["table"][[0, 1, 4, 99]].tolist(), params["w"].tolist()])
    params, stopper = copy.deepcopy((params, stopper))
    stopper.restore()
    assert [params["table"][[0, 1, 4, 99]].tolist(), params["w"].tolist()] == seen[2] != seen[4]


def test_large_weights_are_copied_whole_and_subnormal_numbers_survive_it(threads):
    counts = np.arange(400_003, dtype=np.int64)
    weights = counts.view(float)  # As floats, these bits are all subnormal.
    stopper = EarlyStopping(weights, patience=1)
    for loss in (2, 1):
        counts += 1
        stopper.update(loss)
    weights[...] = 0
    stopper.restore()
    assert (counts == np.arange(2, 400_005)).all()
    assert weights[0] * 2 > 0, "the caller was left flushing subnormal numbers"


@pytest.mark.parametrize("swaps", [False, True])
def test_the_best_weights_never_go_to_other_arrays_or_rows(swaps):
    a, b = np.arange(2.0), np.full(2, 7.0)
    opt = fo.SGD([a, b])
    stopper = EarlyStopping(opt, patience=1)
    stopper.update(2)
    opt.assign([b, a]) if swaps else opt.assign([a[::-1].copy(), b], rows={"0": [1, 0]})
    with pytest.raises(ValueError, match="changed places since the best update"):
        stopper.restore()
    stopper.update(1)
    b += 1
    stopper.restore()
    assert (a.tolist(), b.tolist()) == ([0, 1], [7, 7])


@pytest.mark.parametrize("swaps_first", [False, True])
def test_a_copy_notices_that_arrays_have_changed_places(swaps_first):
    opt = fo.SGD([np.zeros(2), np.ones(2), np.ones(2)])
    stopper = EarlyStopping(opt, patience=1)
    stopper.update(1)
    opt.params = [*opt.params[:2], np.ones(2)]  # One array of the best update is freed.
    if swaps_first:
        opt.params = opt.params[::-1]
    opt, stopper = pickle.loads(pickle.dumps((opt, stopper)))
    if not swaps_first:
        stopper.restore()
        opt.params = opt.params[::-1]
    with pytest.raises(ValueError, match="changed places since the best update"):
        stopper.restore()


def test_the_state_that_release_0_2_pickled_opens():
    params, stopper = {"w": np.zeros(2)}, object.__new__(EarlyStopping)
    counts = {"_patience": 2, "_updates": 1, "best_loss": 1.0, "best_update": 0}
    stopper.__setstate__(counts | {"_best": [np.ones(2)], "_names": ("w",), "_params": params})
    stopper.restore()
    assert params["w"].tolist() == [1, 1]
    assert [stopper.update(3), stopper.update(3)] == [False, True]
