"""State that the caller supplies, and counts that grow large."""

import numpy as np
import pytest
import torch
from adapter_pair import (
    CASES,
    CLASSES,
    assert_same_bits,
    every_case,
    parameters,
    params_of,
    run,
    snapshot,
)

import fastoptim.torch as ft

HOMES = {
    "shared memory": lambda t: t.clone().share_memory_(),
    "a flat buffer": lambda t: t.flatten().repeat(2)[: t.numel()].view(t.shape),
    "a NumPy array": lambda t: torch.from_numpy(np.array(t.numpy())),
}


def after_a_step(name, options, dtype=torch.float32):
    optimizer = run(getattr(ft, name)(parameters([(4, 3)], dtype), **options), 1)
    return optimizer, optimizer.state[params_of(optimizer)[0]]


@every_case
@pytest.mark.parametrize("home", HOMES)
def test_the_callers_state_is_updated_in_place(name, options, home):
    (optimizer, state), (twin, expected) = (after_a_step(name, options) for _ in range(2))
    mine = {key: HOMES[home](torch.as_tensor(value).float()) for key, value in state.items()}
    state.update(mine)
    run(optimizer, 2)
    run(twin, 2)
    assert_same_bits(mine, {key: torch.as_tensor(value).float() for key, value in expected.items()})


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize(
    ("name", "key", "dtype"),
    [
        ("Adam", "exp_avg_sq", torch.float64),
        ("Adam", "step", torch.int64),
        ("NAdam", "mu_product", torch.float16),
        ("Adagrad", "sum", torch.float16),
        ("SGD", "momentum_buffer", torch.float64),
        ("SparseAdam", "exp_avg", torch.float64),
    ],
)
def test_the_callers_state_in_another_dtype_is_refused(home, name, key, dtype):
    optimizer, state = after_a_step(name, {"momentum": 0.9} if name == "SGD" else {})
    mine = state[key] = HOMES[home](state[key].to(dtype))
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match=f"{key!r} in shared memory.*make it torch.float32"):
        run(optimizer, 1)
    assert state[key] is mine
    assert_same_bits(snapshot(optimizer), before)


def test_shared_bfloat16_state_needs_state_dtype():
    optimizer, state = after_a_step("Adam", {}, torch.bfloat16)
    mine = {key: state[key].bfloat16().share_memory_() for key in ("exp_avg", "exp_avg_sq")}
    state.update(mine)
    with pytest.raises(TypeError, match="or pass state_dtype"):
        run(optimizer, 1)
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    before = mine["exp_avg"].clone()
    run(optimizer, 1)
    assert not torch.equal(mine["exp_avg"], before)


def test_large_state_of_our_own_follows_a_new_dtype():
    optimizer = run(ft.RMSprop(parameters([(2048, 2048)], torch.float32)), 1)
    optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    optimizer.step()
    assert snapshot(optimizer)[1][0]["square_avg"].dtype is torch.bfloat16


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("start", [2**24 - 2, 2**24])
def test_the_count_passes_float32s_limit(name, dtype, start):
    optimizer, state = after_a_step(name, {}, dtype)
    state["step"] = start if name == "SparseAdam" else torch.tensor(float(start))
    run(optimizer, 5)
    optimizer.load_state_dict(optimizer.state_dict())
    assert int(snapshot(run(optimizer, 2))[1][0]["step"]) == start + 7


def of_every_kind():
    dtypes = [torch.float32, torch.bfloat16, torch.complex64, torch.float64]
    params = [p for dtype in dtypes for p in parameters([(3, 2), (4,), (2, 5)], dtype)]
    params[2].data = params[2].data.T
    return params[::2] + params[1::2]


@pytest.mark.parametrize(("name", "options"), [case for case in CASES if case[0] != "SparseAdam"])
def test_parameters_that_start_together_start_as_each_would_alone(name, options):
    together = run(getattr(ft, name)(of_every_kind(), **options), 2)
    alone = run(getattr(ft, name)([{"params": [p]} for p in of_every_kind()], **options), 2)
    assert_same_bits(snapshot(together), snapshot(alone))
    assert [*map(id, together.state)] == [id(p) for p in params_of(together) if p in together.state]


def test_a_first_step_that_is_skipped_leaves_no_state():
    optimizer = ft.Adam(params := parameters([(3,)] * 3), nonfinite="skip")
    for p in params:
        p.grad = p.detach() / 0
    optimizer.step()
    assert not optimizer.state
