"""What the replacements add to torch's: clipping, guards against NaN, and bfloat16."""

import copy

import pytest
import torch
from adapter_pair import (
    DENSE,
    Pair,
    assert_same_bits,
    every_case,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    versions,
)
from torch.nn import Parameter

import fastoptim.torch as ft


def poison(optimizer, value=torch.nan):
    give_gradients(optimizer, 99)
    grad = params_of(optimizer)[1].grad
    (grad.values() if grad.is_sparse else grad)[-1] = value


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


@every_case
@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_raise_names_the_gradient_and_writes_nothing(name, options, clip_norm, earlier_steps):
    named = zip("abcd", parameters(), strict=True)
    optimizer = getattr(ft, name)(named, **options, nonfinite="raise", clip_norm=clip_norm)
    before = snapshot(run(optimizer, earlier_steps)), versions(optimizer)
    poison(optimizer)
    with pytest.raises(FloatingPointError, match=r"gradient 'b'.*nothing was updated"):
        optimizer.step()
    assert_same_bits((snapshot(optimizer), versions(optimizer)), before)


@pytest.mark.parametrize(
    ("name", "options", "values"),
    [("Adam", {}, [1e21]), ("RMSprop", {}, [1e21]), ("SGD", {"momentum": 0.9}, [3e38, 3e38])],
)
def test_finite_gradients_that_would_overflow_the_state_are_skipped(name, options, values):
    p = Parameter(torch.ones(3))
    optimizer = getattr(ft, name)([p], **options, nonfinite="skip")
    for value in (*values, 1.0):
        p.grad = torch.full_like(p, value)
        optimizer.step()
    assert optimizer.skipped_steps >= 1
    assert all(t.isfinite().all() for t in (p, *optimizer.state[p].values()))
    assert (p < 1).all()


@pytest.mark.parametrize("name", ["AdamW", "Lion", "NAdam"])
def test_small_decay_is_not_rounded_away(name):
    options = {"decoupled_weight_decay": True} if name == "NAdam" else {}
    generator = torch.Generator().manual_seed(0)
    start = 1 + torch.rand(20_000, generator=generator)
    narrow, wide = (
        getattr(ft, name)(
            [Parameter(start.to(dtype, copy=True))], 1e-5, **options, weight_decay=decay
        )
        for dtype, decay in ((torch.float32, 1e-3), (torch.float64, 0.0))
    )
    for _ in range(200):
        noise = torch.randn(start.shape, generator=generator)
        for optimizer in (narrow, wide):
            (p,) = params_of(optimizer)
            p.grad = noise.to(p.dtype)
            optimizer.step()
    shrinkage = 1 - params_of(narrow)[0].double().sum() / params_of(wide)[0].sum()
    assert shrinkage.item() == pytest.approx(200 * 1e-5 * 1e-3, rel=0.1)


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


def test_rounding_depends_on_the_seed_and_the_position_but_not_on_other_gradients():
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


def test_rounding_is_independent_under_one_optimizer_a_tensor():
    """As with torchao's offloading, or a step inside a gradient hook."""
    moved = []
    for start in (1.25, 1.5):
        p = Parameter(torch.full((20_000,), start, dtype=torch.bfloat16))
        p.grad = torch.ones_like(p)
        ft.SGD([p], lr=2**-8).step()  # half of the spacing
        moved.append((p != start).float())
    assert moved[0].mean().item() == pytest.approx(0.5, abs=0.02)
    assert abs(torch.corrcoef(torch.stack(moved))[0, 1]) < 0.03


def test_rounding_does_not_repeat_under_new_optimizers():
    p = Parameter(torch.ones(20_000, dtype=torch.bfloat16))
    p.grad = torch.ones_like(p)
    for _ in range(100):
        optimizer = ft.SGD([p], lr=1e-4)
        for _ in range(5):
            optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.95, abs=1e-3)
    assert p.float().std().item() == pytest.approx(0.014, abs=2e-3)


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
