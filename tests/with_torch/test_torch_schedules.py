"""Our schedules against torch's schedulers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.optim import lr_scheduler as theirs

import fastoptim as fo
from fastoptim import schedules as ours

LR, STEPS = 0.3, 40


def warm_cosine(opt):
    phases = [theirs.LinearLR(opt, 1e-300, 1, 10), theirs.CosineAnnealingLR(opt, 30)]
    return theirs.SequentialLR(opt, phases, [10])


def torch_rates(make_scheduler, halve_at=None):
    opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=LR)
    scheduler, rates = make_scheduler(opt), []
    for k in range(STEPS):
        if k == halve_at:
            opt.param_groups[0]["lr"] *= 0.5
        rates.append(opt.param_groups[0]["lr"])
        opt.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("schedule", "make_scheduler"),
    [
        (ours.exponential(LR, 0.9), lambda opt: theirs.ExponentialLR(opt, 0.9)),
        (ours.exponential(LR, 0.5, 7), lambda opt: theirs.StepLR(opt, 7, 0.5)),
        (ours.piecewise([3, 9], [LR, 0.03, 0.003]), lambda opt: theirs.MultiStepLR(opt, [3, 9])),
        (ours.linear(LR / 4, LR, 9), lambda opt: theirs.LinearLR(opt, 0.25, 1, 9)),
        (ours.cosine(LR, STEPS, 0.01), lambda opt: theirs.CosineAnnealingLR(opt, STEPS, 0.01)),
        (ours.one_cycle(LR, STEPS), lambda opt: theirs.OneCycleLR(opt, LR, STEPS)),
        (
            ours.one_cycle(LR, STEPS, 0.11),
            lambda opt: theirs.OneCycleLR(opt, LR, STEPS, pct_start=0.11),
        ),
        (ours.warmup(ours.cosine(LR, 30), 10), warm_cosine),
    ],
    ids=lambda value: repr(value).partition("(")[0].partition(" at ")[0],
)
def test_the_same_rates(schedule, make_scheduler):
    expected = torch_rates(make_scheduler)
    assert_allclose([*map(schedule, range(STEPS))], expected, rtol=1e-11, atol=1e-200)


def test_halving_in_mid_run_scales_the_rest_as_in_torch():
    opt, rates = fo.SGD(np.zeros(1), ours.cosine(LR, STEPS)), []
    for k in range(STEPS):
        if k == 15:
            opt.lr_scale *= 0.5
        rates.append(opt.lr)
        opt.step([0])
    expected = torch_rates(lambda opt: theirs.CosineAnnealingLR(opt, STEPS), halve_at=15)
    assert_allclose(rates, expected, rtol=1e-11)


def test_lambda_lr_saves_and_resumes_one_of_our_schedules():
    def scheduler():
        return theirs.LambdaLR(torch.optim.SGD([torch.ones(1)], lr=2), ours.linear(1, 0, 4))

    first, resumed = scheduler(), scheduler()
    first.optimizer.step()
    first.step()
    resumed.load_state_dict(first.state_dict())
    resumed.optimizer.step()
    resumed.step()
    assert resumed.get_last_lr() == [1]


def test_betas_given_as_a_tensor_are_copied_and_can_be_scheduled():
    opt = fo.Adam(np.ones(1), betas=(betas := torch.tensor([0.5, 0.75])))
    betas[0] = 0
    assert opt.betas == (0.5, 0.75)
    opt.betas = (0.25, 0.75)
    opt.step(np.ones(1))
    assert opt.state_dict()["state"][""]["m"] == 0.75
