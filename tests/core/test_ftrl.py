"""FTRL against algorithm 1 of its paper, which keeps other state than we do."""

import numpy as np
import pytest
from optimizer_table import each_precision

import fastoptim as fo


def by_the_paper(start, gradients, lr, beta, l1, l2):
    """A gradient of NaN stands for a feature that the example lacks."""
    w, z, n = start.copy(), -start * beta / lr, np.zeros_like(start)
    for gradient in gradients:
        for i in np.flatnonzero(~np.isnan(gradient)):
            g = gradient[i]
            z[i] += g - (np.sqrt(n[i] + g * g) - np.sqrt(n[i])) / lr * w[i]
            n[i] += g * g
            shrunk = 0 if abs(z[i]) <= l1 else z[i] - np.sign(z[i]) * l1
            w[i] = -shrunk / ((beta + np.sqrt(n[i])) / lr + l2)
    return w


@each_precision
@pytest.mark.parametrize(("beta", "l1", "l2"), [(1, 0, 0), (1, 2, 0), (0.1, 1, 3), (0, 3, 0.5)])
@pytest.mark.parametrize("share", [1, 0.1], ids=["dense", "rows"])
def test_it_follows_the_paper(isa, dtype, beta, l1, l2, share):
    rng = np.random.default_rng(0)
    start = rng.normal(0, 0.1, 67) * rng.integers(2, size=67)
    gradients = np.where(rng.random((60, 67)) < share, rng.normal(size=(60, 67)), np.nan)
    opt = fo.FTRL(p := start.astype(dtype), lr=0.3, beta=beta, l1=l1, l2=l2)
    for g in gradients:
        ids = np.flatnonzero(~np.isnan(g))
        opt.step(g if share == 1 else fo.Rows(ids, g[ids]))
    expected = by_the_paper(start, gradients, 0.3, beta, l1, l2)
    np.testing.assert_allclose(p, expected, rtol=0, atol=20 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(p == 0, expected == 0)
    assert not l1 or 0 < np.count_nonzero(p) < p.size


@pytest.mark.parametrize("beta", [0, 1])
def test_without_penalties_a_zero_gradient_moves_nothing(beta):
    p = np.float32([0, 1e-30, -3, 1e30, -np.inf])
    opt = fo.FTRL(p, beta=beta)
    for lr, g in (0.1, 0), (0.1, 1), (0.5, 0), (0, 1), (0.01, 0):
        opt.lr, before = lr, p.copy()
        opt.step(np.full(5, g))
        assert np.array_equal(p, before) == (lr * g == 0)


def test_a_weight_stays_zero_until_its_gradients_add_up_to_l1():
    opt = fo.FTRL(p := np.zeros(1), lr=1, l1=3.5)
    for _ in range(3):
        opt.step([1.0])
        assert p == 0
    opt.step([1.0])
    assert p == pytest.approx(-0.5 / (1 + 2))


def test_it_goes_on_from_edited_weights_and_at_a_new_rate():
    opt = fo.FTRL(p := np.zeros(2), l1=0.5)
    for _ in range(5):
        opt.step([-1.0, 1.0])
    p[0], opt.lr = 5, 0.001
    before = p.copy()
    opt.step([0.0, 0.0])
    np.testing.assert_allclose(p, before, rtol=1e-15)
