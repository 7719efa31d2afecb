"""`Rows`, `Outer` and their sums are values, as arrays that NumPy computes are."""

import copy
import pickle

import numpy as np
import pytest
from observing import traced_memory

import fastoptim as fo


def as_stepped(gradient, shape):
    p = np.zeros(shape)
    fo.SGD(p, lr=1, maximize=True).step(gradient)
    return p


TERMS = {
    "left factor": lambda h: fo.Outer(h[0], [1, 1]),
    "right factor": lambda h: fo.Outer([1, 1], h[0]),
    "transposed factor": lambda h: fo.Outer(h.T, np.full((2, 2), 0.5)),
    "broadcast factor": lambda h: fo.Outer(np.broadcast_to(h[0, :1], 2), [1, 1]),
    "masked array": lambda h: fo.Outer(np.ma.array(h[0]), [1, 1]),
    "memoryview": lambda h: fo.Outer(memoryview(h[0]), [1, 1]),
    "long batch": lambda h: fo.Outer(h, np.full((2, 2), 0.5)),
    "values": lambda h: fo.Rows([0, 1], h),
    "array after a product": lambda h: fo.Outer([0, 0], [0, 0]) + h,
    "array before a product": lambda h: h + fo.Outer([0, 0], [0, 0]),
    "array and rows": lambda h: h + fo.Rows([0], [[0, 0]]),
}


@pytest.mark.parametrize("term", TERMS.values(), ids=TERMS)
def test_refilling_a_buffer_changes_no_earlier_gradient(term):
    h, terms, total = np.empty((2, 2)), [], 0
    for t in 1, 2, 3:
        h[:] = t
        terms.append(term(h))
        total = total + term(h)
    h[:] = np.nan
    np.testing.assert_array_equal(as_stepped(total, (2, 2)), 6)
    assert [as_stepped(g, (2, 2)).mean() for g in terms] == [1, 2, 3]


@pytest.mark.parametrize("container", [list, np.array])
def test_ids_are_copied_too(container):
    ids = container([0])
    rows = fo.Rows(ids, [5])
    ids[0] = 1
    assert as_stepped(rows, 2).tolist() == [5, 0]


def test_a_copy_that_threads_share_is_whole(threads):
    values = np.arange(700_001, dtype=np.float32)
    rows = fo.Rows(np.zeros(len(values), int), values)
    assert np.array_equal(rows.values, values)
    assert not np.shares_memory(rows.values, values)


def test_a_long_batch_keeps_only_its_product():
    a, b = np.ones((100_000, 3), np.float32), np.ones((100_000, 2), np.float32)
    with traced_memory() as memory:
        outer = fo.Outer(a, b)
    assert memory.peak < b.nbytes / 100
    np.asarray(outer)[:] = a[:] = 0
    for same in (outer, pickle.loads(pickle.dumps(outer)), 2 * outer - outer):
        assert np.asarray(same).dtype == np.float32
        np.testing.assert_array_equal(as_stepped(same, (3, 2)), np.full((3, 2), 100_000))


def test_a_factor_may_be_a_parameter():
    params = {"U": np.full((3, 2), 2.0), "W": np.ones((2, 2))}
    grads = {"U": np.ones((3, 2)), "W": fo.Outer(params["U"], np.ones((3, 2))) + params["W"]}
    fo.SGD(params, lr=1).step(grads)
    np.testing.assert_array_equal(params["W"], 1 - (6 + 1))


def test_without_a_copy_the_arrays_are_borrowed():
    ids, h = np.array([0]), np.ones((1, 1))
    rows, outer = fo.Rows(ids, h, copy=False), fo.Outer(h, h, copy=False)
    ids[0], h[:] = 1, 3
    assert as_stepped(rows, (2, 1)).tolist() == [[0], [3]]
    assert as_stepped(outer, (1, 1)) == 9


def test_the_copy_of_a_broadcast_array_repeats_nothing():
    ids, values = np.zeros((10, 1000), np.int8), np.ones((10, 1, 1000))
    with traced_memory() as memory:
        rows = fo.Rows(ids, np.broadcast_to(values, (10, 1000, 1000)))
    assert rows.values.shape == (10, 1000, 1000)
    assert memory.peak < 2 * values.nbytes


ROWS = fo.Rows([[2], [0], [2]], np.int8([[[1, 2]], [[3, 4]], [[5, 120]]]))
OUTER = fo.Outer(np.float16([1, 0, 2]), np.float16([1, 6e4]))
DENSE = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize("gradient", [ROWS, ROWS + ROWS, OUTER, OUTER + ROWS + DENSE + OUTER])
@pytest.mark.parametrize(
    "operation",
    [
        lambda g: g * 3,
        lambda g: 0.5 * g,
        lambda g: np.float64(3) * g,
        lambda g: g * np.array(3),
        lambda g: g / 4,
        lambda g: g / np.float32(4),
        lambda g: -g,
        lambda g: g - 2 * g,
    ],
)
def test_arithmetic_is_that_of_the_dense_gradient(gradient, operation):
    dense = as_stepped(gradient, (3, 2))
    result = operation(gradient)
    assert not isinstance(result, np.ndarray)
    assert isinstance(result, fo.Rows) == isinstance(gradient, fo.Rows)
    np.testing.assert_array_equal(as_stepped(result, (3, 2)), operation(dense))
    np.testing.assert_array_equal(as_stepped(gradient, (3, 2)), dense)


def test_scaling_keeps_float32():
    assert (fo.Rows([0], np.float32([1])) * np.float64(0.1)).values.dtype == np.float32


def test_subtracting_from_an_array():
    w = view = DENSE.copy()
    w -= 0.5 * ROWS
    assert w is view
    np.testing.assert_array_equal(w, DENSE - 0.5 * as_stepped(ROWS, (3, 2)))
    np.testing.assert_array_equal(DENSE - ROWS / 2, w)


@pytest.mark.parametrize(
    "misuse",
    [np.asarray, lambda g: g * DENSE, lambda g: DENSE * g, lambda g: 1 / g, lambda g: g * g],
)
def test_rows_are_not_an_array(misuse):
    with pytest.raises(TypeError):
        misuse(ROWS)


@pytest.mark.parametrize("term", [ROWS, OUTER])
def test_a_long_sum_copies_no_earlier_term_and_nests_no_call(term):
    left = right = term
    for _ in range(4999):
        left, right = left + term, term + right
    with traced_memory() as memory:
        left = left + term
    assert memory.peak < 5000
    expected = 5000 * as_stepped(term, (3, 2))
    for total in (right, copy.deepcopy(right), pickle.loads(pickle.dumps(right))):
        np.testing.assert_array_equal(as_stepped(total, (3, 2)), expected)


def test_a_sum_lists_its_terms_in_order():
    total = fo.Rows([[4, 1]], [[1, 2]]) + fo.Rows([], []) + fo.Rows(np.uint64([0]), np.float16([3]))
    assert (total.ids.tolist(), total.values.tolist()) == ([4, 1, 0], [1, 2, 3])


def test_editing_rows_changes_no_gradient_that_was_made_from_them():
    rows = fo.Rows([0], [[1.0]])
    made = [rows + rows, -rows, rows + fo.Outer([1, 0], [0]), copy.copy(rows)]
    rows.ids[0] = 1
    rows.values *= 5
    made[0].values[0] = 3
    found = [as_stepped(g, (2, 1)).ravel().tolist() for g in (rows, *made)]
    assert found == [[0, 5], [4, 0], [-1, 0], [1, 0], [1, 0]]
