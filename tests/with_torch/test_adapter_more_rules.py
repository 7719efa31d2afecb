"""Adafactor, Muon, LAMB, schedule-free AdamW and row-wise Adagrad in torch."""

import copy
import inspect
from functools import partial

import deferred_twins
import jax
import numpy as np
import optax
import pytest
import schedulefree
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

import fastoptim as fo
import fastoptim.torch as ft

RANKS = [(5, 7), (33,), (), (2, 3, 4), (3, 2, 1, 5), (70, 1)]
MATRICES = [(6, 20), (20, 6), (9, 9), (1, 5)]
RULES = {
    "Adafactor": {"weight_decay": 0.1},
    "Muon": {"lr": 0.01},
    "LAMB": {"weight_decay": 0.1},
    "ScheduleFreeAdamW": {"warmup_steps": 3, "weight_decay": 0.1},
    "Adagrad": {"rowwise": True, "initial_accumulator_value": 0.1},
}
ORIGINALS = {
    "Adafactor": torch.optim.Adafactor,
    "Muon": torch.optim.Muon,
    "ScheduleFreeAdamW": schedulefree.AdamWScheduleFree,
}
every_rule = pytest.mark.parametrize("name", RULES)


def build(name, params=None, module=ft, dtype=torch.float64, **options):
    kind = ORIGINALS[name] if module is None else getattr(module, name)
    params = params or parameters(MATRICES if name == "Muon" else RANKS, dtype)
    optimizer = kind(params, **RULES[name] | options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def assert_close(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def settings_of(optimizer):
    return optimizer.state_dict()["param_groups"]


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


def test_lamb_follows_optax():
    optimizer = build("LAMB", lr=0.01)
    with jax.enable_x64():
        lamb, weights = (
            optax.lamb(0.01, weight_decay=0.1),
            [p.numpy() for p in snapshot(optimizer)[0]],
        )
        state, update = lamb.init(weights), jax.jit(lamb.update)
        for step in range(200):
            run(optimizer, 1, step)
            changes, state = update([p.grad.numpy() for p in params_of(optimizer)], state, weights)
            weights = [np.array(w + np.array(c)) for w, c in zip(weights, changes, strict=True)]
    assert_close(snapshot(optimizer)[0], [*map(torch.from_numpy, weights)])


@pytest.mark.parametrize("sparse_dims", [None, 1, 2])
def test_rowwise_adagrad_follows_its_formula(sparse_dims):
    optimizer = build("Adagrad", parameters([(6, 4), (5, 2, 3)]))
    weights = snapshot(optimizer)[0]
    sums = [torch.full((len(w),), 0.1, dtype=w.dtype) for w in weights]
    for step in range(200):
        give_gradients(optimizer, step)
        for p, weight, total in zip(params_of(optimizer), weights, sums, strict=True):
            p.grad.relu_()[step % 5] = 0
            total += p.grad.flatten(1).square().mean(1)
            weight.view(len(p), -1).sub_(0.01 * p.grad.flatten(1) / (total.sqrt()[:, None] + 1e-10))
            p.grad = p.grad.to_sparse(sparse_dims) if sparse_dims else p.grad
        optimizer.step()
    assert_close(params_of(optimizer), weights)
    assert_close([state["sum"] for state in optimizer.state.values()], sums)


def test_rowwise_is_a_groups_choice_and_never_allocates_a_full_sum():
    table, matrix = parameters([(1000, 100), (3, 4)])
    groups = [{"params": [("table", table)], "rowwise": True}, {"params": [("matrix", matrix)]}]
    made = []
    assert deferred_twins.largest_allocation(lambda: made.append(ft.Adagrad(groups))) <= 8000
    made[0].share_memory()
    run(made[0], 1)
    assert [made[0].state[p]["sum"].shape for p in (table, matrix)] == [(1000,), (3, 4)]
    assert made[0].state[table]["sum"].is_shared()

    elementwise = torch.optim.Adagrad([{"params": [table]}, {"params": [matrix]}])
    with pytest.raises(ValueError, match=r"'table'.*'sum' has \(1000, 100\).*nothing was loaded"):
        made[0].load_state_dict(elementwise.state_dict())


@every_rule
@pytest.mark.parametrize("extras", [{"clip_norm": 0.5}, {"clip_value": 0.1}, {"ema": 0.9}])
def test_extra_keywords_act_as_in_the_numpy_class(name, extras):
    if name == "ScheduleFreeAdamW" and "ema" in extras:
        with pytest.raises(ValueError, match="ema cannot be used with a schedule-free rule"):
            build(name, **extras)
        return
    optimizer = build(name, **extras)
    arrays = [p.numpy() for p in snapshot(optimizer)[0]]
    twin = build(name, arrays, fo, **extras)
    for step in range(5):
        twin.step([p.grad.numpy() for p in params_of(run(optimizer, 1, step))])
    assert_close(params_of(optimizer), [*map(torch.from_numpy, arrays)])
    if "ema" in extras:
        with optimizer.averaged(), twin.averaged():
            assert_close(params_of(optimizer), [*map(torch.from_numpy, arrays)])


@every_rule
def test_a_skipped_step_changes_nothing(name):
    optimizer = run(build(name, nonfinite="skip"), 2)
    before, settings = snapshot(optimizer), settings_of(optimizer)
    params_of(optimizer)[-1].grad[0] = torch.inf
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    assert (settings_of(optimizer), optimizer.skipped_steps) == (settings, 1)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_narrow_formats_train_and_resume_exactly(name, dtype, state_dtype):
    optimizer = run(build(name, dtype=dtype, state_dtype=state_dtype), 3)
    resumed = build(name, copy.deepcopy(params_of(optimizer)), state_dtype=state_dtype)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    copied = copy.deepcopy(optimizer)
    run(optimizer, 3, 3)
    for twin in (resumed, copied):
        assert_same_bits(snapshot(run(twin, 3, 3)), snapshot(optimizer))
    if dtype is torch.float32:
        full = run(build(name, dtype=dtype), 6)
        start = params_of(build(name, dtype=dtype))
        ours, theirs, start = (
            torch.cat([p.flatten() for p in each])
            for each in (*map(params_of, (resumed, full)), start)
        )
        assert (ours - theirs).norm() < 0.1 * (theirs - start).norm()


@every_rule
def test_other_layouts(name):
    plain, transposed = build(name), build(name)
    for p in params_of(transposed):
        p.data = p.data.transpose(0, -1).contiguous().transpose(0, -1)
    assert_close(snapshot(run(transposed, 3)), snapshot(run(plain, 3)))


@every_rule
def test_complex_parameters(name):
    optimizer = build(name, parameters([(4, 3)], torch.cdouble))
    if name in ("Adafactor", "Muon"):
        with pytest.raises(TypeError, match=r"is complex.*nothing was updated"):
            run(optimizer, 1)
        return
    (p,) = params_of(optimizer)
    pairs = torch.view_as_real(p.detach().clone())
    twin = build(name, [pairs])
    for step in range(3):
        run(optimizer, 1, step)
        pairs.grad = torch.view_as_real(p.grad)
        twin.step()
    assert_close(torch.view_as_real(p), pairs)


@pytest.mark.parametrize("name", [name for name in RULES if name != "Adagrad"])
def test_sparse_gradients_are_refused(name):
    optimizer = build(name)
    params_of(optimizer)[0].grad = params_of(optimizer)[0].detach().to_sparse(1)
    with pytest.raises(RuntimeError, match="is sparse"):
        optimizer.step()


def test_muon_refuses_a_vector_by_name():
    optimizer = ft.Muon([("weight", *parameters([(3, 4)]))])
    optimizer.add_param_group({"params": [("bias", *parameters([(3,)]))]})
    with pytest.raises(ValueError, match="'bias'"):
        run(optimizer, 1)
    assert not optimizer.state


@every_rule
def test_deferred_gradients(name):
    def scenario(model, optimizer):
        deferred_twins.backward(model)
        optimizer.step()

    options = {"ns_steps": 0} if name == "Muon" else {}  # Its products would take seconds.
    layer = partial(torch.nn.Linear, deferred_twins.INPUTS, deferred_twins.OUTPUTS, False)
    optimizer = partial(build, name, clip_norm=1.0, **options)
    deferred_twins.check_twins(scenario, lambda: layer().double(), optimizer, 1e-8)


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.parametrize("modules", [(ft, None), (None, ft)], ids=["to", "from"])
def test_state_dicts_go_to_and_from_the_original(name, modules):
    saved = run(build(name, module=modules[0]), 3)
    loaded = build(name, copy.deepcopy(params_of(saved)), modules[1], lr=0.5)
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert_close(
        snapshot(run(loaded, 3, 3)), snapshot(run(saved, 3, 3)), 2e-3 if name == "Muon" else 1e-9
    )


@pytest.mark.parametrize("key", ["row_var", "col_var"])
def test_a_factor_that_is_missing_or_misshapen_loads_nothing(key):
    optimizer = build("Adafactor")
    saved = run(build("Adafactor"), 1).state_dict()
    saved["state"][0][key] = saved["state"][0][key].flatten()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{key}.*nothing was loaded"):
            optimizer.load_state_dict(saved)
        saved["state"][0].pop(key, None)
    assert not optimizer.state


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
