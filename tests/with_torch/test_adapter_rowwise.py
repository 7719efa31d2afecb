"""Row-wise Adagrad in torch."""

import deferred_twins
import pytest
import torch
from adapter_pair import give_gradients, parameters, params_of, run, snapshot
from adapter_rules import assert_close, build

import fastoptim.torch as ft


@pytest.mark.parametrize("sparse_dims", [None, 1, 2])
def test_rowwise_adagrad_follows_its_formula(sparse_dims):
    optimizer = build("Adagrad", parameters([(6, 4), (5, 2, 3)]))
    weights = snapshot(optimizer)[0]
    sums = [torch.full((len(w),), 0.1, dtype=w.dtype) for w in weights]
    for step in range(200):
        give_gradients(optimizer, step)
        for p, weight, total in zip(params_of(optimizer), weights, sums, strict=True):
            p.grad.relu_()[step % 5] = 0
            total += p.grad.flatten(1).square().mean(1)
            weight.view(len(p), -1).sub_(0.01 * p.grad.flatten(1) / (total.sqrt()[:, None] + 1e-10))
            p.grad = p.grad.to_sparse(sparse_dims) if sparse_dims else p.grad
        optimizer.step()
    assert_close(params_of(optimizer), weights)
    assert_close([state["sum"] for state in optimizer.state.values()], sums)


@pytest.mark.parametrize("sparse_dims", [1, 2])
def test_decay_reaches_the_rows_of_a_sparse_gradient(sparse_dims):
    (p,) = params = parameters([(6, 4)])
    optimizer, weight, sums = build("Adagrad", params, weight_decay=0.3), p.detach().clone(), {}
    for rows in [1, 4], [4, 5], [1]:
        dense = torch.zeros_like(p)
        dense[rows, 1:] = 2.0
        p.grad = dense.to_sparse(sparse_dims)
        optimizer.step()
        for i in rows:
            g = dense[i] + 0.3 * weight[i]
            sums[i] = sums.get(i, 0.1) + g.square().mean()
            weight[i] -= 0.01 * g / (sums[i].sqrt() + 1e-10)
    assert_close(p, weight)


def test_rowwise_is_a_groups_choice_and_never_allocates_a_full_sum():
    table, matrix = parameters([(1000, 100), (3, 4)])
    groups = [{"params": [("table", table)], "rowwise": True}, {"params": [("matrix", matrix)]}]
    made = []
    assert deferred_twins.largest_allocation(lambda: made.append(ft.Adagrad(groups))) <= 8000
    made[0].share_memory()
    run(made[0], 1)
    assert [made[0].state[p]["sum"].shape for p in (table, matrix)] == [(1000,), (3, 4)]
    assert made[0].state[table]["sum"].is_shared()

    elementwise = torch.optim.Adagrad([{"params": [table]}, {"params": [matrix]}])
    with pytest.raises(ValueError, match=r"'table'.*'sum' has \(1000, 100\).*nothing was loaded"):
        made[0].load_state_dict(elementwise.state_dict())
