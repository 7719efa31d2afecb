"""What goes to torch's own implementation, and the hosts that build one optimizer for each tensor.

The `meta` device stands in for a GPU. It has no values, so `Elsewhere` does too.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from adapter_pair import (
    CASES,
    Pair,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    run,
    torch_class,
)
from doc_pages import run_recipe
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn import Parameter
from torchao.optim import CPUOffloadOptimizer, cpu_offload

import fastoptim.torch as ft

dense_cases = pytest.mark.parametrize(
    ("name", "options"), [c for c in CASES if c[0] != "SparseAdam"]
)
EXTRAS = [
    {"clip_norm": 1.0},
    {"clip_value": 1.0},
    {"ema": 0.9},
    {"nonfinite": "skip"},
    {"state_dtype": "bfloat16"},
    {"seed": 1},
]


class Elsewhere(Parameter):
    """Has values, but claims to be on another device."""

    is_cpu = False

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        """Keeps the engine from reading its memory."""
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs or {})

    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data.detach(), True)


def on_meta(*shape):
    p = Parameter(torch.empty(shape, device="meta", dtype=torch.bfloat16))
    p.grad = torch.empty_like(p)
    return p


def layout(state):
    return {key: (value.device, value.dtype, value.shape) for key, value in state.items()}


@dense_cases
def test_one_optimizer_serves_two_devices(name, options):
    ours, theirs = (
        cls([on_meta(2, 3), *parameters(), on_meta(4)], **options)
        for cls in (getattr(ft, name), torch_class(name))
    )
    alone = run(getattr(ft, name)(parameters(), **options), 3)
    hook = mock.Mock(return_value=None)
    ours.register_step_post_hook(hook)
    for step in range(3):
        give_gradients(alone, step)
        for optimizer in (ours, theirs):
            for p, q in zip(params_of(optimizer)[1:], params_of(alone), strict=False):
                p.grad = q.grad if optimizer is ours else None
            optimizer.step()
        ours.load_state_dict(ours.state_dict())
        assert layout(ours.state[params_of(ours)[0]]) == layout(theirs.state[params_of(theirs)[0]])
    assert_same_bits(params_of(ours)[1:-1], params_of(alone))
    assert ours.state[params_of(ours)[-1]].get("step", 3) == 3
    assert hook.call_count == 3


@pytest.mark.parametrize("options", [options for name, options in CASES if name == "Lion"])
def test_lion_on_another_device_follows_the_formula(options):
    Pair("Lion", options, lambda: [Elsewhere(p) for p in parameters()]).run(3).check()


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_autograd_follows_a_differentiable_step(name):
    def result(cls):
        start, lr = parameters([(5,)])[0], torch.tensor(0.1, requires_grad=True)
        p = start.clone()
        p.retain_grad()
        optimizer = cls([p], lr=lr, differentiable=True)
        for _ in range(2):
            p.grad = start.sin()
            optimizer.step()
        return p, torch.autograd.grad(p.square().sum(), (start, lr))

    assert_same_bits(result(getattr(ft, name)), result(torch_class(name)))


def test_capturable_goes_to_torch():
    with pytest.raises(AssertionError, match="If capturable=True"):
        run(ft.AdamW(parameters(), capturable=True), 1)
    devices = "torch.optim.adam._get_capturable_supported_devices"
    with mock.patch(devices, return_value=["cpu"]):
        pair = Pair("AdamW", {"capturable": True}).run(2)
        for optimizer in pair:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        pair.run(2).check(tolerance=0)


@pytest.mark.parametrize("extra", EXTRAS, ids=str)
def test_a_keyword_that_torch_lacks_is_refused(extra):
    message = f"torch's own implementation, which has no {next(iter(extra))}"
    for flag in ("capturable", "differentiable"):
        with pytest.raises(ValueError, match=f"{flag}=True.*{message}"):
            ft.Adam([{"params": parameters(), **extra}], **{flag: True})
    optimizer = ft.Adam([*parameters(), far := on_meta(3)], **extra)
    params_of(optimizer)[0].grad = torch.ones_like(params_of(optimizer)[0])
    with pytest.raises(ValueError, match=rf"\[4\].* device 'meta'.*{message}"):
        optimizer.step()
    assert_same_bits(params_of(optimizer)[:-1], parameters())
    assert not optimizer.state
    far.grad = None
    optimizer.step()


def test_the_newer_rules_go_to_torch_where_it_has_them():
    for name in ("Adafactor", "Muon"):
        pair = Pair(name, make=lambda: [Elsewhere(p) for p in parameters([(5, 7)])]).run(2)
        pair.ours.load_state_dict(pair.ours.state_dict())
        pair.run(1).check(tolerance=0)
    with pytest.raises(TypeError, match="'meta', but torch has no implementation"):
        ft.LAMB([on_meta(2, 3)]).step()
    with pytest.raises(ValueError, match="which has no rowwise"):
        ft.Adagrad([on_meta(2, 3)], rowwise=True).step()


def test_a_keyword_of_another_group_is_no_obstacle():
    groups = [{"params": parameters(), "state_dtype": "bfloat16"}, {"params": [on_meta(3)]}]
    groups[0]["params"][0].grad = torch.ones(5, 7, dtype=torch.float64)
    optimizer = ft.Adam(groups)
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


@pytest.fixture
def no_gpu_needed():
    """torchao insists on CUDA, but uses only its streams and its pinned memory."""
    empty_like = torch.empty_like
    with (
        mock.patch.object(cpu_offload, "get_available_devices", return_value=["cuda"]),
        mock.patch.multiple(
            torch.cuda,
            Stream=mock.Mock(),
            current_stream=mock.Mock(),
            stream=contextlib.nullcontext,
        ),
        mock.patch("torch.empty_like", lambda p, pin_memory=False, **kw: empty_like(p, **kw)),
    ):
        yield


def test_the_torchao_recipe_offloads_at_its_defaults(no_gpu_needed):
    ends = []
    for is_ours in (True, False):
        large, small = parameters([(70, 70)])[0], on_meta(3)
        model = torch.nn.ParameterList([large, small])
        optimizer = (
            CPUOffloadOptimizer(model.parameters(), fused=False)
            if not is_ours
            else (run_recipe("docs/distributed.md", "torchao", model=model)["optimizer"])
        )
        for _ in range(3):
            large.grad = None
            large.sin().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.d_opt.state[small]["step"] == 3
        ends.append(large)
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(
    "extra", [{"clip_norm": 1.0}, {"nonfinite": "raise"}, {"ema": 0.9}], ids=str
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_one_optimizer_for_each_tensor_cannot_see_the_model(extra, no_gpu_needed):
    message = f"{next(iter(extra))} cannot be used under"
    with pytest.raises(ValueError, match=f"{message} CPUOffloadOptimizer"):
        CPUOffloadOptimizer(parameters([(70, 70)]), ft.AdamW, **extra)
    with pytest.raises(ValueError, match=f"{message} apply_optimizer_in_backward"):
        _apply_optimizer_in_backward(ft.AdamW, parameters(), extra)

    optimizer = CPUOffloadOptimizer(parameters(), ft.AdamW)
    optimizer.param_groups[0].update(extra)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
