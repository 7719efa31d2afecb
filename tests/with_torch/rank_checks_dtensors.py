"""FSDP2, tensor parallelism and other DTensors."""

import sys
from pathlib import Path

import deferred_twins
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from adapter_pair import CASES, assert_same_bits, params_of, through_a_file, torch_class
from ranks import (
    RANKS,
    batch,
    check,
    meshes,
    network,
    recipe,
    reductions_in_a_step,
    sharded,
    spread,
    train,
    weights,
    whole,
    zero_over,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fastoptim.torch as ft


def assert_is_shard_of(dtensor, values):
    assert (dtensor.placements, dtensor.shape) == ((Shard(0),), values.shape)
    assert_close(dtensor.to_local(), spread(values.detach(), "line", [Shard(0)]).to_local())


@check
def every_rule_on_fsdp2s_shards_matches_torch():
    """Each rank compares its own shards, since communication would take most of the time."""
    model = sharded()
    for name, options in CASES:
        if name == "SparseAdam":
            continue
        single = network()
        params = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
        ours = getattr(ft, name)(params, **options)
        theirs = torch_class(name)(single.parameters(), **options)
        for seed in range(3):
            train(single, theirs, 1, seed)
            for p, q in zip(params, single.parameters(), strict=True):
                p.grad = spread(q.grad, "line", p.placements)
            assert reductions_in_a_step(ours) == 0
        for p, q in zip(params, single.parameters(), strict=True):
            assert_is_shard_of(p, q)
            assert ours.state[p].keys() == theirs.state[q].keys()
            for key, value in theirs.state[q].items():
                (assert_is_shard_of if value.ndim else assert_close)(ours.state[p][key], value)


def tensor_parallel(then_fully_shard):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(width=8), meshes["grid"]["b"], plan)
    return fully_shard(model, mesh=meshes["grid"]["a"]) if then_fully_shard else model


@check
def clipping_is_the_whole_models_with_one_reduction():
    offload = CPUOffloadPolicy(pin_memory=False)
    for model, single in [
        (sharded(), network()),
        (sharded(offload_policy=offload), network()),
        (sharded("grid"), network()),
        (tensor_parallel(False), network(width=8)),
        (tensor_parallel(True), network(width=8)),
    ]:
        ours = ft.SGD(model.parameters(), 0.1, momentum=0.9, clip_norm=0.5)
        train(model, ours)
        norm = train(single, torch.optim.SGD(single.parameters(), 0.1, momentum=0.9), clip=0.5)
        assert_close(weights(model), weights(single))
        assert ours.grad_norm == pytest.approx(norm, rel=1e-12)
        assert reductions_in_a_step(ours) == 1


@check
def any_placement_counts_once_in_the_norm():
    values = torch.arange(1.0, 16.0, dtype=torch.float64).reshape(3, 5)
    meshes["slice"] = meshes["grid"]["b"]
    places = [
        ("grid", [Shard(0), Shard(1)]),
        ("grid", [Shard(0), Shard(0)]),
        ("grid", [Replicate(), Replicate()]),
        ("slice", [Shard(1)]),
        ("line", [Shard(0)]),
    ]
    params = [nn.Parameter(spread(values, *place)) for place in places]
    params += [nn.Parameter(values.clone()), nn.Parameter(spread(values, "line", [Shard(1)]))]
    optimizer = ft.SGD(params, 1.0, clip_norm=1.0)
    for p in params:
        p.grad = p.detach().clone()
    params[-1].grad = DTensor.from_local(values / RANKS, meshes["line"], [Partial()])
    optimizer.step()
    norm = values.norm().item() * len(params) ** 0.5
    assert optimizer.grad_norm == pytest.approx(norm, rel=1e-12)
    assert_close([whole(p) for p in params], [values - values / norm] * len(params))


@check
def all_ranks_skip_or_raise_together():
    for mode in ("skip", "raise"):
        model = sharded()
        ours = ft.Adam(model.parameters(), nonfinite=mode)
        train(model, ours)
        before = weights(model)
        if dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = torch.nan
        if dist.get_rank() == 2:
            ours.zero_grad()
        params, zero = zero_over([1.0, torch.inf, None], nonfinite=mode)
        for outer, inner in ((ours, ours), (zero, zero.optim)):
            if mode == "skip":
                outer.step()
                assert inner.skipped_steps == 1
            else:
                with pytest.raises(FloatingPointError, match="nothing was updated"):
                    outer.step()
        assert_same_bits(weights(model), before)
        assert [state["step"] for state in ours.state.values()] == [3] * 4
        assert not any(params)


