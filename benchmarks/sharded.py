"""Times FSDP2's optimizer step in two local processes, against torch's fused AdamW."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastoptim.torch as ft
from benchmarks.workloads import CLIP_NORM

RANKS, WARM_UP = 2, 2
WIDTHS, LAYERS = (128, 512), 6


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


def compare(mesh: DeviceMesh, width: int, clips: bool, rounds: int) -> str:
    runs = [Run(mesh, width, ours, clips) for ours in (False, True)]
    for run in runs:
        run.iterate()
    for pair in zip(*(run.params for run in runs), strict=True):
        torch.testing.assert_close(*(p.to_local() for p in pair), rtol=0, atol=1e-4)
    times = [[run.iterate() for run in runs] for _ in range(WARM_UP + rounds)][WARM_UP:]
    theirs, ours = (statistics.median(each) * 1e3 for each in zip(*times, strict=True))
    size = sum(p.numel() for p in runs[0].params) / 1e6
    row = f"{size:.1f}M in {len(runs[0].params)} tensors | {'yes' if clips else 'no'}"
    return f"| {row} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f} |"


def run_rank(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    for width in WIDTHS:
        for clips in (False, True):
            row = compare(mesh, width, clips, rounds)
            if rank == 0:
                print(row, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    rounds = parser.parse_args().rounds
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print("| weights | clipping | fused AdamW, ms | fastoptim, ms | speed-up |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "store").as_uri(), rounds), RANKS)
