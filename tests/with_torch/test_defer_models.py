"""Models and training loops give the same results with `defer_gradients` as without."""

import copy
import io
from functools import partial

import pytest
import torch
from adapter_pair import DENSE
from deferred_twins import (
    INPUTS,
    OUTPUTS,
    assert_close,
    backward,
    batch,
    check_twins,
    gradients,
    network,
    stores_a_gradient,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fastoptim.torch as ft


def train(model, optimizer):
    backward(model)
    optimizer.step()
    optimizer.zero_grad()
    backward(model, 1)


def deferred(model):
    ft.defer_gradients(model)
    return model


@pytest.mark.parametrize("name", DENSE)
def test_every_rule(name):
    optimizer = partial(getattr(ft, name), weight_decay=0.1, clip_norm=5.0)
    check_twins(train, lambda: nn.Linear(INPUTS, OUTPUTS, False).double(), optimizer, 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_no_gradient_is_stored(dtype, set_to_none):
    model = deferred(network().to(dtype))
    optimizer = ft.AdamW(model.parameters(), clip_norm=1.0, nonfinite="raise")

    def iteration():
        optimizer.zero_grad(set_to_none)
        backward(model)
        backward(nn.Sequential(model, model), 1, (2, 2))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    iteration()
    assert not stores_a_gradient(iteration)


def test_factors_that_no_longer_pay_are_multiplied():
    model = deferred(network())
    assert stores_a_gradient(lambda: backward(model, 0, (300,)))
    model.zero_grad()
    assert stores_a_gradient(lambda: [backward(model, seed, (50,)) for seed in range(4)])
    assert not stores_a_gradient(lambda: backward(model)), "later ones are added in place"


@pytest.mark.parametrize("shapes", [[()], [(0,)], [(2, 3)], [(50,)] * 4, [(1,), (300,), (1,)]])
def test_batches_and_accumulation(shapes):
    check_twins(lambda model, _: [backward(model, i, shape) for i, shape in enumerate(shapes)])


@pytest.mark.parametrize("rows", [3, 50])
def test_a_layer_used_many_times_and_a_penalty(rows):
    def scenario(model, _):
        x = model(model(model(model(batch(0, (rows,))))))
        (x.square().sum() + model[0].weight.square().sum()).backward()

    check_twins(scenario)


def test_buffers_reused_before_the_step():
    def scenario(model, _):
        x, grad_output = batch().T.contiguous().T, batch(1)
        for _ in range(2):
            model(x).backward(grad_output)
            x.numpy()[:] = 1
            grad_output.data.mul_(3)

    check_twins(scenario)


VIEWS = {
    "transposed": lambda x: x.transpose(0, 1),
    "sliced": lambda x: x[:, :3],
    "expanded": lambda x: x[:, :1].expand(2, 3, -1),
    "four axes": lambda x: x.view(2, 2, 2, -1).permute(2, 0, 1, 3),
    "every other": lambda x: x[:, ::2],  # torch flattens this one without a copy.
    "contiguous": lambda x: x,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("bias", [False, True])
def test_an_input_refilled_before_the_backward_pass(view, bias):
    def scenario(model, _):
        buffer, loss = batch(0, (2, 4)).numpy(), 0
        for value in (1, 2, 3):
            buffer[:] = value
            loss = loss + model(VIEWS[view](torch.from_numpy(buffer))).sum()
        loss.backward()

    check_twins(scenario, lambda: nn.Linear(INPUTS, OUTPUTS, bias).double())


def test_an_input_that_torch_copies_may_change_in_place():
    def scenario(model, _):
        leaf = batch(0, (2, 4)).requires_grad_()
        x = (2 * leaf).transpose(0, 1)
        loss = model(x).square().sum()
        x.mul_(3)
        loss.backward()
        return leaf.grad

    check_twins(scenario)


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_a_change_before_the_backward_pass_is_noticed(changed):
    model, x = deferred(network()), batch()
    loss = model(x).sum()
    {"input": x, "weight": model[2].weight}[changed].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_changes_before_the_backward_pass_that_torch_allows():
    def scenario(model, _):
        loss = model(batch()).square().sum()
        model[0].weight.detach().mul_(2)
        model[2].weight.data = 3 * model[2].weight.data
        loss.backward(retain_graph=True)
        loss.backward()

    check_twins(scenario)


def tied(sparse):
    embedding, head = nn.Embedding(INPUTS, OUTPUTS, sparse=sparse), nn.Linear(OUTPUTS, INPUTS)
    head.weight = embedding.weight
    return nn.Sequential(embedding, head).double()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("order", ["both both", "table both", "head table", "head long"])
def test_tied_embedding(sparse, order):
    def scenario(model, _):
        ids = torch.tensor([5, 1030, 5, 0])
        passes = {
            "both": lambda: model(ids),
            "table": lambda: model[0](ids),
            "long": lambda: model[0](ids.repeat(100)),
            "head": lambda: model[1](batch()[:, :OUTPUTS]),
        }
        for name in order.split():
            passes[name]().square().mean().backward()
            ids += torch.tensor([1, -1, 1, 1])

    check_twins(scenario, partial(tied, sparse))


def test_a_tied_sparse_embedding_stores_no_gradient():
    model = deferred(tied(sparse=True))
    optimizer = ft.SGD(model.parameters())
    assert not stores_a_gradient(
        lambda: (model(torch.tensor([1, 2])).sum().backward(), optimizer.step())
    )


def test_autocast():
    def scenario(model, _):
        with torch.autocast("cpu"):
            loss = model(batch(0, (1,)).float()).square().sum()
        loss.backward()

    check_twins(scenario, lambda: network().float(), tolerance=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def scenario(model, _):
        x = batch().requires_grad_()
        model(checkpoint(model, x, use_reentrant=reentrant)).square().sum().backward()
        return x.grad

    check_twins(scenario)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_double_backward():
    def scenario(model, _):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        model(x).square().sum().backward(create_graph=True)
        return torch.autograd.grad(model[0].weight.grad.square().sum(), [x, model[2].weight])

    check_twins(scenario)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_function_transforms_and_forward_mode():
    def scenario(model, _):
        def loss(weights, x):
            return torch.func.functional_call(model, weights, x).square().sum()

        weights = dict(model.named_parameters())
        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch(0, (2,)))
        torch.func.vmap(model)(batch()).sum().backward()
        loss({name: 2 * p for name, p in weights.items()}, batch()).backward()
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(batch(), batch(1)))).tangent
        return [*each.values(), tangent]

    check_twins(scenario)


COMPILERS = {
    "compile": partial(torch.compile, backend="aot_eager", fullgraph=True),
    "fx": torch.fx.symbolic_trace,
}
if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
    COMPILERS |= {
        "script": torch.jit.script,
        "trace": partial(torch.jit.trace, example_inputs=batch()),
    }


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", COMPILERS.values(), ids=COMPILERS)
def test_compilers(convert):
    def scenario(model, _):
        backward(model, 1)
        backward(convert(model))

    check_twins(scenario)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubleLinear(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func is nn.functional.linear else result


def double_output(layer, inputs, output):
    return 2 * output


def transpose_in_memory(layer):
    layer.weight.data = layer.weight.data.T.contiguous().T


CHANGES = {
    "own forward": lambda layer: setattr(layer, "__class__", Doubled),
    "patched forward": lambda layer: setattr(
        layer, "forward", lambda x: 2 * nn.Linear.forward(layer, x)
    ),
    "hook before": lambda layer: layer.register_forward_hook(double_output, prepend=True),
    "hook after": lambda layer: layer.register_forward_hook(double_output),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "weight norm": parametrizations.weight_norm,
    "parametrized bias": lambda layer: parametrize.register_parametrization(
        layer, "bias", nn.Dropout()
    ),
    "pruned": lambda layer: prune.custom_from_mask(layer, "weight", layer.weight > 0),
    "frozen weight": lambda layer: layer.weight.requires_grad_(False),
    "frozen bias": lambda layer: layer.bias.requires_grad_(False),
    "transposed": transpose_in_memory,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_changed_afterwards(change):
    def scenario(model, _):
        CHANGES[change](model[2])
        backward(model)

    check_twins(scenario)


@pytest.mark.parametrize(
    "context",
    [DoubleLinear, partial(nn.modules.module.register_module_forward_hook, double_output)],
)
def test_outputs_changed_from_outside(context):
    def scenario(model, _):
        with context():
            loss = model(batch()).sum()
        loss.backward()

    check_twins(scenario)


def test_input_by_keyword():
    check_twins(lambda model, _: model[0](input=batch()).sum().backward())


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.cdouble, 1e-11)]
)
def test_dtypes(dtype, tolerance):
    check_twins(train, lambda: nn.Linear(INPUTS, OUTPUTS, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("shape", [(), (0,), (2,), (5, 7)])
def test_the_inputs_gradient_in_float32(shape):
    def scenario(model, _):
        x = batch(0, shape, torch.float32).requires_grad_()
        model(x).sum().backward()
        return x.grad if x.numel() else x.grad.shape

    check_twins(scenario, lambda: nn.Linear(INPUTS, OUTPUTS), tolerance=1e-5)


def test_lazy_layer():
    model = deferred(nn.LazyLinear(OUTPUTS, dtype=torch.float64))
    backward(model)
    model.zero_grad()
    assert not stores_a_gradient(lambda: backward(model))


def test_transformer_layer():
    def scenario(model, _):
        x = batch(0, (2, 3))[..., :128]
        model(x).square().sum().backward()
        with torch.no_grad():
            return model.eval()(x)

    make = partial(nn.TransformerEncoderLayer, 128, 2, 4096, batch_first=True, dtype=torch.float64)
    check_twins(scenario, make, tolerance=1e-8)


def test_a_nan_is_found_in_the_factors():
    model = deferred(network())
    x = batch()
    x[1, 2] = torch.nan
    model[0](x).sum().backward()
    with pytest.raises(FloatingPointError, match=r"0\.weight"):
        ft.AdamW(model.named_parameters(), nonfinite="raise").step()
    assert_close([*model.parameters()], [*network().parameters()], 0)


def saved_whole(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def with_cloned_weights(model):
    """As libraries for meta-learning copy a model."""
    clone = nn.Sequential(*map(copy.copy, model))
    for layer in clone:
        layer._parameters = copy.deepcopy(layer._parameters)
    return clone


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_whole, with_cloned_weights])
def test_a_copy_trains_its_own_weights(duplicate):
    def scenario(model, _):
        backward(model)
        other = duplicate(model)
        train(other, ft.SGD(other.parameters()))
        return [*other.parameters(), *gradients(other), *model.state_dict()]

    check_twins(scenario)


def test_remove():
    model, twin = deferred(network()), network()
    handle = ft.defer_gradients(model)
    loss = model(batch()).square().sum()
    handle.remove()
    handle.remove()
    loss.backward()
    backward(twin)
    assert_close(gradients(model), gradients(twin), 1e-11)
    model.zero_grad()
    backward(model)
    assert {type(p.grad) for p in model.parameters()} == {torch.Tensor}
    assert not any(layer._forward_hooks for layer in model)


def test_only_a_model_is_taken():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a generator"):
        ft.defer_gradients(network().parameters())


def test_an_alias_of_a_sum_with_a_sparse_gradient_shares_its_memory():
    def scenario(model, _):
        model[0](torch.tensor([5, 0])).sum().backward()
        model[1](batch()[:, :OUTPUTS]).sum().backward()
        torch.autograd.Variable(model[1].weight.grad).mul_(2)

    check_twins(scenario, partial(tied, True))


def test_a_sparse_gradient_of_the_output():
    def scenario(model, _):
        model[2].bias = None  # torch cannot sum a sparse gradient for the bias.
        model(batch()).gather(1, torch.tensor([[1], [2], [1]]), sparse_grad=True).sum().backward()

    check_twins(scenario)
