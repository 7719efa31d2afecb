"""`clip_norm=` and `nonfinite=`: what the adapter does about large and non-finite gradients."""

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
