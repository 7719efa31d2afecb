"""Sparse gradients, as torch treats them."""

import pytest
import torch
from adapter_pair import (
    DENSE,
    Pair,
    assert_same_bits,
    parameters,
    params_of,
    run,
    snapshot,
    through_a_file,
)
from torch import nn

import fastoptim.torch as ft

# torch's own sparse updates build tensors without saying whether to check them.
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SHAPE = (9, 4, 3)
takers = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "maximize": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
        ("SparseAdam", {"eps": 1e-3}),
    ],
)


def step_sparse(optimizer, seed, sparse_dim=1, entries=6):
    """The gradient is uncoalesced: unsorted, and with its first index repeated."""
    generator, (p,) = torch.Generator().manual_seed(seed), params_of(optimizer)
    indices = torch.randint(1000, (sparse_dim, entries), generator=generator)
    indices %= torch.tensor(SHAPE[:sparse_dim], dtype=torch.int64)[:, None]
    indices[:, -1:] = indices[:, :1]
    values = torch.randn(entries, *SHAPE[sparse_dim:], generator=generator).to(p.dtype)
    p.grad = torch.sparse_coo_tensor(indices, values.clone(), SHAPE, check_invariants=True)
    optimizer.step()
    return values


def check(pair):
    ours, theirs = (snapshot(optimizer) for optimizer in pair)
    for _, states in (ours, theirs):
        for state in states.values():
            if (buffer := state.get("momentum_buffer")) is not None:
                state.update(momentum_buffer=buffer.to_dense(), is_sparse=buffer.is_sparse)
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)


def table():
    return parameters([SHAPE])


def transposed_table():
    return [
        nn.Parameter(p.detach().permute(2, 1, 0).contiguous().permute(2, 1, 0)) for p in table()
    ]


@takers
@pytest.mark.parametrize("sparse_dim", [1, 2, 3])
@pytest.mark.parametrize("make", [table, transposed_table])
def test_follows_torch(name, options, sparse_dim, make):
    pair = Pair(name, options, make)
    for seed, entries in enumerate([6, 2, 0, 6, 6]):
        values = step_sparse(pair.ours, seed, sparse_dim, entries)
        assert_same_bits(params_of(pair.ours)[0].grad._values(), values)
        step_sparse(pair.theirs, seed, sparse_dim, entries)
        check(pair)


@takers
def test_state_goes_to_torch_and_back(name, options):
    pair = Pair(name, options, table)
    for seed in range(4):
        for optimizer in pair:
            step_sparse(optimizer, seed)
        check(pair)
        ours, theirs = (through_a_file(optimizer.state_dict()) for optimizer in pair)
        pair.ours.load_state_dict(theirs)
        pair.theirs.load_state_dict(ours)


@takers
def test_a_real_embedding(name, options):
    pair = Pair(name, options, lambda: parameters([(20, 4)]))
    for seed in range(3):
        ids = torch.randint(20, (3, 5), generator=torch.Generator().manual_seed(seed))
        for optimizer in pair:
            optimizer.zero_grad(set_to_none=seed != 1)
            rows = nn.functional.embedding(ids, *params_of(optimizer), padding_idx=0, sparse=True)
            rows.sin().sum().backward()
            optimizer.step()
    check(pair)


@takers
@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_bfloat16_tables(name, options, sparse_dim):
    narrow = getattr(ft, name)(
        [nn.Parameter(table()[0].bfloat16())], **options, state_dtype="bfloat16"
    )
    wide = getattr(ft, name)([nn.Parameter(table()[0].bfloat16().float())], **options)
    for optimizer in (narrow, wide):
        for seed in range(3):
            step_sparse(optimizer, seed, sparse_dim)
    torch.testing.assert_close(
        params_of(narrow)[0].float(), params_of(wide)[0], rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {})])
def test_sparse_after_dense(name, options):
    pair = Pair(name, options, table).run(2)
    for optimizer in pair:
        step_sparse(optimizer, 0)
    check(pair.run(1))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_complex_tables(momentum):
    pair = Pair("SGD", {"momentum": momentum}, lambda: parameters([SHAPE], torch.complex128))
    for optimizer in pair:
        (p,) = params_of(optimizer)
        for row in (2, 5):
            p.grad = (p.detach() * (torch.arange(9) == row)[:, None, None]).to_sparse(1)
            optimizer.step()
    check(pair)


