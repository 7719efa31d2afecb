"""`EarlyStopping` keeps the best weights, and restores them whole."""

import pickle

import numpy as np
import pytest
from interrupting import interrupts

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
        with pytest.raises(RuntimeError, match="Assign your model's arrays to its `params`"):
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
