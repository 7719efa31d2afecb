"""`scipy.sparse` gradients, and `Outer` with a sparse factor, against SciPy's own products."""

import numpy as np
import pytest
from observing import refused, saved, traced_memory
from scipy import sparse

import fastoptim as fo

FORMATS = ["csr_array", "csr_matrix", "csc_array", "coo_array", "coo_matrix"]
FORMATS += ["lil_array", "dok_array", "bsr_array", "dia_array"]
each_format = pytest.mark.parametrize("kind", [getattr(sparse, x) for x in FORMATS], ids=FORMATS)

X = np.array([[0, 2, 0, 0, -1], [0, 0, 0, 0, 0], [3, 1, 0, 0, 4.0]])
D = np.array([[1, 2], [5, 6], [-3, 4.0]])


def assert_steps(gradient, dense, rows):
    """Weight decay shows which rows were stepped."""
    p, expected = np.ones((2, *np.shape(dense)), np.result_type(dense, float))
    fo.SGD(p, lr=1, weight_decay=0.5).step(gradient)
    expected[rows] -= 0.5 + dense[rows]
    np.testing.assert_array_equal(p, expected)


@each_format
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.complex128])
def test_a_sparse_gradient_is_the_rows_that_it_stores(kind, dtype):
    dense = X.astype(dtype)
    assert_steps(kind(dense), dense, [0, 2])
    assert_steps(kind(dense[:, :1]), dense[:, :1], [2])
    assert_steps(kind(0 * dense), 0 * dense, [])


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_array])
def test_sparse_vectors(kind):
    assert_steps(kind(X[0]), X[0], [1, 4])
    assert_steps(fo.Outer(kind(X[0]), D[0]), np.outer(X[0], D[0]), [1, 4])


def test_repeated_and_unsorted_entries_are_summed():
    a = sparse.csr_array(([1.0, 2, 4, 0], [2, 0, 2, 1], [0, 3, 3, 4]), (3, 4))
    assert_steps(a, a.toarray(), [0, 2])
    assert_steps(fo.Outer(a, D), a.T @ D, [0, 1, 2])
    assert a.indices.tolist() == [2, 0, 2, 1]


@each_format
@pytest.mark.parametrize(
    "b", [D, D[:, 0], D[:, :1], np.asfortranarray(D), D.astype(np.int8), 1j * D]
)
def test_a_sparse_factor_gives_the_rows_of_its_columns(kind, b):
    outer = fo.Outer(kind(X), b)
    assert_steps(outer, X.T @ b, [0, 1, 4])
    np.testing.assert_array_equal(np.asarray(outer), X.T @ b)


def test_a_dense_left_factor_gives_every_row():
    assert_steps(fo.Outer(X, D[:, 0]), X.T @ D[:, 0], ...)
    assert_steps(fo.Outer(X, sparse.csr_array(D)), X.T @ D, ...)


def test_sums_and_multiples():
    outer, product = fo.Outer(sparse.csr_array(X), D), X.T @ D
    rows, stored = fo.Rows([3], [[7, 8]]), sparse.csr_array(product)
    spread = np.zeros((5, 2)) + rows
    assert_steps(-outer / 2, -product / 2, [0, 1, 4])
    assert_steps(outer + rows + outer, 2 * product + spread, [0, 1, 3, 4])
    assert_steps(stored + rows, product + spread, [0, 1, 3, 4])
    assert_steps(outer + fo.Outer(X, D) + stored, 3 * product, ...)
    assert_steps(spread + outer, spread + product, ...)
    spread -= outer
    np.testing.assert_array_equal(spread + product, np.zeros((5, 2)) + rows)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array, sparse.coo_array])
def test_a_sparse_factor_is_copied(kind):
    a, b = kind(X), D.copy()
    outer, total = fo.Outer(a, b), fo.Rows([], []) + a
    a.data[:], b[:] = np.nan, np.nan
    assert_steps(outer, X.T @ D, [0, 1, 4])
    assert_steps(total, X, [0, 2])


