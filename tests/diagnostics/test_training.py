"""Batches, the softmax loss, early stopping and plateaus."""

import math
import pickle

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from interrupting import interrupts
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import log_softmax, softmax

import fastoptim as fo
from fastoptim.training import EarlyStopping, ReduceOnPlateau, minibatches, softmax_cross_entropy


@pytest.mark.parametrize(
    ("batch_size", "drop_last", "sizes"),
    [
        (4, False, [4, 4, 2]),
        (4, True, [4, 4]),
        (5, True, [5, 5]),
        (1, False, [1] * 10),
        (None, True, [10]),
        (64, False, [10]),
    ],
)
def test_batches_are_aligned_and_take_each_row_once(batch_size, drop_last, sizes):
    y = np.arange(10)
    batches = list(minibatches(np.c_[y, -y], y, batch_size=batch_size, drop_last=drop_last, rng=0))
    assert [len(b) for _, b in batches] == sizes
    xs, ys = map(np.concatenate, zip(*batches, strict=True))
    assert_array_equal(xs, np.c_[ys, -ys])
    assert len(set(ys)) == sum(sizes)


def test_a_seed_repeats_the_order_and_a_generator_moves_on():
    def order(**options):
        return next(minibatches(range(50), batch_size=None, **options))[0].tolist()

    rng = np.random.default_rng(3)
    assert order(rng=3) == order(rng=3) == order(rng=rng) != order(rng=rng)
    assert order(shuffle=False) == list(range(50)) != order()


def test_tables_lists_and_sparse_matrices_are_taken_by_position():
    y = np.arange(6)
    frame = pd.DataFrame({"y": y}, index=y[::-1])
    ragged, words = [[0] * i for i in y], [str(i) for i in y]
    data = y, frame, frame["y"], y.tolist(), ragged, words, sparse.coo_matrix(y[:, None])
    for rows, table, column, numbers, lists, texts, matrix in minibatches(*data, batch_size=4):
        for taken in (table["y"], column.to_numpy(), numbers, matrix.toarray()[:, 0]):
            assert_array_equal(taken, rows)
        assert list(map(len, lists)) == list(map(int, texts)) == rows.tolist()


def test_changing_a_batch_leaves_the_data_alone():
    data = np.ones(4)
    for (batch,) in minibatches(data, batch_size=None, shuffle=False):
        batch *= 2
    assert_array_equal(data, np.ones(4))


def test_no_rows_give_no_batches():
    assert list(minibatches(np.ones((0, 3)), batch_size=None)) == []


@pytest.mark.parametrize(
    ("arrays", "batch_size", "message"),
    [
        ((np.ones(3), np.ones(4)), 2, r"\[3, 4\]"),
        ((np.ones(3),), 0, "batch_size"),
        ((np.ones(3),), 2.5, "batch_size"),
        ((np.ones(3), 32), 2, "argument 1.*int"),
        (({"x": np.ones(3)},), 2, "dict"),
        ((), 2, "at least one"),
    ],
)
def test_minibatches_raises_at_the_call(arrays, batch_size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minibatches(*arrays, batch_size=batch_size)


@pytest.mark.parametrize("shape", [(5,), (7, 5), (2, 3, 5), (5, 5), (4, 1)])
def test_cross_entropy_agrees_with_scipy_for_every_form_of_label(shape):
    rng = np.random.default_rng(0)
    logits = np.asfortranarray(rng.normal(0, 3, shape))
    labels = np.asarray(rng.integers(shape[-1], size=shape[:-1]))
    hot = np.eye(shape[-1])[labels]
    forms = [labels, labels.tolist(), labels.astype(np.uint8), labels * 1.0, labels[..., None]]
    for form in forms + ([hot, hot > 0] if shape[-1] > 1 else []):
        loss, gradient = softmax_cross_entropy(logits, form)
        assert_allclose(loss, -(hot * log_softmax(logits, -1)).sum(-1).mean(), 1e-12)
        assert_allclose(gradient, (softmax(logits, -1) - hot) / labels.size, atol=1e-15)


def test_soft_labels():
    logits, labels = np.array([[1.0, 2, 4], [0, -1, 3]]), np.array([[0.2, 0.3, 0.5], [0.9, 0.1, 0]])
    loss, gradient = softmax_cross_entropy(logits, labels)
    assert_allclose(loss, -(labels * log_softmax(logits, 1)).sum() / 2)
    assert_allclose(gradient, (softmax(logits, 1) - labels) / 2)
    assert labels[0, 2] == 0.5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, int])
