"""Embeddings and bags give the same results with `defer_gradients` as without."""

import copy
from functools import partial

import pytest
import torch
from adapter_pair import DENSE
from deferred_twins import ROWS, WIDTH, check_twins, ids_of, largest_allocation, table
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import fastoptim.torch as ft

ADAMW = partial(ft.AdamW, lr=0.01, weight_decay=0.1, eps=1e-3)
bags = partial(table, nn.EmbeddingBag)


def backward(output):
    output.sin().sum().backward()


def train(model, optimizer):
    backward(model(ids_of(0)) * model(ids_of(1)))
    optimizer.step()
    optimizer.zero_grad()
    for seed in (2, 3):
        backward(model(ids_of(seed)))


def stores_a_gradient(work):
    return largest_allocation(work) >= ROWS * WIDTH


@pytest.mark.parametrize("name", DENSE)
def test_every_rule(name):
    optimizer = partial(getattr(ft, name), weight_decay=0.1, clip_norm=5.0)
    check_twins(train, table, optimizer, 1e-8)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(ft.Adafactor, weight_decay=0.1),
        ft.LAMB,
        partial(ft.Adagrad, rowwise=True),
        partial(ft.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
        partial(ft.Adagrad, weight_decay=0.1),
        partial(ft.FTRL, l1=0.1),
        partial(ft.SGD, maximize=True),
        partial(ft.SGD, weight_decay=0.1),
        partial(ft.SGD, momentum=0.9, dampening=0.5),
        partial(ADAMW, amsgrad=True, maximize=True, clip_value=0.5, ema=0.9, nonfinite="raise"),
        partial(torch.optim.Adam, fused=True),
    ],
)
def test_other_rules_and_options(optimizer):
    check_twins(train, table, optimizer, 1e-8)


@pytest.mark.parametrize("make", [table, bags, partial(bags, mode="max")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_no_gradient_is_stored(make, dtype, set_to_none):
    model = make().to(dtype)
    ft.defer_gradients(model)
    optimizer = ft.AdamW(model.parameters(), clip_norm=1.0, nonfinite="raise")

    def iteration():
        optimizer.zero_grad(set_to_none)
        backward(model(ids_of(0)) * model(ids_of(1)))
        backward(model(ids_of(2)))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    iteration()
    assert not stores_a_gradient(iteration)


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0), (2, 3, 4), (ROWS - 1,), (ROWS + 1,)])
@pytest.mark.parametrize("padding", [None, 3])
def test_ids_of_any_shape(shape, padding):
    def scenario(model, _):
        backward(model(ids_of(0, shape)))
        backward(model(ids_of(1, (*shape, 2)).int()[..., 0]))

    check_twins(scenario, partial(table, padding_idx=padding), ADAMW)


@pytest.mark.parametrize(
    "options", [{"padding_idx": -ROWS}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}]
)
@pytest.mark.parametrize("make", [table, bags])
def test_options(make, options):
    check_twins(train, partial(make, **options), ADAMW)


def test_the_padding_row_gets_no_gradient():
    model = table(padding_idx=3)
    ft.defer_gradients(model)
    (model(torch.tensor([3, 4])) * torch.tensor([[torch.nan], [1]])).sum().backward()
    assert model.weight.grad.sum(1)[3:5].tolist() == [0, WIDTH]


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weights", "learned weights"])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_bags(mode, padding, last, sparse):
    """One bag is empty, one is all padding, and one holds a row twice."""

    def scenario(model, _):
        ids = torch.tensor([5, 3, 5, 3, 3, ROWS - 1, 0, 5], dtype=torch.int32)
        offsets = torch.tensor([0, 3, 3, 5, 8][: 4 + last], dtype=torch.int32)
        weights = None
        if "weights" in mode:
            weights = torch.randn(8, dtype=torch.float64, requires_grad="learned" in mode)
        backward(model(ids, offsets=offsets, per_sample_weights=weights))
        backward(model(ids.view(2, 4), None, None if weights is None else weights.view(2, 4)))
        ids.numpy()[:], offsets.numpy()[:] = 1, 0
        if weights is not None:
            return weights.detach().mul_(2), weights.grad

    options = {"padding_idx": padding, "include_last_offset": last}
    options |= {"mode": "sum" if "weights" in mode else mode, "sparse": sparse and mode != "max"}
    check_twins(scenario, partial(bags, **options), partial(ft.Adagrad, eps=1e-3))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_bags_backward_pass_takes_memory_by_the_bags(sparse):
    model = bags(sparse=sparse)
    ft.defer_gradients(model)
    optimizer = ft.Adagrad(model.parameters(), rowwise=True)
    ids = ids_of(0, (10, 400))
    assert not stores_a_gradient(lambda: (backward(model(ids)), optimizer.step()))


def add_a_dense_gradient(model):
    model.weight.square().sum().backward()


SPARSE_USES = {
    "nothing": lambda model: None,
    "layout": lambda model: (model.weight.grad.is_sparse, model.weight.grad.layout),
    "coalesce": lambda model: model.weight.grad.coalesce().values(),
    "scale": lambda model: model.weight.grad.mul_(2).to_dense(),
    "scale the values": lambda model: model.weight.grad._values().mul_(2).sum(),
    "zero": lambda model: model.zero_grad(set_to_none=False),
    "copy": lambda model: copy.deepcopy(model.weight.grad),
    "convert": lambda model: model.float().double().weight.grad.dtype,
    "add dense": add_a_dense_gradient,
    "read, then add dense": lambda m: (m.weight.grad.to_dense(), add_a_dense_gradient(m)),
    "add sparse": lambda m: backward(nn.functional.embedding(ids_of(4), m.weight, sparse=True)),
    "hook": lambda model: bool(model.weight.register_hook(lambda grad: 2 * grad)),
}


