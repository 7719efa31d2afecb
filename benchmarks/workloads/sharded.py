"""Times FSDP2's optimizer step in two local processes, and prints each row's result as JSON.

usage: python -m benchmarks.workloads.sharded ROUNDS fsdp2-WIDTH[-clip]...
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastoptim.torch as ft
from benchmarks.cases.sharded import FAMILY
from benchmarks.contenders import ADAPTER
from benchmarks.harness.race import Result, summary_of, verdicts
from benchmarks.workloads import CLIP_NORM

RANKS, WARM_UP, LAYERS = 2, 2, 6


class Run:
    """One contender, with a transformer of its own."""

    def __init__(self, mesh: DeviceMesh, width: int, ours: bool, clips: bool) -> None:
        torch.manual_seed(0)
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0) for _ in range(LAYERS))
        self.model, self.x = nn.Sequential(*layers), torch.randn(4, 1, width)
        for module in (*self.model, self.model):
            fully_shard(module, mesh=mesh)
        self.params = list(self.model.parameters())
        self.optimizer = (
            ft.AdamW(self.params, clip_norm=CLIP_NORM if clips else None)
            if ours
            else torch.optim.AdamW(self.params, fused=True)
        )
        self.step: Callable[[], object] = self.optimizer.step
        if clips and not ours:
            self.step = self._clip_then_step

    def _clip_then_step(self) -> None:
        nn.utils.clip_grad_norm_(self.params, CLIP_NORM, foreach=True)
        self.optimizer.step()

    def iterate(self) -> float:
        """The seconds that the slower rank takes for the step after a backward pass."""
        self.optimizer.zero_grad()
        (self.model(self.x) - self.x).square().sum().backward()
        dist.barrier()
        start = time.perf_counter()
        self.step()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()


def compare(mesh: DeviceMesh, name: str, rounds: int) -> Result:
    (row,) = (row for row in FAMILY.rows if row.name == name)
    width, clips = row.workload.options["width"], row.workload.options["clips"]
    runs = [Run(mesh, width, ours, clips) for ours in (True, False)]
    for run in runs:
        run.iterate()
    for pair in zip(*(run.params for run in runs), strict=True):
        torch.testing.assert_close(*(p.to_local() for p in pair), rtol=0, atol=1e-4)
    times = [[run.iterate() for run in runs] for _ in range(WARM_UP + rounds)][WARM_UP:]
    size = sum(p.numel() for p in runs[0].params) / 1e6
    row = replace(row, title=f"{row.title}, {size:.1f}M in 2 processes{', clipped' * clips}")
    turns = [[{"step": t, "cores": RANKS} for t in each] for each in zip(*times, strict=True)]
    results = {
        contender.name: {"status": "ok"} | summary_of(row, own, {ADAPTER.name: turns[0]})
        for contender, own in zip(row.contenders, turns, strict=True)
    }
    return verdicts(row, results)


def run_rank(rank: int, store: str, rounds: int, names: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name in names:
        result = compare(mesh, name, rounds)
        if rank == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder, "store").as_uri(), int(sys.argv[1]), sys.argv[2:]
        torch.multiprocessing.spawn(run_rank, arguments, RANKS)
