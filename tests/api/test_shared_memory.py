"""Tied weights are refused and disjoint views are not, however they interleave."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from observing import refused

import fastoptim as fo

TIED = "share memory (list a tied weight once and add its gradients"
OVERWRITTEN = "share memory (the step would overwrite the gradient; pass a copy of it)"
A = np.ones((4, 4))
B = np.ones(10)


@pytest.mark.parametrize(
    "params",
    [
        [A, A],
        [A, A.T],
        [B[:6], B[4:]],
        [B[::2], B[::-3]],
        [A[1], A[:, 2]],
        [B[:1], B.view("f")[1:2]],
    ],
)
def test_tied_weights_are_refused(params):
    with pytest.raises(ValueError, match=r"parameter '[01]' and parameter '[01]' share memory"):
        fo.SGD(params)


def test_weights_that_become_tied_are_refused_at_every_step():
    params = [np.ones(3), np.ones(3)]
    opt = fo.Adam(params)
    opt.step([np.ones(3), np.ones(3)])
    params[1] = params[0][::-1]
    for _ in range(2):
        with refused(ValueError, TIED, params, opt):
            opt.step([np.ones(3), None])


def test_a_gradient_that_is_a_parameter_is_refused_at_every_step():
    params = [np.ones(3), np.ones(3)]
    opt = fo.Adam(params)
    for grads in [
        params,
        params,
        params[::-1],
        [np.ones(3), fo.Rows([0, 2], params[0][:2], copy=False)],
    ]:
        with refused(ValueError, OVERWRITTEN, params, opt):
            opt.step(grads)


def test_a_parameter_rebound_onto_the_last_gradient_is_refused():
    params, g = [np.ones(3)], np.ones(3)
    opt = fo.Adam(params)
    opt.step([g])
    params[0] = g
    with refused(ValueError, OVERWRITTEN, params, opt):
        opt.step([g])


def test_gradients_may_share_memory_with_each_other():
    table = np.ones((3, 3))
    fo.SGD([table[:, 0], table[:, 1]], lr=1).step([table[:, 2], table[:, 2]])
    assert_array_equal(table, [[0, 0, 1]] * 3)


@pytest.mark.parametrize(
    ("n", "cut"),
    [
        (2000, lambda m: list(m.T)),
        (2000, lambda m: [m[:, 0], *m[:, 1:]]),
        (300, lambda m: [part for i in range(len(m)) for part in (m[i:, i], m[i, i + 1 :])]),
    ],
    ids=["columns", "a column and rows", "triangles"],
)
def test_many_pieces_of_a_matrix(n, cut):
    matrix = np.zeros((n, n), np.float32)
    pieces = cut(matrix)
    fo.SGD(pieces, lr=1).step([np.broadcast_to(np.float32(1), piece.shape) for piece in pieces])
    assert_array_equal(matrix, -1)
    with refused(ValueError, TIED):
        fo.SGD([*pieces, matrix[150, 201:202]])


def test_too_many_interleaved_arrays_are_refused_by_name():
    flat = np.zeros(4000)
    pairs = [flat[i : 4000 - i : 3999 - 2 * i] for i in range(2000)]
    with pytest.raises(ValueError, match=r"parameter '\d+' are among more than 250,000 pairs"):
        fo.SGD(pairs)


SIZE = 72


@st.composite
def view_makers(draw):
    """A function that reshapes, slices and transposes a flat buffer."""
    shape = draw(st.sampled_from([(72,), (6, 12), (6, 12), (9, 8), (3, 4, 6)]))
    index = []
    for n in shape:
        start, step = draw(st.integers(0, n - 1)), draw(st.sampled_from([1, 2, 3, 5, -1, -2]))
        stop = start + step * draw(st.integers(1, 4))
        index.append(slice(start, stop if stop >= 0 else None, step))
    axes = draw(st.permutations(range(len(shape))))
    return lambda flat: flat.reshape(shape)[tuple(index)].transpose(axes)


def cells(make):
    return set(make(np.arange(SIZE)).ravel().tolist())


@settings(max_examples=250)
@given(st.lists(view_makers(), min_size=2, max_size=4))
def test_parameters_are_refused_exactly_when_they_share_an_element(makers):
    flat = np.zeros(SIZE)
    params = [make(flat) for make in makers]
    if any(cells(a) & cells(b) for a, b in itertools.combinations(makers, 2)):
        with refused(ValueError, TIED):
            fo.SGD(params)
        return
    fo.Momentum(params, lr=1, beta=0).step([np.ones(p.shape) for p in params])
    covered = set().union(*map(cells, makers))
    assert flat.tolist() == [-(i in covered) for i in range(SIZE)]


@settings(max_examples=150)
@given(view_makers(), st.lists(view_makers(), min_size=1, max_size=3))
def test_gradients_are_refused_exactly_when_they_share_an_element(weights, gradients):
    flat = np.ones(SIZE)
    params = [weights(flat), *(np.ones(make(flat).shape) for make in gradients)]
    opt = fo.SGD(params, lr=1)
    grads = [np.ones(params[0].shape), *(make(flat) for make in gradients)]
    if any(cells(weights) & cells(make) for make in gradients):
        with refused(ValueError, OVERWRITTEN, flat, params):
            opt.step(grads)
        return
    opt.step(grads)
    assert not any(p.any() for p in params)
    assert flat.sum() == SIZE - params[0].size