@pytest.mark.parametrize("use", SPARSE_USES)
def test_a_sparse_bags_gradient_acts_as_a_sparse_tensor(use):
    def scenario(model, _):
        backward(model(ids_of(0)))
        seen = SPARSE_USES[use](model)
        backward(model(ids_of(1)))
        return seen

    check_twins(scenario, partial(bags, sparse=True), tolerance=1e-6 if use == "convert" else 1e-11)


@pytest.mark.parametrize(
    "optimizer", [ft.SparseAdam, torch.optim.SparseAdam, partial(ft.SGD, momentum=0.9)]
)
def test_a_sparse_bag_keeps_the_meaning_of_a_sparse_gradient(optimizer):
    check_twins(train, partial(bags, sparse=True), lambda params: optimizer(list(params)), 1e-8)


def test_a_sparse_bags_gradient_has_no_storage_to_take():
    model = bags(sparse=True)
    ft.defer_gradients(model)
    backward(model(ids_of(0)))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.empty(0).data = model.weight.grad


@pytest.mark.parametrize("factor", [0.5, 1, torch.tensor(0.25), torch.inf, torch.ones(WIDTH)])
def test_norm_and_scale(factor):
    def scenario(model, _):
        backward(model(ids_of(0)) * model(ids_of(1)))
        grad = model.weight.grad
        norm = grad.norm()
        assert grad.mul_(factor) is grad
        return norm, grad.nan_to_num_(7, 8, 9).norm(1), torch.linalg.vector_norm(grad, dim=0)

    check_twins(scenario, table)


def test_buffers_reused_before_the_step():
    def scenario(model, _):
        ids, grad = ids_of(0), torch.ones(4, 5, WIDTH, dtype=torch.float64)
        for _ in range(2):
            model(ids).backward(grad)
            ids.numpy()[:] = 7
            grad.mul_(3)

    check_twins(scenario, table)


def test_ids_changed_before_the_backward_pass_are_noticed():
    model, ids = table(), ids_of(0)
    ft.defer_gradients(model)
    output = model(ids)
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(output)


def test_a_penalty_and_a_change_of_the_output_in_place():
    def scenario(model, _):
        backward(model(ids_of(0)).mul_(2).sum() + model.weight.square().mean())
        backward(model(ids_of(1)))

    check_twins(scenario, table)


@pytest.mark.parametrize("make", [table, bags])
def test_autograd_grad_and_checkpointing(make):
    def scenario(model, _):
        (grad,) = torch.autograd.grad(model(ids_of(0)).sin().sum(), model.weight)
        assert type(grad) is torch.Tensor
        backward(checkpoint(lambda: model(ids_of(1)).cos(), use_reentrant=False))
        return grad

    check_twins(scenario, make)


def test_double_backward():
    def scenario(model, _):
        loss = model(ids_of(0)).sin().sum()
        backward(*torch.autograd.grad(loss, model.weight, create_graph=True))

    check_twins(scenario, table)


class Hashed(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids * 31 % ROWS)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Reversed(nn.Embedding):
    def forward(self, ids):
        output = super().forward(ids)
        output.register_hook(torch.neg)
        return output


@pytest.mark.parametrize("kind", [Hashed, Scaled, Reversed])
def test_subclasses(kind):
    check_twins(train, partial(table, kind))


def test_a_parametrized_table():
    def scenario(model, optimizer):
        parametrize.register_parametrization(model, "weight", nn.Tanh())
        train(model, optimizer)

    check_twins(scenario, table)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "compiler"),
    [(table, "compile"), (bags, "compile")] + [(table, "script")] * hasattr(torch.jit, "script"),
)
def test_compilers(make, compiler):
    def scenario(model, _):
        backward(model(ids_of(0)))
        if compiler == "compile":
            model = torch.compile(model, backend="aot_eager", fullgraph=True)
        else:
            model = torch.jit.script(model)
        backward(model(ids_of(1)))

    check_twins(scenario, make)


def test_the_handle_lists_its_layers():
    layers = {"users": table(), "small": nn.Embedding(9, 9), "head": nn.Linear(1024, 1024)}
    handle = ft.defer_gradients(nn.ModuleDict(layers))
    assert repr(handle).splitlines() == [
        "DeferHandle(",
        f"  users: Embedding({ROWS}, {WIDTH})",
        "  head: Linear(in_features=1024, out_features=1024, bias=True)",
        ")",
    ]
    handle.remove()
    assert repr(handle) == "DeferHandle(no layers)"
    assert not layers["users"]._forward_hooks


@pytest.mark.parametrize("make", [table, bags])
@pytest.mark.parametrize("length", [5, 200])  # The norm merges few ids, and forms the rest.
def test_torchs_clipping_after_two_lookups(make, length):
    def scenario(model, optimizer):
        for seed in range(2):
            backward(model(ids_of(seed, (4, length))))
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm

    check_twins(scenario, make, partial(ft.SGD, lr=1.0))
