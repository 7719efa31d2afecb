"""The training and evaluation modes of schedule-free AdamW."""

import copy

import pytest
import torch
from adapter_pair import assert_same_bits, parameters, params_of, run, snapshot, through_a_file
from schedulefree import AdamWScheduleFree

from fastoptim.torch import ScheduleFreeAdamW

CLOSE = {"rtol": 1e-9, "atol": 1e-9}


def trained(kind=ScheduleFreeAdamW, params=None):
    optimizer = kind(params or parameters(), lr=0.05)
    optimizer.train()
    return run(optimizer, 10)


def test_each_mode_has_the_originals_weights():
    pair = trained(), trained(AdamWScheduleFree)
    for mode in ("eval", "eval", "train", "train"):
        for optimizer in pair:
            getattr(optimizer, mode)()
        torch.testing.assert_close(*map(params_of, pair), **CLOSE)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_step_in_evaluation_mode_is_refused(fresh):
    optimizer = ScheduleFreeAdamW(parameters()) if fresh else trained()
    if not fresh:
        optimizer.eval()
    before = snapshot(optimizer), optimizer.param_groups[0]["k"]
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\) first"):
        run(optimizer, 1)
    assert_same_bits((snapshot(optimizer), optimizer.param_groups[0]["k"]), before)


@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
@pytest.mark.parametrize("saver", [ScheduleFreeAdamW, AdamWScheduleFree])
@pytest.mark.parametrize("loader", [ScheduleFreeAdamW, AdamWScheduleFree])
def test_resuming_from_either_mode(saved_in, loaded_in, saver, loader):
    saved = trained(saver)
    getattr(saved, saved_in)()
    resumed = loader(copy.deepcopy(params_of(saved)))
    getattr(resumed, loaded_in)()
    resumed.load_state_dict(through_a_file(saved.state_dict()))
    resumed.train()
    expected = run(trained(AdamWScheduleFree), 5, 10)
    torch.testing.assert_close(snapshot(run(resumed, 5, 10)), snapshot(expected), **CLOSE)


def test_evaluating_often_does_not_wear_bfloat16_weights():
    optimizer = trained(params=parameters([(1000,)], torch.bfloat16))
    (before,), (p,) = snapshot(optimizer)[0], params_of(optimizer)
    for _ in range(20):
        optimizer.eval()
        assert not torch.equal(p, before)
        optimizer.train()
    assert (p != before).sum() < 30
    torch.testing.assert_close(p, before, rtol=2**-7, atol=1e-4)


def test_weights_widened_since_the_last_step_keep_their_precision():
    optimizer = trained(params=parameters([(9,)], torch.float32))
    (p,) = params_of(optimizer)
    p.data = p.data.double() + 1e-10
    before = p.detach().clone()
    optimizer.eval()
    optimizer.train()
    torch.testing.assert_close(p.data, before, rtol=0, atol=1e-14)


def test_an_infinite_mask_stays():
    mask = torch.tensor([-torch.inf, 1.0], requires_grad=True)
    optimizer = trained(params=[mask])
    optimizer.eval()
    optimizer.train()
    assert mask[0] == -torch.inf


def test_a_new_group_takes_the_present_mode():
    optimizer, alone = trained(), trained()
    optimizer.zero_grad()
    optimizer.add_param_group({"params": parameters()})
    del optimizer.param_groups[0]
    for each in (run(optimizer, 10), alone):
        each.eval()
    torch.testing.assert_close(params_of(optimizer), params_of(alone), **CLOSE)


def test_state_that_does_not_fit_moves_no_weight():
    optimizer = trained()
    optimizer.state[params_of(optimizer)[1]]["z"] = torch.zeros(2)
    before = [p.detach().clone() for p in params_of(optimizer)]
    with pytest.raises(RuntimeError, match="its state 'z' has"):
        optimizer.eval()
    assert_same_bits([p.detach() for p in params_of(optimizer)], before)
    assert optimizer.param_groups[0]["train_mode"]
