"""The edges of `bounds`. test_stages.py combines it with the other options."""

import numpy as np
import pytest
from array_cases import bfloat16, widened
from optimizer_table import each_class

import fastoptim as fo


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@each_class
def test_weights_and_their_average_stay_within_bounds(variant, dtype):
    rng = np.random.default_rng(0)
    p, sign = np.full((20, 30), 0.2, dtype), rng.choice([-1, 1], (20, 30))
    opt = variant.build(p, lr=1, ema=0.9, bounds=(0.1, 0.3))
    low, high = np.float32([0.1, 0.3])
    for _ in range(30):
        opt.step(100 * sign + rng.normal(size=p.shape))
        assert low <= widened(p).min() <= widened(p).max() <= high
        with opt.averaged():
            assert low <= widened(p).min() <= widened(p).max() <= high
    assert np.ptp(widened(p)) > 0.1


def test_bounds_that_arrive_late_hold_for_a_schedule_free_average():
    p = np.full(2, -1.0)
    opt = fo.ScheduleFreeAdamW(p, lr=1)
    opt.step(np.zeros(2))
    opt.bounds = (0, None)
    for _ in range(2):
        opt.step([-1, 1])
        with opt.averaged():
            assert (p >= 0).all()
