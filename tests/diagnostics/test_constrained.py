"""Least squares in a ball against the KKT conditions, closed forms and scipy.optimize."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize

from fastoptim.constrained import least_squares_in_ball


def problem(rows, columns, rank, decades=0, seed=0):
    rng = np.random.default_rng(seed)
    left = rng.normal(size=(rows, rank)) * np.logspace(0, -decades, rank)
    return left @ rng.normal(size=(rank, columns)), rng.normal(size=rows)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(*[st.integers(1, 8)] * 3, st.integers(0, 14), st.integers(0, 99), st.floats(-8, 8))
def test_the_kkt_conditions_hold(rows, columns, rank, decades, seed, log_radius):
    (A, b), radius = problem(rows, columns, rank, decades, seed), 10**log_radius
    x, multiplier = least_squares_in_ball(A, b, radius)
    assert multiplier >= 0
    assert norm(x) <= radius * (1 + 1e-15)
    assert multiplier == 0 or norm(x) == pytest.approx(radius, rel=1e-14)
    stationarity = A.T @ (A @ x - b) + 2 * multiplier * x
    assert norm(stationarity) <= 1e-13 * norm(A) * (norm(A) * norm(x) + norm(b))


@pytest.mark.parametrize("shape", [(9, 4, 4), (9, 4, 2), (3, 7, 3), (400, 7, 7), (400, 7, 3)])
def test_an_active_constraint_agrees_with_scipy_and_the_closed_form(shape):
    A, b = problem(*shape)
    x, multiplier = least_squares_in_ball(A, b, 0.05)
    assert_allclose(x, np.linalg.solve(A.T @ A + 2 * multiplier * np.eye(len(x)), A.T @ b))
    inside = {"type": "ineq", "fun": lambda x: 0.05**2 - x @ x}
    found = minimize(lambda x: norm(A @ x - b) ** 2 / 2, 0 * x, constraints=inside, tol=1e-13)
    assert_allclose(x, found.x, atol=1e-6)


@pytest.mark.parametrize("radius", [1e3, math.inf])
@pytest.mark.parametrize("shape", [(9, 4, 4), (9, 4, 2), (3, 7, 3), (400, 7, 7), (400, 7, 3)])
def test_an_inactive_constraint_gives_the_shortest_solution(shape, radius):
    A, b = problem(*shape)
    x, multiplier = least_squares_in_ball(A, b, radius)
    assert multiplier == 0
    assert_allclose(x, np.linalg.lstsq(A, b, rcond=None)[0])


@pytest.mark.parametrize(
    ("a", "b", "radius"),
    [
        (1, 1, 1),
        (1e150, 1e150, 1),
        (1e-150, 1e-150, 1),
        (1e-200, 1e200, 1),
        (1e200, 1e-100, 1e-301),
        (1, 1, 1e-300),
        (1e-100, 1e200, 1e299),
    ],
)
def test_any_scale(a, b, radius):
    x, multiplier = least_squares_in_ball(a * np.eye(2), [3 * b, 4 * b], radius)
    assert_allclose(x, [0.6 * radius, 0.8 * radius], 1e-13)
    expected = a * (5 * b / radius - a) / 2
    assert multiplier == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_column_in_tiny_units_still_counts():
    x, multiplier = least_squares_in_ball(np.diag([1, 1e-12]), [0.6, 1])
    assert_allclose(x, [0.6, 0.8], 1e-9)
    assert_allclose(multiplier, 1e-12 / 0.8 / 2, 1e-9)


@pytest.mark.parametrize("decades", [6, 12, 18, 60])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rows", [40, 400])
def test_columns_may_have_any_units(decades, seed, rows):
    A, b = problem(rows, 6, 6, seed=seed)
    units = np.random.default_rng(seed).permutation(np.logspace(-decades / 2, decades / 2, 6))
    free = np.linalg.lstsq(A, b, rcond=None)[0] / units
    assert_allclose(least_squares_in_ball(A * units, b, math.inf)[0], free, 1e-9)
    x, multiplier = least_squares_in_ball(A * units, b, norm(free) / 2)
    ridge = np.linalg.solve(A.T @ A + np.diag(2 * multiplier / units**2), A.T @ b) / units
    assert_allclose(x, ridge, 1e-9)
    assert norm(x) == pytest.approx(norm(free) / 2)


def test_graded_columns_that_repeat_or_are_zero_give_the_shortest_solution():
    x, _ = least_squares_in_ball([[1e9, 1e9, 0, 0], [0, 0, 0, 1e-9]], [4e9, 1e-9], 10)
    assert_allclose(x, [2, 2, 0, 1], 1e-12)


@pytest.mark.parametrize(
    ("A", "b", "radius", "multiplier"),
    [
        (np.eye(2), [1, 1], 0, math.inf),
        (np.eye(2), [0, 0], 0, 0),
        (np.zeros((3, 2)), [1, 1, 1], 1, 0),
        (np.zeros((0, 2)), [], 1, 0),
    ],
)
def test_where_the_solution_is_zero(A, b, radius, multiplier):
    x, found = least_squares_in_ball(A, b, radius)
    assert (x.tolist(), found) == ([0, 0], multiplier)


def test_tables_and_integers_give_the_same_and_are_not_written():
    A, b = np.array([[1.0, 2], [3, 4], [5, 7]]), np.array([9.0, 8, 7])
    A.flags.writeable = b.flags.writeable = False
    expected, _ = least_squares_in_ball(A, b)
    assert_allclose(least_squares_in_ball(pd.DataFrame(A), pd.Series(b))[0], expected, 1e-14)
    assert_array_equal(least_squares_in_ball(A.astype(np.int8), b.tolist())[0], expected)


@pytest.mark.parametrize(
    ("A", "b", "radius", "message"),
    [
        (np.eye(2), [1, 2, 3], 1, "2 rows but b has 3"),
        ([1, 2], [1, 2], 1, "A must be 2-dimensional"),
        (np.eye(2), [1, np.nan], 1, "b holds a NaN"),
        (1j * np.eye(2), [1, 2], 1, "real numbers"),
        (sparse.eye(2), [1, 2], 1, "toarray"),
        (np.eye(2), [1, 2], -1, "radius"),
        (np.eye(2), [1, 2], np.nan, "radius"),
    ],
)
def test_bad_input_is_named(A, b, radius, message):
    with pytest.raises((TypeError, ValueError), match=message):
        least_squares_in_ball(A, b, radius)
