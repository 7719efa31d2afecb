"""`averaged(model, batches)` evaluates the average with running statistics that suit it."""

import copy

import pytest
import torch
from adapter_pair import assert_same_bits
from torch import nn
from torch.optim.swa_utils import update_bn

import fastoptim.torch as ft

BATCHES = [*torch.randn(3, 16, 4, generator=torch.Generator().manual_seed(0)).double()]


def trained(kind=ft.Adam, **options):
    torch.manual_seed(0)
    layers = nn.Linear(4, 5), nn.Dropout(), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.BatchNorm1d(5)
    model = nn.Sequential(*layers).double()
    optimizer = kind(model.parameters(), 0.1, **options)
    getattr(optimizer, "train", int)()
    for x in BATCHES * 2:
        optimizer.zero_grad()
        (model(x)[:, :4] - x).square().mean().backward()
        optimizer.step()
    return model, optimizer


def everything_of(model):
    modes = [(module.training, getattr(module, "momentum", 0)) for module in model.modules()]
    return copy.deepcopy(model.state_dict()), modes


@pytest.mark.parametrize("form", [lambda x: x, lambda x: [x, "labels"], lambda x: {"input": x}])
@pytest.mark.parametrize(("kind", "options"), [(ft.Adam, {"ema": 0.8}), (ft.ScheduleFreeAdamW, {})])
def test_it_equals_update_bn_on_a_copy_without_dropout(kind, options, form):
    model, optimizer = trained(kind, **options)
    before, random_state = everything_of(model), torch.get_rng_state()
    with optimizer.averaged():
        truth = copy.deepcopy(model)
    stale = truth.eval()(BATCHES[0])
    truth[1] = nn.Identity()
    update_bn(BATCHES, truth)
    with optimizer.averaged(model, map(form, BATCHES)):
        torch.testing.assert_close(model(BATCHES[0]), truth(BATCHES[0]))
        assert not torch.allclose(model(BATCHES[0]), stale, atol=0.01)
    rounding = 1e-15 if kind is ft.ScheduleFreeAdamW else 0
    torch.testing.assert_close(everything_of(model), before, rtol=0, atol=rounding)
    assert torch.equal(torch.get_rng_state(), random_state)
    optimizer.step()


def test_a_frozen_layer_keeps_its_statistics():
    model, optimizer = trained(ema=0.8)
    means = [model[2].eval().running_mean.clone(), model[4].running_mean.clone()]
    with optimizer.averaged(model, BATCHES):
        assert torch.equal(model[2].running_mean, means[0])
        assert not torch.equal(model[4].running_mean, means[1])
    assert [model[2].training, model[4].training] == [False, True]


@pytest.mark.parametrize(
    ("batches", "error"),
    [([], "batches is empty"), ([BATCHES[0], BATCHES[0].T], "shapes"), (None, "model and batches")],
)
def test_a_failure_changes_nothing(batches, error):
    model, optimizer = trained(ema=0.8)
    before = everything_of(model)
    with pytest.raises(Exception, match=error), optimizer.averaged(model, batches):
        pass
    assert_same_bits(everything_of(model), before)
