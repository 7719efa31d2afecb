"""FSDP1 and DeepSpeed, which give the optimizer flat slices of many tensors."""

import pytest
import torch
from ranks import batch, check, network, recipe, train, weights
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close

import fastoptim.torch as ft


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


def train_with_deepspeed(engine):
    for seed in range(3):
        engine.backward((engine(batch(seed, torch.float32)) + 1).square().sum())
        engine.step()


@check
def the_deepspeed_recipe_and_what_it_cannot_have():
    import deepspeed  # The process that collects the tests need not spend seconds on it.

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
