"""`ReduceOnPlateau` lowers the rate of every group."""

import numpy as np
import pytest

import fastoptim as fo
from fastoptim.training import ReduceOnPlateau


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
