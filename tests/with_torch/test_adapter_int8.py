"""int8 state in the adapter. tests/core/test_int8.py has the format."""

import itertools

import pytest
import torch
from adapter_pair import through_a_file

import fastoptim.torch as ft

OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "SGD": {"momentum": 0.9},
    "NAdam": {},
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def gradients(steps, noise=1.0):
    return 1 + noise * torch.randn(steps, 30, 70, generator=torch.Generator().manual_seed(0))


def run(name, state_dtype, grads, start=None):
    p = torch.zeros(30, 70) if start is None else start[0].clone()
    opt = getattr(ft, name)([p], lr=0.01, state_dtype=state_dtype, **OPTIMIZERS.get(name, {}))
    if start:
        opt.load_state_dict(through_a_file(start[1].state_dict()))
        opt.param_groups[0]["state_dtype"] = state_dtype
    for p.grad in grads:
        opt.step()
    return p, opt


def slots(p, opt):
    return [value for value in opt.state[p].values() if value.ndim]


def assert_close(p, expected):
    assert (p - expected).norm() < 0.05 * expected.norm()


@each_optimizer
def test_it_follows_float32_in_a_byte_an_element(name):
    p, opt = run(name, torch.int8, gradients(30))
    assert {(s.dtype, s.shape) for s in slots(p, opt)} == {(torch.int8, (30 * (70 + 4),))}
    assert_close(p, run(name, None, gradients(30))[0])


@each_optimizer
def test_resumed_run_has_the_same_bits(name):
    grads = gradients(8)
    resumed = run(name, "int8", grads[3:], run(name, "int8", grads[:3]))
    assert torch.equal(resumed[0], run(name, "int8", grads)[0])


@each_optimizer
@pytest.mark.parametrize(
    ("old", "new"), list(itertools.permutations([None, "bfloat16", "int8"], 2))
)
def test_a_run_changes_its_format(name, old, new):
    grads = gradients(20)
    p, opt = run(name, new, grads[10:], run(name, old, grads[:10]))
    assert {s.dtype for s in slots(p, opt)} == {getattr(torch, new or "float32")}
    assert_close(p, run(name, None, grads)[0])


@pytest.mark.parametrize("saved", [None, "bfloat16"])
def test_loading_keeps_the_format_that_was_asked_for(saved):
    p, opt = run("AdamW", "int8", [])
    opt.load_state_dict(run("AdamW", saved, gradients(1))[1].state_dict())
    assert {s.dtype for s in slots(p, opt)} == {torch.int8}


def test_centered_rmsprop_leaves_int8_without_a_wild_step():
    grads = gradients(501, noise=0.1)
    start = run("RMSprop", "int8", grads[:-1])
    assert (run("RMSprop", None, grads[-1:], start)[0] - start[0]).abs().max() < 0.2


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_rows(name):
    grads = gradients(10)
    grads[::2, ::3] = 0
    grads = [g.to_sparse(1) for g in grads]
    assert_close(run(name, "int8", grads)[0], run(name, None, grads)[0])


@pytest.mark.parametrize("state_dtype", ["int8", torch.int8])
def test_other_sparse_gradients_are_refused(state_dtype):
    start = run("SparseAdam", None, [])
    with pytest.raises(RuntimeError, match="not sparse by rows"):
        run("SparseAdam", state_dtype, [gradients(1)[0].to_sparse()], start)


@pytest.mark.parametrize("spoil", [lambda m: m.detach()[:-1], lambda m: m.repeat(2)[::2]])
def test_state_that_is_not_the_whole_vector_is_refused(spoil):
    p, opt = run("AdamW", "int8", gradients(1))
    opt.state[p]["exp_avg"] = spoil(opt.state[p]["exp_avg"])
    with pytest.raises((RuntimeError, ValueError), match=r"exp_avg.*2220"):
        opt.step()