@check
def replicas_round_alike_and_equal_shards_do_not():
    ones = torch.ones(2, 4096, dtype=torch.bfloat16)
    p = nn.Parameter(spread(ones, "grid", [Replicate(), Shard(0)]))
    p.grad = torch.ones_like(p)
    optimizer = ft.SGD([p], 1e-3, momentum=0.5, state_dtype="bfloat16")
    optimizer.step(), optimizer.step()
    shards = [torch.empty(1, 4096) for _ in range(RANKS)]
    dist.all_gather(shards, p.to_local().detach().float())
    assert_same_bits(shards[:2], shards[2:])
    assert not torch.equal(shards[0], shards[1])
    assert shards[0].mean().item() == pytest.approx(1 - 2.5e-3, abs=2e-4)


@check
def checkpoints_reshard_and_pass_to_torch_and_back():
    single = network()
    truth = torch.optim.AdamW(single.parameters(), 0.1)
    stages = [(ft, sharded()), (torch.optim, sharded()), (ft, sharded("grid")), (ft, network())]
    for stage, (library, model) in enumerate(stages):
        optimizer = library.AdamW(model.parameters(), 0.1)
        if stage:
            load(model, optimizer, f"stage{stage - 1}")
        train(model, optimizer, 2, 2 * stage), train(single, truth, 2, 2 * stage)
        assert_close(weights(model), weights(single))
        save(model, optimizer, f"stage{stage}")


def save(model, optimizer, name):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=Path(sys.argv[1], name))


def load(model, optimizer, name):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=Path(sys.argv[1], name))
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


@check
def a_bfloat16_run_resumes_with_the_same_bits():
    for name, state_dtype in (("AdamW", "bfloat16"), ("Adagrad", None)):
        models = [sharded(dtype=torch.bfloat16) for _ in range(3)]
        first, second, third = (
            getattr(ft, name)(model.parameters(), 0.01, ema=0.8, state_dtype=state_dtype)
            for model in models
        )
        train(models[0], first)
        save(models[0], first, name)
        train(models[1], second, 1), load(models[1], second, name)
        models[2].load_state_dict(models[0].state_dict())
        third.load_state_dict(through_a_file(first.state_dict()))
        ends = []
        for model, optimizer in zip(models, (first, second, third), strict=True):
            train(model, optimizer, start=3)
            with optimizer.averaged():
                ends.append(weights(model))
            ends[-1] += weights(model)
        assert_same_bits(ends[1:], [ends[0]] * 2)


@check
def the_average_reaches_the_forward_pass_and_leaves_it():
    outputs = []
    for model in (sharded(), network()):
        optimizer = ft.Adam(model.parameters(), 0.1, ema=0.8)
        train(model, optimizer)
        with torch.no_grad():
            before = model(batch(9))
            with optimizer.averaged():
                outputs.append(model(batch(9)))
            assert_same_bits(model(batch(9)), before)
        assert not torch.allclose(outputs[-1], before)
    assert_close(*outputs)


@check
def what_shards_cannot_have_is_refused():
    model, single = sharded(), network()
    with pytest.raises(TypeError, match="DTensor, so its state cannot be int8"):
        train(model, ft.Adam(model.parameters(), state_dtype="int8"))

    train(single, unsharded := ft.Adam(single.parameters()))
    optimizer = ft.Adam(model.parameters())
    with pytest.raises(ValueError, match="'exp_avg' is not sharded as it is"):
        optimizer.load_state_dict(unsharded.state_dict())
    p = params_of(optimizer)[0]
    optimizer.step()
    before = weights(model)
    moved = optimizer.state[p]["exp_avg"].redistribute(placements=[Shard(1)])
    optimizer.state[p]["exp_avg"] = moved
    with pytest.raises(ValueError, match="'exp_avg' is not sharded as it is"):
        optimizer.step()
    assert_same_bits(weights(model), before)

    crossed = [
        nn.Parameter(distribute_tensor(torch.ones(4), meshes["grid"][axis], [Shard(0)]))
        for axis in "ab"
    ]
    with pytest.raises(ValueError, match="one device mesh"):
        ft.SGD(crossed, clip_norm=1.0).step()


def matrices_of(model):
    return [p for p in model.parameters() if p.ndim == 2]


