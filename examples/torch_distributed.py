"""Trains on digits in several processes with DistributedDataParallel, on gloo.

    torchrun --standalone --nproc-per-node 2 examples/torch_distributed.py [--zero]

With --zero, ZeroRedundancyOptimizer keeps only a share of the optimizer's state in each process.
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from fastoptim.torch import AdamW

BATCH, STEPS, LR, HELD_OUT = 64, 100, 3e-3, 300

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 10))


def train(model, optimizer, rank=0, world_size=1, steps=STEPS):
    """Every process draws the same batches, and works on its share of each."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = torch.randint(HELD_OUT, len(images), (BATCH,), generator=generator)
        share = batch[rank::world_size]
        logits = model(images[share].to(next(model.parameters()).dtype))
        loss = nn.functional.cross_entropy(logits, labels[share], reduction="sum")
        optimizer.zero_grad()
        (loss * world_size / BATCH).backward()  # DDP averages over the processes
        optimizer.step()


def train_in_group(zero, steps=STEPS):
    model = nn.parallel.DistributedDataParallel(network())
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=AdamW, lr=LR)
    else:
        optimizer = AdamW(model.parameters(), lr=LR)
    train(model, optimizer, dist.get_rank(), dist.get_world_size(), steps)
    return model.module, optimizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--zero", action="store_true", help="shard the optimizer's state")
    zero = parser.parse_args().zero
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    dist.init_process_group("gloo")
    model, _ = train_in_group(zero)
    if dist.get_rank() == 0:
        accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
        print(f"{dist.get_world_size()} processes, held-out accuracy {accuracy:.1%}")
    dist.destroy_process_group()
