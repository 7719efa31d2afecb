"""Adafactor, Muon and schedule-free AdamW agree with torch and `schedulefree`."""

import copy
import inspect

import pytest
import torch
from adapter_pair import (
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
    through_a_file,
)
from adapter_rules import MATRICES, ORIGINALS, assert_close, build, settings_of

import fastoptim.torch as ft


@pytest.mark.parametrize("name", ORIGINALS)
def test_signature_and_groups_are_the_originals(name):
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(kind).parameters.values()]
        for kind in (getattr(ft, name), ORIGINALS[name])
    )
    assert ours[: len(theirs)] == theirs
    assert settings_of(run(build(name), 5)) == settings_of(run(build(name, module=None), 5))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adafactor", {"weight_decay": 0}),
        ("Adafactor", {"lr": 0.2, "beta2_decay": -0.5, "eps": (0.1, 2), "d": 2, "maximize": True}),
        ("ScheduleFreeAdamW", {"warmup_steps": 0, "weight_decay": 0}),
        ("ScheduleFreeAdamW", {"betas": (0.8, 0.9), "r": 0.5, "weight_lr_power": 1, "eps": 0.1}),
    ],
)
def test_follows_the_original_with_a_schedule_and_missing_gradients(name, options):
    pair = [build(name, module=module, **options) for module in (ft, None)]
    for optimizer in pair:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.5)
        for step in range(200):
            give_gradients(optimizer, step)
            for i, p in enumerate(params_of(optimizer)):
                p.grad = None if step < i or step % 7 == i or step == 9 else p.grad
            optimizer.step()
            scheduler.step()
    assert_close(*map(snapshot, pair))


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_torch_to_the_accuracy_of_bfloat16(options):
    ours, theirs = (run(build("Muon", module=m, **options), 10) for m in (ft, None))
    assert_close(snapshot(ours)[1], snapshot(theirs)[1])
    for a, b, start in zip(params_of(ours), params_of(theirs), parameters(MATRICES), strict=True):
        assert (a - b).norm() < 0.05 * (b - start).norm()


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.parametrize("modules", [(ft, None), (None, ft)], ids=["to", "from"])
def test_state_dicts_go_to_and_from_the_original(name, modules):
    saved = run(build(name, module=modules[0]), 3)
    loaded = build(name, copy.deepcopy(params_of(saved)), modules[1], lr=0.5)
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert_close(
        snapshot(run(loaded, 3, 3)), snapshot(run(saved, 3, 3)), 2e-3 if name == "Muon" else 1e-9
    )


@pytest.mark.parametrize("name", ["Muon", "ScheduleFreeAdamW"])
def test_maximize_is_not_read_where_the_original_lacks_it(name):
    plain, marked = build(name), build(name)
    marked.param_groups[0]["maximize"] = True
    assert_same_bits(snapshot(run(marked, 3)), snapshot(run(plain, 3)))


@pytest.mark.parametrize("warmup_steps", [0.5, 2.5])
def test_a_fractional_warmup_never_passes_the_rate(warmup_steps):
    optimizer = run(build("ScheduleFreeAdamW", lr=0.1, warmup_steps=warmup_steps), 4)
    (group,) = optimizer.param_groups
    assert group["lr_max"] == 0.1
    rates = [0.1 * min(1, t / warmup_steps) for t in range(1, 5)]
    assert group["weight_sum"] == pytest.approx(sum(rate**2 for rate in rates))