@check
def rules_that_need_whole_tensors_give_the_unsharded_result():
    offload = CPUOffloadPolicy(pin_memory=False)
    for kind, model, single, options in [
        (ft.Muon, sharded(), network(), {}),
        (ft.Muon, tensor_parallel(True), network(width=8), {"clip_norm": 0.01}),
        (ft.Adafactor, tensor_parallel(True), network(width=8), {"ema": 0.5}),
        (ft.Adafactor, sharded(), network(), {"clip_norm": 0.01}),
        (ft.LAMB, sharded(offload_policy=offload), network(), {"ema": 0.5}),
    ]:
        ends = []
        for each in (model, single):
            params = matrices_of(each) if kind is ft.Muon else each.parameters()
            train(each, optimizer := kind(params, 0.1, **options), 1)
            optimizer.load_state_dict(optimizer.state_dict())
            train(each, optimizer, 1, 1)
            state = [{k: whole(v) for k, v in s.items()} for s in optimizer.state.values()]
            ends.append([weights(each), state, optimizer.grad_norm or 0.0])
            if "ema" in options:
                with optimizer.averaged():
                    ends[-1].append(weights(each))
        assert_close(*ends)
    with pytest.raises(ValueError, match="needs whole tensors"):
        ft.Adagrad(sharded().parameters(), rowwise=True).step()


@check
def muon_skips_on_all_ranks_and_exchanges_checkpoints_with_torch():
    model, other = sharded(), sharded("grid")
    train(model, ours := ft.Muon(matrices_of(model)), 1)
    save(model, ours, "muon")
    load(other, theirs := torch.optim.Muon(matrices_of(other)), "muon")
    states = ([whole(s["momentum_buffer"]) for s in o.state.values()] for o in (ours, theirs))
    assert_same_bits(*states)

    before, ours.param_groups[0]["nonfinite"] = weights(model), "skip"
    if dist.get_rank() == 1:
        model[0].weight.grad.to_local()[0] = torch.nan
    ours.step()
    assert ours.skipped_steps == 1
    assert_same_bits(weights(model), before)


@check
def schedule_free_under_fsdp2_evaluates_the_average():
    outputs = []
    for model in (sharded(), network()):
        optimizer = ft.ScheduleFreeAdamW(model.parameters(), lr=0.1)
        optimizer.train()
        train(model, optimizer)
        with torch.no_grad():
            outputs.append([model(batch(0))])
            optimizer.eval()
            outputs[-1].append(model(batch(0)))
    assert_close(*outputs)


@check
def the_recipes_for_torchs_hosts():
    truth = network()
    train(truth, torch.optim.AdamW(truth.parameters(), 1e-3), clip=1.0)
    for word in ("fully_shard", "ZeroRedundancyOptimizer"):
        made = recipe(word, network())
        train(made["model"], made["optimizer"])
        assert_close(weights(made["model"]), weights(truth))


@check
def one_ranks_refusal_ends_the_step_on_all():
    faults = {
        "lr must be": lambda: optimizer.param_groups[0].update(lr=-1.0),
        "betas": lambda: optimizer.param_groups[0].update(betas=(2.0, 0.5)),
        "evaluation mode": lambda: optimizer.param_groups[0].update(train_mode=False),
        "without 'z'": lambda: optimizer.state[p].pop("z"),
    }
    for message, spoil in faults.items():
        p = nn.Parameter(spread(torch.ones(8), "line", [Shard(0)]))
        optimizer, p.grad = ft.ScheduleFreeAdamW([p], clip_norm=1.0), torch.ones_like(p)
        optimizer.train()
        optimizer.step()
        before, is_at_fault = p.to_local().detach().clone(), dist.get_rank() == 1
        if is_at_fault:
            spoil()
        expected = message if is_at_fault else "failed in another process"
        with pytest.raises((ValueError, KeyError, RuntimeError), match=expected):
            optimizer.step()
        assert_same_bits(p.to_local(), before)


@check
def deferred_gradients_are_reduced_under_fsdp2():
    model, single = deferred_twins.network()[:1], deferred_twins.network()[:1]
    ft.defer_gradients(model)
    fully_shard(model, mesh=meshes["line"])
    nodes = []
    model[0].register_forward_hook(lambda _, inputs, output: nodes.append(output.grad_fn))
    deferred_twins.backward(model, dist.get_rank())
    assert isinstance(nodes[0], torch.autograd.function.BackwardCFunction), "it was not deferred"
    ft.SGD(model.parameters(), 1e-3).step()
    for rank in range(RANKS):
        deferred_twins.backward(single, rank)
    torch.optim.SGD(single.parameters(), 1e-3 / RANKS).step()
    for p, q in zip(model.parameters(), single.parameters(), strict=True):
        assert_is_shard_of(p, q)
