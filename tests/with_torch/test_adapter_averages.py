"""`ema=` and `clip_value=`, against torch's step with the formula beside it."""

import copy

import pytest
import torch
from adapter_pair import (
    Pair,
    assert_same_bits,
    averages,
    every_case,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    through_a_file,
)
from interrupting import interrupts
from torch.testing import assert_close

import fastoptim.torch as ft


def mean_of(history, decay):
    shares = [decay**age for age in reversed(range(len(history)))]
    return [
        sum(share * p for share, p in zip(shares, values, strict=True)) / sum(shares)
        for values in zip(*history, strict=True)
    ]


@every_case
def test_the_average_follows_parameters_that_start_late_and_rest(name, options):
    pair, history = Pair(name, options, ema=0.7), []
    for step in range(8):
        for optimizer in pair:
            give_gradients(optimizer, step)
            first, second, scalar, _ = params_of(optimizer)
            first.grad = first.grad if step not in (2, 3, 7) else None
            second.grad = second.grad if step > 2 and not second.grad.is_sparse else None
            scalar.grad = None if scalar.grad.is_sparse else scalar.grad
            optimizer.step()
        history.append(snapshot(pair.theirs)[0])
        before = snapshot(pair.ours)
        assert_close(averages(pair.ours), mean_of(history, 0.7))
        assert_same_bits(snapshot(pair.ours), before)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_new_ema_does_not_reach_the_steps_that_were_put_off(sparse):
    def average(rests):
        p = torch.nn.Parameter(torch.zeros(2, 1, dtype=torch.float64))
        optimizer, found = ft.SGD([p], lr=1, ema=0.5), []
        for step in range(12):
            optimizer.param_groups[0]["ema"] = 0.5 if step < 8 else 0.99
            found += averages(optimizer)
            p.grad = torch.full_like(p, step < 3)
            if rests and (sparse or step >= 3):
                p.grad = p.grad.to_sparse(1) if sparse else None
            optimizer.step()
        return found

    assert_close(average(rests=True), average(rests=False))


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_rows_without_a_gradient_are_averaged_too(options, dtype):
    pair, history = (
        Pair("SGD", options | {"lr": 0.5}, lambda: parameters([(6, 2)], dtype), ema=0.6),
        [],
    )
    for step in range(8):
        for optimizer in pair:
            dense = torch.zeros(6, 2, dtype=dtype).index_fill_(0, torch.tensor(step % 5), 1)
            is_dense = step in (0, 4) or optimizer is pair.theirs
            params_of(optimizer)[0].grad = dense if is_dense else dense.to_sparse(1)
            optimizer.step()
        history.append(snapshot(pair.theirs)[0])
        assert_close(averages(pair.ours), mean_of(history, 0.6))


def test_a_bfloat16_parameter_has_a_float32_average_that_resumes():
    first, second = (ft.AdamW(parameters(dtype=torch.bfloat16), 0.1, ema=0.9) for _ in range(2))
    second.load_state_dict(through_a_file(run(first, 3).state_dict()))
    for p, q in zip(params_of(first), params_of(second), strict=True):
        q.data.copy_(p)
        assert second.state[q]["average"].dtype is torch.float32
    copied = copy.deepcopy(first)
    ends = [averages(run(optimizer, 2, 3)) for optimizer in (first, second, copied)]
    assert_same_bits(ends[1:], [ends[0]] * 2)


def test_a_skipped_step_is_not_averaged():
    skipping, plain = (run(ft.SGD(parameters(), 1.0, ema=0.5, nonfinite="skip"), 2) for _ in "ab")
    params_of(skipping)[0].grad[0] = torch.nan
    skipping.step()
    assert_same_bits(averages(skipping), averages(plain))


def test_keywords_in_a_group_apply_to_that_group():
    params = [torch.zeros(3, requires_grad=True) for _ in range(3)]
    optimizer = ft.SGD([{"params": params[:1], "ema": 0.5}, {"params": params[1:2]}], lr=1.0)
    optimizer.add_param_group({"params": params[2:], "clip_value": 2.0})
    for p in params:
        p.grad = torch.tensor([-3.0, 0, 3])
    optimizer.step(), optimizer.step()
    assert [p[0].item() for p in averages(optimizer)] == pytest.approx([5, 6, 4])
    assert [set(state) for state in optimizer.state.values()] == [{"average"}]

    optimizer.param_groups[0].update(ema=None, clip_value=1.0)
    optimizer.step()
    assert params[0][0] == 7
    with pytest.raises(RuntimeError, match="needs an optimizer or a group with ema"):
        averages(optimizer)


@every_case
def test_clip_value_is_torchs(name, options):
    pair = Pair(name, options, clip_value=0.3)
    for step in range(3):
        run(pair.ours, 1, step)
        give_gradients(pair.theirs, step)
        for p in params_of(pair.theirs):
            (p.grad.values() if p.grad.is_sparse else p.grad).clamp_(-0.3, 0.3)
        pair.theirs.step()
    pair.check()


def test_the_weights_come_back_whatever_the_block_does():
    optimizer = run(ft.Adam(parameters(), 0.1, ema=0.9), 3)
    before, p = snapshot(optimizer), params_of(optimizer)[0]
    for action in (optimizer.step, lambda: averages(optimizer)):
        with (
            pytest.raises(RuntimeError, match="inside `with optimizer"),
            optimizer.averaged(),
        ):
            action()
    with torch.inference_mode(), optimizer.averaged():
        p.mul_(2)
    with optimizer.averaged():
        p.data = p.data.clone()
    assert_same_bits(snapshot(optimizer), before)

    with pytest.raises(ValueError, match="cannot take its weights back"), optimizer.averaged():
        p.data = torch.zeros(1)
    assert_same_bits(snapshot(optimizer)[0][1:], before[0][1:])


def test_autograd_sees_the_weights_change():
    optimizer = run(ft.Adam(parameters(), ema=0.9), 2)
    with optimizer.averaged():
        loss = params_of(optimizer)[0].square().sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_ctrl_c_leaves_the_weights():
    optimizer = run(ft.Adam(parameters([(500,)] * 20), 0.1, ema=0.9), 3)
    before = snapshot(optimizer)

    def look():
        with optimizer.averaged():
            pass

    for _ in interrupts(look):
        assert torch.is_grad_enabled()
        assert_same_bits(snapshot(optimizer), before)
    run(optimizer, 1)


@pytest.mark.parametrize("until", [99, -1, [0, 0], [[0] * 5]])
def test_a_clock_that_does_not_fit_is_refused(until):
    optimizer = run(ft.Adam(parameters(), ema=0.9), 2)
    optimizer.state[params_of(optimizer)[0]]["average_until"] = torch.tensor(until)
    before = snapshot(optimizer)
    for action in (optimizer.step, lambda: averages(optimizer)):
        with pytest.raises(ValueError, match="'average_until' that does not fit"):
            action()
    assert_same_bits(snapshot(optimizer), before)


def test_a_bfloat16_run_comes_back_from_torchs_class():
    """259 is 260 in bfloat16."""
    ours = run(ft.AdamW(parameters([(3,)], torch.bfloat16), ema=0.9), 259)
    expected, theirs = averages(ours), torch.optim.AdamW(params_of(ours))
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_close(averages(ours), expected)
    assert snapshot(run(ours, 1))[1][0]["average_until"] == 260
