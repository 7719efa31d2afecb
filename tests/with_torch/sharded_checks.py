"""The checks of test_adapter_sharded.py, which four processes run together: FOLDER.

The truth is one process with the whole model, which each rank computes for itself.
"""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from adapter_pair import CASES, assert_same_bits, params_of, through_a_file, torch_class
from doc_pages import run_recipe
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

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


@check
def every_rule_under_fsdp2_matches_torch():
    for name, options in CASES:
        if name == "SparseAdam":
            continue
        model, single = sharded(), network()
        ours = getattr(ft, name)(model.parameters(), **options)
        theirs = torch_class(name)(single.parameters(), **options)
        train(model, ours), train(single, theirs)
        assert_close(weights(model), weights(single))
        for p, q in zip(model.parameters(), single.parameters(), strict=True):
            assert ours.state[p].keys() == theirs.state[q].keys()
            for key, value in theirs.state[q].items():
                assert not value.ndim or ours.state[p][key].placements == p.placements
                assert_close(whole(ours.state[p][key]), value)
        assert reductions_in_a_step(ours) == 0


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


def zero_over(gradients, group=None, **options):
    params = [nn.Parameter(torch.zeros(1, dtype=torch.float64)) for _ in gradients]
    for p, g in zip(params, gradients, strict=True):
        p.grad = None if g is None else torch.full_like(p, g)
    return params, ZeroRedundancyOptimizer(params, ft.SGD, group, lr=1.0, **options)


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
def ddp_gets_no_extra_communication():
    model, single = nn.parallel.DistributedDataParallel(network()), network()
    ours = ft.SGD(model.parameters(), 0.1, clip_norm=0.5, nonfinite="skip", ema=0.9)
    train(model, ours), train(single, torch.optim.SGD(single.parameters(), 0.1), clip=0.5)
    assert_close(weights(model), weights(single))
    assert reductions_in_a_step(ours) == 0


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


def fsdp1(use_orig_params):
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=use_orig_params)


@check
def fsdp1_trains_and_refuses_what_needs_the_whole_model():
    single = network()
    train(single, torch.optim.AdamW(single.parameters(), 0.1))
    for use_orig_params in (False, True):
        model = fsdp1(use_orig_params)
        train(model, ft.AdamW(model.parameters(), 0.1))
        for extra in ({"clip_norm": 1.0}, {"nonfinite": "skip"}, {"ema": 0.9}):
            with pytest.raises(
                ValueError, match=f"{next(iter(extra))} .* FullyShardedDataParallel"
            ):
                ft.AdamW(model.parameters(), **extra).step()
        with pytest.raises(ValueError, match="whole tensors, and cannot step FullySharded"):
            ft.Adagrad(model.parameters(), rowwise=True).step()
        with FullyShardedDataParallel.summon_full_params(model):
            assert_close(weights(model), weights(single))


@check
def what_shards_cannot_have_is_refused():
    model, single = sharded(), network()
    with pytest.raises(TypeError, match="DTensor, so its state cannot be int8"):
        train(model, ft.Adam(model.parameters(), state_dtype="int8"))
    with pytest.raises(ValueError, match="ema cannot be used under ZeroRedundancyOptimizer"):
        zero_over([1.0], ema=0.9)
    with pytest.raises(ValueError, match="a schedule-free rule cannot be used under Zero"):
        ZeroRedundancyOptimizer(single.parameters(), ft.ScheduleFreeAdamW)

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


@check
def rules_that_need_whole_tensors_refuse_shards():
    matrices = [p for p in sharded().parameters() if p.ndim == 2]
    for kind in (ft.Adafactor, ft.LAMB, ft.Muon):
        with pytest.raises(ValueError, match="needs whole tensors"):
            kind(matrices).step()
    with pytest.raises(ValueError, match="needs whole tensors"):
        ft.Adagrad(matrices, rowwise=True).step()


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


def recipe(word, model):
    return run_recipe("docs/distributed.md", word, model=model, torch=torch)


@check
def the_recipes_for_torchs_hosts():
    truth = network()
    train(truth, torch.optim.AdamW(truth.parameters(), 1e-3), clip=1.0)
    for word in ("fully_shard", "ZeroRedundancyOptimizer"):
        made = recipe(word, network())
        train(made["model"], made["optimizer"])
        assert_close(weights(made["model"]), weights(truth))


def train_with_deepspeed(engine):
    for seed in range(3):
        engine.backward((engine(batch(seed, torch.float32)) + 1).square().sum())
        engine.step()


@check
def the_deepspeed_recipe_and_what_it_cannot_have():
    truth = network(torch.float32)
    train(truth, torch.optim.AdamW(truth.parameters(), 1e-3), clip=1.0)
    made = recipe("deepspeed", network(torch.float32))
    train_with_deepspeed(made["engine"])
    assert type(made["engine"].basic_optimizer) is ft.AdamW
    assert_close(weights(made["model"]), weights(truth), rtol=0, atol=1e-6)

    def engine_for(stage, cls=ft.AdamW, **extras):
        model, config = network(torch.float32), made["config"]
        groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
        config = config | {"zero_optimization": {"stage": stage}}
        return deepspeed.initialize(model=model, optimizer=cls(groups, **extras), config=config)[0]

    for stage in (0, 1, 3):
        engine = engine_for(stage, **({} if stage else {"nonfinite": "raise"}))
        train_with_deepspeed(engine)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            assert_close(weights(engine), weights(truth), rtol=0, atol=1e-6)
    for stage, extra in ((1, {"clip_norm": 1.0}), (2, {"ema": 0.9}), (3, {"nonfinite": "skip"})):
        with pytest.raises(ValueError, match=f"{next(iter(extra))} cannot be used under DeepSpeed"):
            train_with_deepspeed(engine_for(stage, **extra))
    with pytest.raises(ValueError, match="whole tensors, and cannot step DeepSpeed's flat slices"):
        train_with_deepspeed(engine_for(2, ft.LAMB))


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=RANKS, rank=rank)
    meshes["line"] = init_device_mesh("cpu", (RANKS,))
    meshes["grid"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    failures = {}
    for name, function in CHECKS.items():
        try:
            failures[name] = function()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # DeepSpeed would take a minute to compile this operation, which only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Forking saves each rank the seconds that the imports take.
    torch.multiprocessing.start_processes(run_rank, [Path(sys.argv[1])], RANKS, start_method="fork")
