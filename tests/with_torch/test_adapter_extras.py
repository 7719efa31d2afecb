"""What the replacements add to torch's: clipping, guards against NaN, and bfloat16."""

import copy

import pytest
import torch
from adapter_pair import (
    DENSE,
    Pair,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
)
from torch.nn import Parameter

import fastoptim.torch as ft


def poison(optimizer, value=torch.nan):
    give_gradients(optimizer, 99)
    params_of(optimizer)[1].grad[-1] = value


def versions(optimizer):
    return [p._version for p in params_of(optimizer)]


@pytest.mark.parametrize("limit", [0.5, 1e3])
def test_clip_norm_spans_the_groups_and_spares_the_gradients(limit):
    pair = Pair("SGD", {"lr": 0.5}, lambda: [{"params": p} for p in parameters()], clip_norm=limit)
    assert pair.ours.grad_norm is None
    for step in range(3):
        for optimizer in pair:
            give_gradients(optimizer, step)
        pair.ours.step()
        assert_same_bits(*([p.grad for p in params_of(optimizer)] for optimizer in pair))
        norm = torch.nn.utils.clip_grad_norm_(params_of(pair.theirs), limit)
        pair.theirs.step()
        assert pair.ours.grad_norm == pytest.approx(norm.item(), rel=1e-12)
    pair.check(1e-6)  # torch adds 1e-6 to the norm


def test_groups_must_agree_on_what_applies_to_the_whole_step():
    with pytest.raises(ValueError, match="clip_norm applies to the whole step"):
        ft.SGD([{"params": parameters(), "clip_norm": 1.0}, {"params": parameters()}])


@pytest.mark.parametrize("name", sorted(set(DENSE) - {"Lion"}))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_gradients_propagate_as_in_torch(name, value):
    pair = Pair(name).run(2)
    for optimizer in pair:
        poison(optimizer, value)
        optimizer.step()
    assert not params_of(pair.ours)[1][-1].isfinite()
    pair.check()


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_skipped_step_leaves_no_trace(earlier_steps):
    pair = Pair("NAdam", nonfinite="skip").run(earlier_steps)
    before = snapshot(pair.ours), versions(pair.ours)
    poison(pair.ours)
    pair.ours.step()
    assert_same_bits((snapshot(pair.ours), versions(pair.ours)), before)
    pair.run(2).check()
    assert pair.ours.skipped_steps == copy.deepcopy(pair.ours).skipped_steps == 1


def test_raise_spares_the_element_and_records_the_rest():
    optimizer = ft.Adam(zip("abcd", parameters(), strict=True), nonfinite="raise")
    (_, before, *_), _ = snapshot(optimizer)
    poison(optimizer)
    with pytest.raises(FloatingPointError, match="gradient 'b'"):
        optimizer.step()
    assert (params_of(optimizer)[1] != before).tolist() == [True] * 32 + [False]
    assert [state["step"] for state in optimizer.state.values()] == [1] * 4
    assert versions(optimizer) == [1] * 4


def test_raise_with_clipping_writes_nothing():
    optimizer = ft.Adam(parameters(), nonfinite="raise", clip_norm=1.0)
    before = snapshot(optimizer), versions(optimizer)
    poison(optimizer)
    with pytest.raises(FloatingPointError, match="nothing was updated"):
        optimizer.step()
    assert_same_bits((snapshot(optimizer), versions(optimizer)), before)


def descend(cls, dtype, steps=200, **options):
    """Weights of 1 under a steady gradient."""
    p = Parameter(torch.ones(4096, dtype=dtype))
    optimizer, p.grad = cls([p], **options), torch.ones_like(p)
    for _ in range(steps):
        optimizer.step()
    return p.detach().float(), optimizer.state[p]


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_bfloat16_weights_follow_updates_far_below_their_spacing(name, state_dtype):
    cls, lr = getattr(ft, name), {"Adadelta": 0.03, "Adagrad": 1e-3, "RAdam": 5e-4}.get(name, 1e-4)
    wide, _ = descend(cls, torch.float32, lr=lr)
    narrow, state = descend(cls, torch.bfloat16, lr=lr, state_dtype=state_dtype)
    assert 1 - narrow.mean().item() == pytest.approx(1 - wide.mean().item(), rel=0.04)
    # The same random bits at each step would move a few weights far, and the others not at all.
    assert narrow.std() < 0.02
    assert all(t.dtype is (state_dtype or torch.float32) for t in state.values() if t.ndim)


def test_a_bfloat16_second_moment_decays():
    p = Parameter(torch.ones(4096))
    optimizer, p.grad = ft.Adam([p], state_dtype="bfloat16"), torch.ones_like(p)
    for _ in range(301):
        optimizer.step()
        p.grad.zero_()
    mean = optimizer.state[p]["exp_avg_sq"].float().mean().item()
    assert mean == pytest.approx(1e-3 * 0.999**300, rel=0.01)


def test_rounding_depends_on_the_seed_and_the_position_only():
    def rounded(seed, idle_first=False):
        twins = [Parameter(torch.ones(512, dtype=torch.bfloat16)) for _ in range(2)]
        for p in twins[idle_first:]:
            p.grad = torch.ones_like(p)
        ft.SGD([{"params": p} for p in twins], seed=seed).step()
        return twins

    first, second = rounded(0)
    assert not torch.equal(first, second)
    assert not torch.equal(second, rounded(1)[1])
    assert torch.equal(second, rounded(0, idle_first=True)[1])


def test_the_count_behind_rounding_passes_float32s_limit():
    optimizer = run(ft.SGD(parameters([(3,)], torch.bfloat16)), 1)
    (state,) = optimizer.state.values()
    state["step"].fill_(2**24)
    run(optimizer, 3)
    assert state["step"].item() == 2**24 + 3


def test_state_dtype_by_group_and_changed_during_a_run():
    groups = [{"params": p} for p in parameters([(3,), (3,)], torch.float32)]
    groups[0]["state_dtype"] = torch.bfloat16
    optimizer = run(ft.Adagrad(groups), 2)
    assert [s["sum"].dtype for s in optimizer.state.values()] == [torch.bfloat16, torch.float32]
    groups[0]["state_dtype"], groups[1]["state_dtype"] = None, "bfloat16"
    run(optimizer, 1)
    assert [s["sum"].dtype for s in optimizer.state.values()] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_gradients_of_float32_weights(dtype):
    results = []
    for grad_dtype in (dtype, torch.float32):
        (p,) = parameters([(70,)], torch.float32)
        optimizer, p.grad_dtype = ft.Adam([p]), grad_dtype
        for _ in range(2):
            p.grad = p.detach().to(dtype).to(grad_dtype)
            optimizer.step()
        results.append(snapshot(optimizer))
    assert_same_bits(*results)
