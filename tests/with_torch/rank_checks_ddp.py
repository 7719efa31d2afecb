"""DDP and ZeroRedundancyOptimizer, under which each rank has every tensor whole."""

import contextlib
import functools
import itertools
import runpy
from types import SimpleNamespace

import deferred_twins
import pytest
import torch
import torch.distributed as dist
from adapter_pair import assert_same_bits
from observing import ROOT
from ranks import RANKS, check, meshes, network, reductions_in_a_step, train, weights, zero_over
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fastoptim.torch as ft

CLOSE = {"rtol": 0, "atol": 2e-5}


@check
def ddp_gets_no_extra_communication():
    model, single = DistributedDataParallel(network()), network()
    ours = ft.SGD(model.parameters(), 0.1, clip_norm=0.5, nonfinite="skip", ema=0.9)
    train(model, ours), train(single, torch.optim.SGD(single.parameters(), 0.1), clip=0.5)
    assert_close(weights(model), weights(single))
    assert reductions_in_a_step(ours) == 0


@check
def zero_clips_by_the_whole_norm():
    """On four ranks, one has no gradient and one no parameter. Each pair has another model."""
    scale = 1 + meshes["grid"].get_coordinate()[0]
    for group, g in ((None, 30.0), (meshes["grid"].get_group("b"), 30.0 * scale)):
        params, zero = zero_over([g, 1.0, None], group, clip_norm=1.0)
        assert reductions_in_a_step(zero) == 1
        norm = (g * g + 1) ** 0.5
        assert [p.item() for p in params] == pytest.approx([-g / norm, -1 / norm, 0])
        assert zero.optim.grad_norm == pytest.approx(norm)
    assert reductions_in_a_step(zero_over([1.0])[1]) == 0


@check
def zero_keeps_tensors_whole():
    model, single = network(), network()
    train(model, ZeroRedundancyOptimizer(model.parameters(), ft.Adafactor, clip_norm=0.5))
    train(single, torch.optim.Adafactor(single.parameters()), clip=0.5)
    assert_close(weights(model), weights(single))


@check
def zero_refuses_averages():
    with pytest.raises(ValueError, match="ema cannot be used under ZeroRedundancyOptimizer"):
        zero_over([1.0], ema=0.9)
    with pytest.raises(ValueError, match="a schedule-free rule cannot be used under Zero"):
        ZeroRedundancyOptimizer(network().parameters(), ft.ScheduleFreeAdamW)


@functools.cache
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "torch_distributed.py")))


def assert_same_on_all_ranks(model):
    mine = nn.utils.parameters_to_vector(model.parameters()).detach().float()
    everyones = [torch.empty_like(mine) for _ in range(RANKS)]
    dist.all_gather(everyones, mine)
    assert_same_bits(everyones, [mine] * RANKS)


@check
def the_example_matches_one_process():
    single = example().network()
    truth = torch.optim.AdamW(single.parameters(), lr=example().LR)
    example().train(single, truth, steps=5)
    for zero in (False, True):
        model, optimizer = example().train_in_group(zero, steps=5)
        assert_close(weights(model), weights(single), **CLOSE)
        assert_same_on_all_ranks(model)

    assert len(optimizer.optim.state) == 1
    optimizer.consolidate_state_dict(to=0)
    for adamw in (ft.AdamW, torch.optim.AdamW) if dist.get_rank() == 0 else ():
        loaded = adamw(example().network().parameters())
        loaded.load_state_dict(optimizer.state_dict())
        assert_close(*(o.state_dict()["state"] for o in (loaded, truth)), rtol=1e-3, atol=1e-6)


@check
def bfloat16_replicas_keep_the_same_bits():
    """The gradients are views of DDP's buckets, and each rank has its own global generator."""
    model = DistributedDataParallel(example().network().bfloat16(), gradient_as_bucket_view=True)
    start = weights(model)
    torch.manual_seed(dist.get_rank())
    optimizer = ft.AdamW(model.parameters(), state_dtype=torch.bfloat16)
    example().train(model, optimizer, dist.get_rank(), RANKS, steps=4)
    assert not any(map(torch.equal, weights(model), start))
    assert_same_on_all_ranks(model)


@check
def zero_follows_a_scheduler_with_parameters_in_its_buckets():
    model, single = DistributedDataParallel(network()), network()
    zero = ZeroRedundancyOptimizer(model.parameters(), ft.AdamW, parameters_as_bucket_view=True)
    truth = torch.optim.AdamW(single.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(zero, 1, gamma=0.5)
    for _ in range(2):
        train(model, zero, 2), train(single, truth, 2)
        scheduler.step()
        truth.param_groups[0]["lr"] /= 2
    assert_close(weights(model), weights(single))
    assert_same_on_all_ranks(model)


@check
def ddp_reads_current_rows_of_a_lazy_table():
    """Each rank also takes steps of its own, in which rows wait."""
    results = []
    for module, sparse in itertools.product((torch.optim, ft), (False, True)):
        model = table = deferred_twins.table(sparse=sparse)
        if module is ft:
            ft.defer_gradients(table, lazy=True)
        optimizer = module.AdamW(table.parameters())
        for step in range(9):
            if step == 3:
                assert sparse or (type(table.weight) is nn.Parameter) == (module is torch.optim)
                model = DistributedDataParallel(table)
            with model.no_sync() if step in (5, 6) else contextlib.nullcontext():
                model(deferred_twins.ids_of(step + 9 * dist.get_rank())).sin().sum().backward()
            if module is torch.optim:
                table.weight.grad = table.weight.grad.to_dense()
            optimizer.step()
            optimizer.zero_grad()
        results.append(table.weight)
    deferred_twins.assert_close(results[2:], results[:2], 1e-9)


@check
def deferred_gradients_are_averaged_under_ddp():
    single = deferred_twins.network()
    truth = torch.optim.SGD(single.parameters(), lr=1e-3 / RANKS)
    for _ in range(3):
        truth.zero_grad()
        batches = [deferred_twins.batch(seed) for seed in range(2 * RANKS)]
        single(torch.cat(batches)).square().sum().backward()
        truth.step()
    for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}):
        model = DistributedDataParallel(deferred_twins.network(), **options)
        ft.defer_gradients(model)
        optimizer = ft.SGD(model.parameters())
        for set_to_none in (False, True, True):
            with model.no_sync():
                deferred_twins.backward(model, dist.get_rank())
            assert options or type(model.module[0].weight.grad) is not torch.Tensor
            deferred_twins.backward(model, RANKS + dist.get_rank())
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        deferred_twins.assert_close(weights(model), weights(single), 1e-11)
