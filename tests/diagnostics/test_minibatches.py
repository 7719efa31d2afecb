"""`minibatches` takes aligned rows from each kind of data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from fastoptim.training import minibatches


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