@pytest.mark.parametrize("with_dense", [False, True])
def test_micro_batches_survive_refilling_and_a_checkpoint(with_dense):
    p, a, b = np.zeros((5, 2)), sparse.csr_array(X), D.copy()
    opt = fo.SGD(p, lr=1, maximize=True)
    opt.accumulate(fo.Outer(a, b, copy=False))
    a.data *= 2
    opt.accumulate(fo.Outer(a, b, copy=False))
    opt.accumulate(np.ones((5, 2)) if with_dense else None)
    a.indices[:], b[:] = 3, np.nan
    file = saved(opt)
    resumed = fo.SGD(q := np.zeros((5, 2)), lr=1, maximize=True)
    resumed.load(file)
    for optimizer, weights in (opt, p), (resumed, q):
        optimizer.step(fo.Rows([3], [[0, 0]]))
        np.testing.assert_array_equal(weights, 3 * X.T @ D + with_dense)


def test_no_row_of_the_dense_factor_is_repeated():
    a, b = sparse.csr_array(np.ones((4, 500))), np.ones((4, 1000))
    opt = fo.SGD(p := np.zeros((500, 1000)), lr=1)
    with traced_memory() as memory:
        opt.accumulate(fo.Outer(a, b) + fo.Outer(a, b) + fo.Rows([0], 0 * b[:1]))
        opt.step(fo.Outer(a, b) / 2)
    assert memory.peak < p.nbytes / 4
    assert (p == -10).all()


def damaged(kind, **arrays):
    matrix = kind(X)
    for name, values in arrays.items():
        setattr(matrix, name, np.array(values))
    return matrix


@pytest.mark.parametrize(
    "matrix",
    [
        damaged(sparse.csr_array, indptr=[0, 2, 1, 5]),
        damaged(sparse.csr_array, indptr=[1, 2, 2, 5]),
        damaged(sparse.csr_array, indptr=[0, 2, 2, 2**40]),
        damaged(sparse.csr_array, indptr=[0, 5]),
        damaged(sparse.csr_array, indices=[1, 4, 0, 1, 5]),
        damaged(sparse.csr_array, indices=[1, 4, 0, 1, -1]),
        damaged(sparse.csr_array, indices=[1.5, 4, 0, 1, 4]),
        damaged(sparse.csr_array, data=[1.0]),
        damaged(sparse.csr_array, data=[1, 1, 1, 1, np.nan]),
        damaged(sparse.csc_array, indices=[2, 0, 2, 0, 10**9]),
        damaged(sparse.coo_array, row=[0, 0, 2, 2, 10**9]),
        damaged(sparse.coo_array, data=[1.0]),
    ],
)
@pytest.mark.parametrize("is_factor", [False, True])
def test_a_malformed_matrix_is_refused_by_name(matrix, is_factor):
    params = {"b": np.ones(2), "W": np.ones((5, 2) if is_factor else (3, 5))}
    opt = fo.Adagrad(params)
    with refused((ValueError, TypeError, IndexError, FloatingPointError), "'W'", params, opt):
        opt.step({"b": np.ones(2), "W": fo.Outer(matrix, D) if is_factor else matrix})


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda a: a, "'W' has shape (3, 5) but its parameter has shape (6, 2)"),
        (lambda a: fo.Outer(a, D), "'W' has shape (5, 2) but its parameter has shape (6, 2)"),
        (lambda a: fo.Outer(a, D) + fo.Rows([5], D[:1]), "'W' has shape (5, 2) but"),
        (lambda a: fo.Outer(a, D[1:]), "'W' has factors of shapes (3, 5) and (2, 2)"),
        (lambda a: fo.Outer(a, D) + fo.Outer(a[:, 1:], D), "'W' adds gradients with different"),
        (lambda a: fo.Outer(a, D) + np.ones((6, 2)), "the gradient has 5 rows of shape (2,) but"),
    ],
)
def test_a_wrong_shape_is_refused(gradient, message):
    params = {"W": np.ones((6, 2))}
    with refused(ValueError, message, params):
        fo.SGD(params).step({"W": gradient(sparse.csr_array(X))})
