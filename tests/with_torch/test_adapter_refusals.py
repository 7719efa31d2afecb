"""Tensors and options that the adapter refuses: each is named, and nothing changes."""

import warnings

import pytest
import torch
from adapter_pair import assert_same_bits, parameters, params_of, run, snapshot
from torch.nn import Parameter

import fastoptim.torch as ft

UNUSABLE = {
    "float16.*float32 or bfloat16": lambda: torch.ones(3, dtype=torch.float16),
    "torch.int64": lambda: torch.ones(3, dtype=torch.int64),
    "float8": lambda: torch.ones(3).to(torch.float8_e4m3fn),
    "share memory": lambda: torch.ones(1).expand(3),
}


@pytest.mark.parametrize("problem", UNUSABLE)
@pytest.mark.parametrize("name", ["Lion", "Adam"])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_refused_parameters_are_named_and_nothing_changes(problem, name, earlier_steps):
    good, bad = Parameter(torch.ones(3)), UNUSABLE[problem]()
    optimizer = getattr(ft, name)([("good", good), ("head.bias", bad)])
    good.grad = torch.ones(3)
    for _ in range(earlier_steps):  # A parameter without a gradient is no obstacle.
        optimizer.step()
    before = good.detach().clone(), good._version, repr(optimizer.state)
    bad.grad = bad.clone()
    kind = RuntimeError if problem in ("torch.int64", "share memory") else TypeError  # as in torch
    with pytest.raises(kind, match=f"'head.bias' .*{problem}.*nothing was upd"):
        optimizer.step()
    assert_same_bits(good.detach(), before[0])
    assert (good._version, repr(optimizer.state)) == before[1:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: setattr(p, "data", torch.ones(9, dtype=p.dtype)), r"shape \(9,\)"),
        (lambda p: setattr(p, "data", p.data.half()), "float16"),
        (lambda p: setattr(p, "grad", p.data), "overlap|share"),
        (lambda p: p.data.untyped_storage().resize_(0), "storage is missing"),
    ],
)
def test_a_parameter_spoiled_during_a_run(spoil, message):
    first, last = parameters([(3,), (4,)])
    optimizer = run(ft.Adam([{"params": [first]}, {"params": [last]}]), 2)
    before = first.detach().clone(), repr(optimizer.state_dict())
    spoil(last)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message) as refusal:
        optimizer.step()
    assert "'param_groups[1][0]'" in str(refusal.value)
    assert_same_bits(first.detach(), before[0])
    assert repr(optimizer.state_dict()) == before[1]


@pytest.mark.parametrize(
    ("kind", "tie"), [(ft.Adam, lambda p: p), (ft.LAMB, lambda p: Parameter(p.data.T))]
)
def test_tied_weights_listed_twice_are_refused(kind, tie):
    (p,) = parameters([(3, 3)])
    with warnings.catch_warnings(action="ignore"):  # torch warns of duplicates
        optimizer = kind([("embed", p), ("head", tie(p))])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"'embed' and .*'head'.*once"):
        run(optimizer, 1)
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("Adam", {"ema": 1.0}),
        ("Adam", {"clip_value": -1.0}),
        ("RMSprop", {"alpha": float("nan")}),
        ("SGD", {"momentum": -0.5}),
        ("SGD", {"lr": float("nan")}),
        ("Lion", {"lr": -1e-3}),
        ("Lion", {"weight_decay": -1.0}),
        ("Lion", {"betas": (0.9, 1.0)}),
        ("Adam", {"clip_norm": 0.0}),
        ("Adam", {"nonfinite": "ignore"}),
        ("Adam", {"state_dtype": torch.float16}),
        ("Adam", {"seed": -1}),
    ],
)
def test_refused_options_are_named_wherever_they_come_from(name, option):
    cls, (keyword,) = getattr(ft, name), option
    with pytest.raises(ValueError, match=f"{keyword}|Invalid learning rate"):  # torch may be first
        cls(parameters(), **option)
    with pytest.raises(ValueError, match=keyword):
        cls([{"params": parameters(), **option}])

    optimizer = run(cls(parameters()), 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=keyword):
        optimizer.add_param_group({"params": parameters(), **option})
    optimizer.param_groups[0].update(option)
    with pytest.raises(ValueError, match=keyword):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("victim", ["weight", "state", "grad"])
@pytest.mark.parametrize("size", [0, 16])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_tensor_whose_storage_has_shrunk_is_refused(victim, size, offset, dtype):
    def ones():
        return torch.ones(offset + 1000, dtype=dtype)[offset:]

    p = Parameter(ones())
    optimizer, p.grad = ft.Adam([p]), ones()
    optimizer.step()
    state = optimizer.state[p]["exp_avg"] = ones()
    {"weight": p, "state": state, "grad": p.grad}[victim].untyped_storage().resize_(size)
    for _ in range(2):
        with pytest.raises((TypeError, RuntimeError), match="storage is missing, or shorter"):
            optimizer.step()
    assert optimizer.state[p]["step"] == 1


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (torch.Tensor._neg_view, lambda g: g),
        (torch.Tensor.to_sparse, torch.Tensor._indices),
        (torch.Tensor.to_sparse, torch.Tensor._values),
    ],
)
@pytest.mark.parametrize("shape", [(1000,), (100, 10)])
def test_a_shrunk_gradient_is_refused_before_it_is_converted(make, part, shape):
    optimizer = run(ft.Adagrad(parameters([shape])), 1)
    before, (p,) = snapshot(optimizer), params_of(optimizer)
    p.grad = make(p.grad)
    part(p.grad).untyped_storage().resize_(16)
    with pytest.raises(TypeError, match="storage is missing, or shorter"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_shrunk_state_is_refused_before_it_is_converted_or_loaded():
    optimizer = run(ft.Adam(parameters([(1000,)])), 1)
    (state,) = optimizer.state.values()
    state["exp_avg"] = state["exp_avg"].float()
    state["exp_avg"].untyped_storage().resize_(16)
    for action in (optimizer.step, lambda: optimizer.load_state_dict(optimizer.state_dict())):
        with pytest.raises(
            (RuntimeError, ValueError), match=r"'exp_avg' that .*storage is missing"
        ):
            action()
