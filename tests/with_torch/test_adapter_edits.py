"""Runs that the user edits, rebuilds or restores between steps."""

import copy

import pytest
import torch
from adapter_pair import averages, parameters, params_of, run, through_a_file
from torch.nn import Parameter

import fastoptim.torch as ft


def test_an_edit_of_an_idle_parameter_has_its_true_age():
    p = Parameter(torch.zeros(1))
    optimizer, p.grad = ft.SGD([p], lr=1, ema=0.9), torch.ones(1)
    for _ in range(10):
        optimizer.step()
        p.grad = None
    p.data.fill_(100)
    optimizer.step()
    assert averages(optimizer)[0].item() == pytest.approx(-1 + 101 * 0.1 / (1 - 0.9**11))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("resumes", ["never", "after the edit", "before it", "before the weights"])
def test_schedule_free_keeps_an_edit(dtype, resumes):
    p = Parameter(torch.ones(3, dtype=dtype))
    (optimizer := ft.ScheduleFreeAdamW([p])).train()
    run(optimizer, 3)
    p.data.add_(4 * (resumes != "before it"))
    if resumes != "never":
        saved, weights = through_a_file(optimizer.state_dict()), p.detach().clone()
        p.data.mul_(resumes != "before the weights")
        (optimizer := ft.ScheduleFreeAdamW([p])).load_state_dict(saved)
        p.data.copy_(weights + 4 * (resumes == "before it"))
    p.grad.zero_()
    for _ in range(300):
        optimizer.step()
    optimizer.eval()
    assert p.tolist() == pytest.approx([5] * 3, abs=0.04)


def test_an_edit_of_a_parameter_that_was_always_frozen_is_one_step_old():
    optimizer = ft.SGD([p := torch.zeros(1)], ema=0.99)
    for step in range(501):
        p.fill_(step == 500)
        optimizer.step()
    assert averages(optimizer)[0].item() == pytest.approx(0.01 / (1 - 0.99**501))


@pytest.mark.parametrize("how", ["z too", "z replaced", "undone after a state dict"])
def test_schedule_free_does_not_follow_an_edit_twice(how):
    (optimizer := ft.ScheduleFreeAdamW([p := torch.ones(3)], lr=0.01)).train()
    run(optimizer, 1 if how == "z too" else 3)
    weights, state = p.clone(), optimizer.state[p]
    p.add_(4)
    if how == "z too":
        state["z"].add_(4)
    elif how == "z replaced":
        state["z"] = state["z"] + 4
    else:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        p.copy_(weights)
    before = p.clone()
    p.grad.zero_()
    for _ in range(100):
        optimizer.step()
    torch.testing.assert_close(p, before, atol=0.05, rtol=0)


def test_schedule_free_takes_a_new_first_beta_only_at_the_average():
    (optimizer := ft.ScheduleFreeAdamW(parameters([(3,)]), lr=0.1)).train()
    (group,), (p,) = run(optimizer, 5).param_groups, params_of(optimizer)
    group["betas"] = (0.5, 0.999)
    for action in (optimizer.step, optimizer.eval, optimizer.state_dict):
        with pytest.raises(ValueError, match=r"betas\[0\] was 0.9 and is 0.5"):
            action()
    group["betas"] = (0.9, 0.999)
    optimizer.eval()
    average, group["betas"] = p.detach().clone(), (0.5, 0.999)
    optimizer.train()
    optimizer.eval()
    torch.testing.assert_close(p.detach(), average)


def test_parameters_made_in_inference_mode_move_to_their_average_and_load():
    with torch.inference_mode():
        (optimizer := ft.ScheduleFreeAdamW([p := torch.zeros(3)], lr=0.1)).train()
        before = run(optimizer, 3) and p.clone()
        optimizer.eval()
        optimizer.load_state_dict(optimizer.state_dict())
    assert (p != before).all()


@pytest.mark.parametrize("action", [ft.SGD.state_dict, copy.deepcopy])
def test_the_averages_cannot_be_saved_as_the_run(action):
    optimizer = run(ft.SGD(parameters(), ema=0.9), 2)
    with optimizer.averaged(), pytest.raises(RuntimeError, match=r"inside `with optimizer\.av"):
        action(optimizer)


def test_a_row_that_is_reset_in_place_starts_its_average_again():
    optimizer = run(ft.Adam([p := torch.ones(3, 2)], lr=0, ema=0.9), 20)
    p[1] = 5
    for value in optimizer.state[p].values():
        value[1:2].zero_() if value.ndim else None
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(averages(run(optimizer, 1)), [p])


def test_pruned_and_appended_rows_have_their_own_averages():
    old = Parameter(torch.arange(6.0).reshape(3, 2) + 1)
    optimizer = run(ft.Adam([old], lr=0, ema=0.9), 20)
    new = Parameter(torch.cat([old[1:].detach(), torch.full((1, 2), 5.0)]))
    optimizer.param_groups[0]["params"] = [new]
    optimizer.state[new] = {
        key: value if key == "step" else torch.cat([value[1:], torch.zeros(1, 2)])
        for key, value in optimizer.state.pop(old).items()
    }
    torch.testing.assert_close(averages(run(optimizer, 1)), [new])


def test_int8_state_keeps_to_its_parameters_shape():
    def build(shape):
        return ft.Adam(parameters([shape], torch.float32), state_dtype="int8")

    optimizer = run(build((64, 128)), 1)
    with pytest.raises(ValueError, match=r"is for shape \(64, 128\)"):
        build((128, 64)).load_state_dict(through_a_file(optimizer.state_dict()))
    (state,) = optimizer.state.values()
    with pytest.raises(TypeError, match="cannot be indexed by the parameter's rows"):
        state["exp_avg"].clone().data[30] = 0
    state["exp_avg"].share_memory_()
    with pytest.raises(ValueError, match="int8 in shared memory"):
        optimizer.step()


def test_lion_loads_its_own_state_without_a_count_and_no_other():
    lion, twin = (run(ft.Lion(parameters()), steps) for steps in (0, 2))
    with pytest.raises(ValueError, match="so it is not that of Lion"):
        lion.load_state_dict(run(ft.AdamW(parameters()), 2).state_dict())
    saved = through_a_file(twin.state_dict())
    saved["state"] = {i: {"exp_avg": state["exp_avg"]} for i, state in saved["state"].items()}
    lion.load_state_dict(saved)
    for p, q in zip(params_of(lion), params_of(twin), strict=True):
        p.data.copy_(q)
    torch.testing.assert_close(params_of(run(lion, 2, 2)), params_of(run(twin, 2, 2)))


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_library_can_rebuild_the_optimizer_from_a_group(name):
    optimizer = run(getattr(ft, name)(parameters(), ema=0.9), 2)
    keywords = {key: v for key, v in optimizer.param_groups[0].items() if key != "params"}
    rebuilt = run(type(optimizer)(parameters(), **keywords), 2)
    torch.testing.assert_close(averages(rebuilt), averages(optimizer))