@pytest.mark.parametrize("sparse_dim", [1, 2])
@pytest.mark.parametrize(("height", "early"), [(900, torch.strided), (8000, torch.sparse_coo)])
def test_a_momentum_buffer_becomes_dense_as_it_fills(sparse_dim, height, early):
    options = {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}
    pair, layouts = Pair("SGD", options, lambda: parameters([(height, 40)])), []
    for step in range(8):
        for optimizer in pair:
            (p,) = params_of(optimizer)
            rows = torch.arange(height) % 500 == step
            p.grad = (p.detach().sin() * rows[:, None]).to_sparse(sparse_dim)
            optimizer.step()
        layouts += [state["momentum_buffer"].layout for state in pair.ours.state.values()]
    assert (layouts[1], layouts[-1]) == (early, torch.strided)
    torch.testing.assert_close(*map(params_of, pair), rtol=1e-12, atol=1e-12)


def test_dense_after_sparse_momentum():
    """torch fails here, so its buffer is made dense by hand."""
    pair = Pair("SGD", {"momentum": 0.9}, table)
    for optimizer in pair:
        step_sparse(optimizer, 0)
    for state in pair.theirs.state.values():
        state["momentum_buffer"] = state["momentum_buffer"].to_dense()
    check(pair.run(2))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [(name, torch.float64, {}) for name in DENSE if name not in ("SGD", "Adagrad", "FTRL")]
    + [
        ("RMSprop", torch.float64, {"momentum": 0.9, "ema": 0.9, "clip_norm": 1.0}),
        ("Adam", torch.complex128, {}),
        ("AdamW", torch.bfloat16, {"state_dtype": "int8"}),
    ],
)
@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_a_dense_class_takes_it_as_the_dense_gradient(name, dtype, options, sparse_dim):
    kind = getattr(ft, name)
    ours, dense = (kind(parameters([SHAPE], dtype), weight_decay=0.1, **options) for _ in range(2))
    for seed in range(3):
        step_sparse(ours, seed, sparse_dim)
        (p,), (twin,) = params_of(ours), params_of(dense)
        twin.grad_dtype = None
        twin.grad = p.grad.to(torch.promote_types(dtype, torch.float32)).to_dense()
        dense.step()
    torch.testing.assert_close(snapshot(ours), snapshot(dense), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_refused_with_weight_decay_as_in_torch(name):
    pair = Pair(name, {"weight_decay": 0.1}, table)
    before = snapshot(pair.ours)
    for optimizer in pair:
        with pytest.raises(RuntimeError, match="sparse"):
            step_sparse(optimizer, 0)
    assert_same_bits(snapshot(pair.ours), before)


def test_sparse_adam_does_not_read_a_groups_weight_decay():
    Pair("SparseAdam", make=lambda: [{"params": table(), "weight_decay": 0.1}]).run(3).check()


def test_sparse_adam_refuses_dense_gradients():
    optimizer = run(ft.SparseAdam(table()), 1)
    before, (p,) = snapshot(optimizer), params_of(optimizer)
    p.grad = torch.ones_like(p)
    with pytest.raises(RuntimeError, match=r"is dense \(use Adam\)"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@takers
@pytest.mark.parametrize("sparse_dim", [1, 2])
@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_out_of_range_changes_nothing(name, options, sparse_dim, index):
    optimizer = getattr(ft, name)(table(), **options)
    before, (p,) = snapshot(optimizer), params_of(optimizer)
    indices, values = [[0, index], [0, 0]][:sparse_dim], torch.ones(2, *SHAPE[sparse_dim:])
    p.grad = torch.sparse_coo_tensor(indices, values.double(), SHAPE, check_invariants=False)
    with pytest.raises(IndexError, match=r"param_groups\[0\]\[0\].*nothing was updated"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize(
    "fault", ["index", "nan", "weight_decay", "shape", "short indices", "short values"]
)
def test_a_later_step_is_checked_as_the_first_is(name, fault):
    optimizer = getattr(ft, name)(table(), nonfinite="raise")
    for seed in range(2):
        step_sparse(optimizer, seed)
    (p,) = params_of(optimizer)
    if fault == "index":
        p.grad._indices()[0, 0] = 9
    elif fault == "nan":
        p.grad._values()[0] = torch.nan
    elif fault == "weight_decay":
        optimizer.param_groups[0]["weight_decay"] = 0.1
    elif fault == "shape":
        p.grad.sparse_resize_((10, *SHAPE[1:]), 1, 2)
    else:
        p.grad = p.grad.clone()
        part = p.grad._indices() if fault == "short indices" else p.grad._values()
        part.untyped_storage().resize_(8)
    before = snapshot(optimizer)
    with pytest.raises(Exception, match="nothing was updated"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@takers
@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_the_norm_is_of_the_summed_entries(name, options, sparse_dim):
    optimizer = getattr(ft, name)(table(), **options, clip_norm=0.1)
    for seed in range(2):
        step_sparse(optimizer, seed, sparse_dim)
    assert optimizer.grad_norm == pytest.approx(
        params_of(optimizer)[0].grad.to_dense().norm().item()
    )
