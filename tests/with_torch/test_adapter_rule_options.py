"""The adapter's keywords, formats and refusals, under each rule of adapter_rules.py."""

import copy
from functools import partial

import deferred_twins
import pytest
import torch
from adapter_pair import assert_same_bits, parameters, params_of, run, snapshot, through_a_file
from adapter_rules import RULES, assert_close, build, every_rule, settings_of

import fastoptim as fo
import fastoptim.torch as ft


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
        with pytest.raises(RuntimeError, match=r"is complex.*nothing was updated"):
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


@pytest.mark.parametrize("name", [name for name in RULES if name not in ("Adagrad", "FTRL")])
def test_a_sparse_gradient_stands_for_a_dense_one(name):
    ours, dense = build(name), build(name)
    for row in range(3):
        p, twin = params_of(ours)[0], params_of(dense)[0]
        twin.grad = torch.zeros_like(p).index_fill_(0, torch.tensor(row), 0.5)
        p.grad = twin.grad.to_sparse(1)
        ours.step()
        dense.step()
    assert_close(p, twin)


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
