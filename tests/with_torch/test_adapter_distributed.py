"""DDP and ZeRO with the adapter in two local processes, against torch's AdamW in one."""

import runpy
import subprocess
import sys

import deferred_twins
import distributed_worker
import pytest
import torch

import fastoptim.torch as ft

CLOSE = {"rtol": 0, "atol": 2e-5}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = distributed_worker.ON_LOOPBACK
    command = [sys.executable, distributed_worker.__file__]
    workers = [subprocess.Popen([*command, str(rank), folder], env=env) for rank in range(2)]
    try:
        assert [worker.wait(timeout=150) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(distributed_worker.EXAMPLE))


@pytest.fixture(scope="module")
def single(example):
    model = example["network"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=example["LR"])
    example["train"](model, optimizer)
    return model, optimizer


@pytest.mark.parametrize("run", ["ddp", "zero", "bfloat16", "scheduled"])
def test_replicas_keep_the_same_bits(ranks, run):
    torch.testing.assert_close(ranks[0][run], ranks[1][run], rtol=0, atol=0)


@pytest.mark.parametrize("run", ["ddp", "zero"])
def test_two_processes_match_one(ranks, single, run):
    torch.testing.assert_close(ranks[0][run], single[0].state_dict(), **CLOSE)


def test_bfloat16_replicas_train(ranks, example):
    start = example["network"]().bfloat16().state_dict()
    assert not any(torch.equal(start[name], ranks[0]["bfloat16"][name]) for name in start)


def test_zero_shards_the_state(ranks):
    assert sorted(rank["local_states"] for rank in ranks) == [1, 3]


@pytest.mark.parametrize("adamw", [ft.AdamW, torch.optim.AdamW])
def test_zero_checkpoint_opens_in_one_process(ranks, single, example, adamw):
    optimizer = adamw(example["network"]().parameters())
    optimizer.load_state_dict(ranks[0]["zero_state"])
    states = [o.state_dict()["state"] for o in (optimizer, single[1])]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)


def test_zero_follows_a_scheduler(ranks, example):
    model = example["network"]()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        example["train"](model, optimizer, steps=5)
        optimizer.param_groups[0]["lr"] /= 2
    torch.testing.assert_close(ranks[0]["scheduled"], model.state_dict(), **CLOSE)


def test_deferred_gradients_are_averaged(ranks):
    model = deferred_twins.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3 / 2)
    for _ in range(3):
        optimizer.zero_grad()
        for seed in range(4):
            deferred_twins.backward(model, seed)
        optimizer.step()
    for weights in (*ranks[0]["deferred"], *ranks[1]["deferred"]):
        deferred_twins.assert_close(weights, [p[:9] for p in model.parameters()], 1e-11)
