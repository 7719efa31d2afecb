"""Whatever uses a deferred `.grad` sees what it would see in an ordinary model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from adapter_pair import through_a_file
from deferred_twins import backward, batch, check_twins, gradients, network
from torch import nn

import fastoptim as fo
import fastoptim.torch as ft


def stepped_by_numpy_class(g):
    weights = [np.zeros(g.shape)]
    fo.SGD(weights, lr=1.0).step([g])
    return torch.from_numpy(weights[0])


def from_storage(g):
    return torch.empty(0, dtype=g.dtype).set_(g.untyped_storage()).clone()


def as_data_of_another(g):
    other = torch.empty(0)
    other.data = g
    return other.mul_(2)


def in_inference_mode(g):
    with torch.inference_mode():
        return g.norm()


def under_autocast(g):
    with torch.autocast("cpu"):
        return g.clone()


def in_threads(g):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda row: g[row].fill_(row), range(4)))


USES = {
    "norm": lambda g: g.norm(),
    "arithmetic": lambda g: [g + g, 1 - g, torch.add(g, g, alpha=2)],
    "index": lambda g: g[3, 4].item() // 1e-6,
    "repr": repr,
    "format": lambda g: f"{g}",
    "numpy": lambda g: torch.tensor(g.numpy()),
    "asarray": lambda g: torch.tensor(np.asarray(g)),
    "tolist": lambda g: torch.tensor(g.tolist()[0], dtype=g.dtype),
    "dlpack": lambda g: torch.tensor(np.from_dlpack(g)),
    "tensor": lambda g: torch.as_tensor(g, dtype=torch.float32).round(decimals=1),
    "storage": from_storage,
    "data_ptr": lambda g: g.data_ptr() == g.detach().data_ptr() != 0,
    "metadata": lambda g: (g.shape, g.stride(), g.dtype, g.is_contiguous(), len(g), g.is_leaf),
    "save": through_a_file,
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "deepcopy": lambda g: copy.deepcopy(g).mul_(2),
    "copy": lambda g: copy.copy(g).mul_(2),
    "parameter": lambda g: nn.Parameter(g.data),
    "numpy class": stepped_by_numpy_class,
    "inference mode": in_inference_mode,
    "autocast": under_autocast,
    "foreach norm": lambda g: torch._foreach_norm([g, g]),
    "foreach scale": lambda g: torch._foreach_mul_([g], 0.5),
    "scale": lambda g: g.mul_(0.5) is g,
    "add": lambda g: g.add_(torch.ones_like(g)) is g,
    "add itself": lambda g: g.add_(g) is g,
    "zero": lambda g: g.zero_() is g,
    "out": lambda g: torch.neg(g, out=g) is g,
    "set item": lambda g: g.__setitem__(0, 7.0),
    "write a view": lambda g: g.T[2:].fill_(3),
    "write data": lambda g: g.data.clamp_(-0.01, 0.01),
    "write detached": lambda g: g.detach().mul_(3),
    "write numpy": lambda g: g.numpy().fill(2),
    "assign data": lambda g: setattr(g, "data", torch.ones(g.shape, dtype=g.dtype)),
    "as data": as_data_of_another,
    "set storage": lambda g: g.set_(torch.ones(g.shape, dtype=g.dtype)) is g,
    "share": lambda g: g.share_memory_().is_shared(),
    "as operand": lambda g: torch.ones(g.shape, dtype=g.dtype).add_(g),
    "as sparse": lambda g: g.to_sparse().values().sum(),
    "threads": in_threads,
}


@pytest.mark.parametrize("use", USES)
def test_use_between_micro_batches(use):
    def scenario(model, _):
        backward(model)
        grad = model[0].weight.grad
        seen = USES[use](grad)
        backward(model, 1)
        assert model[0].weight.grad is grad
        return seen

    check_twins(scenario, lambda: network()[:1])


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping(foreach):
    def scenario(model, _):
        backward(model)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
        backward(model, 1)
        nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=foreach)
        return norm

    check_twins(scenario)


def test_assigned_gradients():
    def scenario(model, _):
        backward(model)
        first, last = model[0].weight, model[2].weight
        kept, first.grad = first.grad, last.grad.T.contiguous()
        last.grad = None
        backward(model, 1)
        return kept

    check_twins(scenario)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("owner", ["model", "optimizer", "foreach"])
def test_zero_grad(owner, set_to_none):
    def scenario(model, optimizer):
        foreach = torch.optim.SGD(model.parameters(), foreach=True)
        zero_grad = {"model": model, "optimizer": optimizer, "foreach": foreach}[owner].zero_grad
        backward(model)
        kept, view = model[0].weight.grad, model[2].weight.grad[0]
        zero_grad(set_to_none)
        optimizer.step()  # Zeros decay the weights, and None does not.
        backward(model, 1)
        return kept, view

    check_twins(scenario, optimizer=ft.AdamW)


def test_two_steps_on_one_gradient_and_a_weight_changed_between():
    def scenario(model, optimizer):
        backward(model)
        optimizer.step()
        with torch.no_grad():
            model[0].weight.mul_(2)
        model[2].weight.data = model[2].weight.data * 3

    check_twins(scenario)


@pytest.mark.parametrize("kind", ["foreach", "fused", "plain", "compiled"])
def test_torchs_optimizer(kind):
    def adamw(params):
        optimizer = torch.optim.AdamW(params, foreach=kind == "foreach", fused=kind == "fused")
        if kind == "compiled":
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    check_twins(lambda model, _: backward(model), lambda: network()[:1], adamw, 1e-9)


def test_grad_scaler_unscales_and_skips():
    def scenario(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(model(100 * batch().float()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**7

    check_twins(scenario, lambda: network().float(), tolerance=1e-5)


def test_hooks():
    def scenario(model, _):
        first, last, seen = model[0].weight, model[2].weight, []
        first.register_hook(seen.append)
        first.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        last.register_hook(lambda grad: 2 * grad)
        node = torch.autograd.graph.get_gradient_edge(last).node
        node.register_prehook(lambda grads: seen.append(grads[0].sum()))
        model[2].register_full_backward_hook(lambda _, into, out: seen.append([into, out]))
        for seed in range(2):
            model(batch(seed).requires_grad_()).square().sum().backward()
        assert len(seen) == 8
        return seen

    check_twins(scenario)


def test_a_step_inside_the_backward_pass():
    def scenario(model, _):
        def step(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        optimizers = {p: ft.SGD([p], momentum=0.9) for p in model.parameters()}
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(step)
        backward(model)
        backward(model, 1)

    check_twins(scenario)


@pytest.mark.parametrize("swap", [False, True])
def test_a_model_converted_with_its_gradients(swap):
    def scenario(model, _):
        backward(model)
        torch.__future__.set_swap_module_params_on_conversion(swap)
        try:
            model.float().double()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        backward(model, 1)

    check_twins(scenario, tolerance=1e-6)


def test_changing_a_saved_gradient_is_noticed():
    model = network()
    ft.defer_gradients(model)
    backward(model)
    penalty = (model[0].weight * model[0].weight.grad).sum()
    backward(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_gradients_from_autograd_grad_are_plain():
    def scenario(model, _):
        x = batch().requires_grad_()
        output = model(x)
        found = torch.autograd.grad(output.sum(), [*model.parameters()], retain_graph=True)
        assert {type(grad) for grad in found} == {torch.Tensor}
        seeds = batch(1, (2, 3))
        weight = model[0].weight
        batched = torch.autograd.grad(output, weight, seeds, True, is_grads_batched=True)
        for_x = torch.autograd.grad(output.sum(), x, retain_graph=True)
        assert gradients(model) == [None] * 4
        output.sum().backward(inputs=[weight])
        return found, batched, for_x

    check_twins(scenario)


def test_native_code_gets_an_error_in_place_of_a_null_address():
    model = network()
    ft.defer_gradients(model)
    backward(model)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(model[0].weight.grad)