def test_huge_logits_in_every_dtype(dtype):
    logits = np.array([[1e4, -1e4], [1e4, -1e4]]).astype(dtype)
    with np.errstate(all="raise"):
        loss, gradient = softmax_cross_entropy(logits, [0, 1])
    assert loss.dtype == gradient.dtype == (float if dtype is int else dtype)
    assert float(loss) == float(logits[0, 0])
    assert gradient.tolist() == [[0, 0], [0.5, -0.5]]


@pytest.mark.parametrize("labels", [[0], [[1, 0]]])
def test_a_tiny_loss_keeps_its_digits(labels):
    loss, gradient = softmax_cross_entropy([[100.0, 0]], labels)
    assert_allclose([loss, -gradient[0, 0], gradient[0, 1]], math.exp(-100))


@pytest.mark.parametrize("labels", [[0], [[1, 0, 0]]])
def test_masked_classes(labels):
    loss, gradient = softmax_cross_entropy([[0, -np.inf, 0]], labels)
    assert_allclose(loss, math.log(2))
    assert gradient.tolist() == [[-0.5, 0, 0.5]]
    assert softmax_cross_entropy([[-np.inf, 0, 0]], labels)[0] == np.inf


@pytest.mark.parametrize("row", [[np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]])
def test_diverged_logits_give_nan(row):
    loss, gradient = softmax_cross_entropy([row], [1])
    assert np.isnan(loss)
    assert np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, -1], "from 0 to 2, but one is -1"),
        ([0, 3], "one is 3"),
        ([0, 0.5], "one is 0.5"),
        ([0, np.nan], "one is nan"),
        ([0], r"shape \(1,\)"),
        (["a", "b"], "real numbers"),
        ([[1, 1, 0], [0, 0, 1]], "summing to 1"),
        ([[2, -1, 0], [0, 0, 1]], "not negative"),
        (np.ma.array([0, 1], mask=[0, 1]), "masked"),
    ],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        softmax_cross_entropy(np.zeros((2, 3)), labels)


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


@pytest.mark.parametrize("steps", [0, 1, 10])
def test_a_plateau_scales_a_warm_up_from_any_step(steps):
    opt = fo.SGD(np.zeros(1), lr=fo.schedules.warmup(1.0, 10))
    plateau = ReduceOnPlateau(opt, 0.5, 0)
    for k in range(20):
        if k == steps:
            assert plateau.update(np.nan)
        opt.step([0])
    assert (opt.lr, opt.lr_scale) == (0.5, 0.5)


def test_a_plateau_stops_once_at_the_floor_and_never_raises_a_rate():
    for rate, floor in np.random.default_rng(0).uniform(0.1, 1, (200, 2)):
        opt = fo.SGD(np.zeros(1), lr=lambda k, rate=rate: rate)
        opt.lr_scale = 0.7
        before, plateau = opt.lr, ReduceOnPlateau(opt, 0.01, 0, min_lr=floor)
        assert [plateau.update(np.nan) for _ in range(2)] == [before > floor, False]
        assert min(before, floor) <= opt.lr <= min(before, floor * (1 + 1e-15))


@pytest.mark.parametrize("offset", [0, -10])
def test_a_plateau_lowers_the_rate_down_to_its_floor(offset):
    opt = fo.SGD(np.zeros(1), lr=1)
    plateau = ReduceOnPlateau(opt, 0.5, 1, min_lr=0.2)
    rates = []
    for loss in [np.nan, 3, 2, 2, 1.99999, np.nan, np.nan, 1, 1, 1, 1, 1]:
        before = opt.lr
        assert plateau.update(loss + offset) == (opt.lr < before)
        rates.append(opt.lr)
    assert rates == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2, 0.2, 0.2]


def test_a_plateau_reaches_every_group_of_a_scheduled_optimizer():
    params = {name: np.zeros(()) for name in "abc"}
    groups = [fo.Group("b", lr=4), fo.Group("c", lr=lambda k: 8)]
    opt = fo.SGD(params, lr=lambda k: 2, groups=groups)
    plateau = ReduceOnPlateau(opt, factor=0.5, patience=0)
    assert [plateau.update(1), plateau.update(1)] == [False, True]
    opt.step(dict.fromkeys("abc", -1.0))
    assert params == {"a": 1, "b": 2, "c": 4}


@pytest.mark.parametrize("factor", [0, 1, 2, np.nan])
def test_a_factor_must_lower_the_rate(factor):
    with pytest.raises(ValueError, match="factor"):
        ReduceOnPlateau(fo.SGD(np.zeros(1)), factor, 1)
