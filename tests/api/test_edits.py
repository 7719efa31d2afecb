"""Weights that the user sets between steps stay set, and enter an average from that step on."""

import ml_dtypes
import numpy as np
import pytest
from observing import refused, saved

import fastoptim as fo


def average_of(opt, name=...):
    with opt.averaged():
        return np.array(opt.params[name], np.float64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("resumes", [False, True])
def test_schedule_free_keeps_an_edit(dtype, resumes):
    opt = fo.ScheduleFreeAdamW(np.ones(3, dtype))
    for _ in range(3):
        opt.step(np.ones(3))
    opt.params[:] = 5
    if resumes:
        file = saved(opt)
        opt = fo.ScheduleFreeAdamW(np.zeros(3, dtype))
        opt.load(file)
    for _ in range(1000):
        opt.step(np.zeros(3))
    np.testing.assert_allclose([opt.params.astype(float), average_of(opt)], 5, atol=0.01)


def test_schedule_free_refuses_a_new_first_beta():
    opt = fo.ScheduleFreeAdamW({"w": np.ones(1)})
    opt.betas = (0.8, 0.9)
    opt.step({"w": [1]})
    with refused(ValueError, "betas[0]", opt):
        opt.betas = (0.5, 0.9)
    with refused(ValueError, "betas[0]", opt):
        opt.groups = [fo.Group("w", betas=(0.5, 0.9))]
    opt.betas = (0.8, 0.99)


def test_schedule_free_does_not_drift_in_bfloat16():
    rng = np.random.default_rng(0)
    target = rng.normal(size=200).astype(np.float32)
    opt = fo.ScheduleFreeAdamW(np.zeros(200, ml_dtypes.bfloat16), lr=0.01)
    for noise in 0.1 * rng.standard_normal((10_000, 200), np.float32):
        opt.step(opt.params.astype(np.float32) - target + noise)
    assert np.sqrt(np.mean((average_of(opt) - target) ** 2)) < 0.004


@pytest.mark.parametrize("groups", [None, [fo.Group("w", frozen=True)]], ids=["idle", "frozen"])
def test_an_edit_of_a_parameter_without_gradients_is_one_step_old(groups):
    opt = fo.SGD({"w": np.zeros(1)}, ema=0.99, groups=groups)
    for step in range(501):
        opt.params["w"][:] = step == 500
        opt.step({"w": None})
    assert average_of(opt, "w") == pytest.approx(0.01 / (1 - 0.99**501))


def test_a_skipped_step_does_not_put_the_average_off():
    opt = fo.SGD(np.zeros(1), ema=0.5, nonfinite="skip")
    opt.step(fo.Rows([0], [np.nan]))
    for value in (0, 0, 7):
        opt.params[:] = value
        opt.step(None)
    assert average_of(opt) == pytest.approx(4)


def test_rows_that_were_put_off_keep_their_ema_through_a_load():
    opt = fo.SGD(np.zeros(2), lr=1, ema=0.5)
    opt.step(fo.Rows([1], [1]))
    opt.step(fo.Rows([0], [-1]))
    for _ in range(20):
        opt.step(fo.Rows([1], [0]))
    file = saved(opt)
    slower = fo.SGD(np.zeros(2), lr=1, ema=0.999)
    slower.load(file, strict=False)
    assert average_of(slower)[0] == pytest.approx((1 - 0.5**21) / (1 - 0.5**22), abs=1e-9)
