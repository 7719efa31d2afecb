"""bfloat16 weights, state and gradients in the adapter, and changes too small to round to."""

import pytest
import torch
from adapter_pair import DENSE, assert_same_bits, parameters, params_of, run, snapshot
from torch.nn import Parameter

import fastoptim.torch as ft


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
