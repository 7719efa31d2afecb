"""One rank of test_adapter_distributed.py: RANK FOLDER."""

import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import deferred_twins
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from fastoptim.torch import SGD, AdamW, defer_gradients

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_distributed.py"
ON_LOOPBACK = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


def train_deferred(rank, **options):
    model = DistributedDataParallel(deferred_twins.network(), **options)
    defer_gradients(model)
    optimizer = SGD(model.parameters())
    for set_to_none in (False, True, True):
        with model.no_sync():
            deferred_twins.backward(model, rank)
        deferred_twins.backward(model, 2 + rank)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return [p[:9].detach().clone() for p in model.parameters()]


def main(rank, folder):
    example = runpy.run_path(str(EXAMPLE))
    network, train = example["network"], example["train"]
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=90), world_size=2, rank=rank)
    results = {"ddp": example["train_in_group"](zero=False)[0].state_dict()}

    model, zero = example["train_in_group"](zero=True)
    results["zero"] = model.state_dict()
    results["local_states"] = len(zero.optim.state)
    zero.consolidate_state_dict(to=0)
    results["zero_state"] = zero.state_dict() if rank == 0 else None

    # DDP's gradients become views of its buckets, and each rank has its own global generator.
    model = DistributedDataParallel(network().bfloat16(), gradient_as_bucket_view=True)
    torch.manual_seed(rank)
    train(model, AdamW(model.parameters(), state_dtype=torch.bfloat16), rank, 2, steps=10)
    results["bfloat16"] = model.module.state_dict()

    # The parameters become views of ZeRO's buckets, and a scheduler works through the wrapper.
    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), AdamW, parameters_as_bucket_view=True)
    scheduler = torch.optim.lr_scheduler.StepLR(zero, 1, gamma=0.5)
    for _ in range(2):
        train(model, zero, rank, 2, steps=5)
        scheduler.step()
    results["scheduled"] = model.module.state_dict()

    views = {"gradient_as_bucket_view": True, "find_unused_parameters": True}
    results["deferred"] = [train_deferred(rank), train_deferred(rank, **views)]

    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
