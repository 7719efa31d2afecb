"""The layouts, dtypes and subclasses of tensor that the adapter takes."""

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
    through_a_file,
)
from torch.nn import Parameter

import fastoptim.torch as ft

LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: t.repeat_interleave(2, dim=-1)[..., 1::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    def make():
        return [Parameter(LAYOUTS[layout](p.detach())) for p in parameters([(4, 3, 5, 6)])]

    pair = Pair("AdamW", make=make)
    (p,) = params_of(pair.ours)
    place = p.data_ptr(), p.stride()
    pair.run(3).check()
    assert (p.data_ptr(), p.stride()) == place
    ours, theirs = (next(iter(o.state.values()))["exp_avg"] for o in pair)
    assert ours.stride() == theirs.stride()


@pytest.mark.parametrize("view", [torch.Tensor._neg_view, lambda g: g[:1].expand_as(g)])
def test_gradients_that_are_lazy_views(view):
    pair = Pair("Adam", make=lambda: parameters([(4, 3)]))
    for step in range(3):
        for optimizer in pair:
            give_gradients(optimizer, step)
            (p,) = params_of(optimizer)
            p.grad = view(p.grad)
            optimizer.step()
    pair.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("layout", [lambda t: t, torch.t])
def test_unaligned_weights_as_safetensors_maps_them(dtype, layout):
    (p,) = parameters([(70, 33)], dtype)
    mapped = torch.frombuffer(bytearray(p.nbytes + 1), dtype=dtype, offset=1).view(p.shape)
    mapped.copy_(p.detach())
    ends = (
        snapshot(run(ft.AdamW([Parameter(layout(t))], lr=0.1, nonfinite="raise"), 3))
        for t in (mapped, p.detach())
    )
    assert_same_bits(*ends)


def test_large_state_is_staggered_and_still_torchs():
    def make():
        return [Parameter(torch.ones(2048, 2048).T)]

    pair = Pair("Adam", make=make).run(1)
    (state,) = pair.ours.state.values()
    assert state["exp_avg"].stride() == (1, 2048)
    assert (state["exp_avg"].data_ptr() - state["exp_avg_sq"].data_ptr()) % 4096
    pair.theirs.load_state_dict(through_a_file(pair.ours.state_dict()))
    pair.run(1).check(1e-6)


def test_replaced_data():
    pair = Pair("Adam", make=lambda: parameters([(4, 3)])).run(2)
    old = params_of(pair.ours)[0].data
    before = old.clone()
    for optimizer in pair:
        params_of(optimizer)[0].data = torch.ones(3, 4, dtype=torch.float64).T
    pair.run(2).check()
    assert_same_bits(old, before)


def test_state_follows_a_new_dtype():
    pair = Pair("Adam", make=lambda: parameters(dtype=torch.float32)).run(2)
    for optimizer in pair:
        for p in params_of(optimizer):
            p.data, p.grad = p.data.double(), None
    pair.theirs.load_state_dict(pair.theirs.state_dict())  # torch casts only here
    pair.run(2).check(1e-6)


@pytest.mark.parametrize("name", sorted(set(DENSE) - {"Lion"}))
def test_complex_parameters(name):
    options = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.5}}
    pair = Pair(name, options.get(name), lambda: parameters(dtype=torch.complex128) + parameters())
    for step in range(7):
        for optimizer in pair:
            give_gradients(optimizer, step)
            p = params_of(optimizer)[0]
            p.grad = p.grad.conj() if optimizer is pair.ours else p.grad.conj_physical()
            optimizer.step()
    pair.check()


def test_plain_tensors_and_subclasses():
    class Tagged(Parameter):
        pass

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    def make():
        a, b, c = (p.detach() for p in parameters([(3,)] * 3))
        return [a, Tagged(b), c.as_subclass(Watched)]

    ours, plain = run(ft.Adam(make()), 3), run(ft.Adam(parameters([(3,)] * 3)), 3)
    assert [p.tolist() for p in params_of(ours)] == [p.tolist() for p in params_of(plain)]


@pytest.mark.parametrize("name", DENSE)
def test_zero_gradients_without_storage(name):
    pair = Pair(name, {"weight_decay": 0.1}, lambda: parameters([(3,), (4,)]))
    for _ in range(2):
        pair.ours.zero_grad()
        first, second = params_of(pair.ours)
        torch.cat([first, second]).sgn().sum().backward()
        second.grad = torch._efficientzerotensor(9, dtype=second.dtype)[5:]
        for p in params_of(pair.theirs):
            p.grad = torch.zeros_like(p)
        for optimizer in pair:
            optimizer.step()
        pair.run(1).check()
