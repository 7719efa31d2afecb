"""What the checks in the rank_checks files share. test_adapter_distributed.py runs them.

The truth is one process with the whole model, which each rank computes for itself.
"""

from unittest import mock

import torch
import torch.distributed as dist
from doc_pages import run_recipe
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor

import fastoptim.torch as ft

RANKS = 4
CHECKS = {}
meshes = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def network(dtype=torch.float64, width=7):
    """Over four ranks, the first layer's shards are uneven, and some of the second's are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 2), nn.Softplus()).to(
        dtype
    )


def sharded(mesh="line", dtype=torch.float64, **options):
    model = network(dtype)
    for module in (model[0], model):
        fully_shard(module, mesh=meshes[mesh], **options)
    return model


def batch(seed, dtype=torch.float64):
    return torch.randn(4, 5, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def train(model, optimizer, steps=3, start=0, clip=None):
    """Every rank has the whole batch, so the mean of their gradients is one process's."""
    for seed in range(start, start + steps):
        optimizer.zero_grad()
        (model(batch(seed, next(model.parameters()).dtype)) + 1).square().sum().backward()
        norm = clip and clip_exactly(model.parameters(), clip)
        optimizer.step()
    return norm


def clip_exactly(params, limit):
    grads = [p.grad for p in params if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(grads).item()
    torch._foreach_mul_(grads, min(1, limit / norm))
    return norm


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def weights(model):
    return [whole(p).clone() for p in model.parameters()]


def spread(values, mesh, placements):
    return distribute_tensor(values.clone(), meshes[mesh], placements, src_data_rank=None)


def reductions_in_a_step(optimizer):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        optimizer.step()
    return spy.call_count


def recipe(word, model):
    return run_recipe("docs/distributed.md", word, model=model, torch=torch)


def zero_over(gradients, group=None, **options):
    params = [nn.Parameter(torch.zeros(1, dtype=torch.float64)) for _ in gradients]
    for p, g in zip(params, gradients, strict=True):
        p.grad = None if g is None else torch.full_like(p, g)
    return params, ZeroRedundancyOptimizer(params, ft.SGD, group, lr=1.0, **options)
