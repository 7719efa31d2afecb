"""Runs the checks of the rank_checks files in four processes, which are started once."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import rank_checks_ddp
import rank_checks_dtensors  # noqa: F401
import rank_checks_flat_hosts  # noqa: F401
import torch
import torch.distributed as dist
from ranks import CHECKS, RANKS, meshes
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder in which each rank marks the checks that it has passed, and the run's errors."""
    folder = tmp_path_factory.mktemp("ranks")
    variables = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, folder]
    run = subprocess.run(
        command, env=os.environ | variables, stderr=subprocess.PIPE, text=True, timeout=900
    )
    return folder, run.stderr


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(finished, name):
    folder, errors = finished
    assert len([*folder.glob(f"{name}.passed.*")]) == RANKS, errors[-4000:]


def run_rank(rank, folder):
    """The first failure ends all ranks, since the others would wait for this one."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), world_size=RANKS, rank=rank)
    meshes["line"] = init_device_mesh("cpu", (RANKS,))
    meshes["grid"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    for name, function in CHECKS.items():
        function()
        (folder / f"{name}.passed.{rank}").touch()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import deepspeed

    # DeepSpeed would take a minute to compile this operation, which only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Forking saves each rank the seconds that the imports take, the example's among them.
    rank_checks_ddp.example()
    torch.multiprocessing.start_processes(run_rank, [Path(sys.argv[1])], RANKS, start_method="fork")
