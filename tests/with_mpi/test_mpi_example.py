"""The sharded example, in local processes, against one process that runs the reference."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import fastoptim as fo

EXAMPLE = Path(__file__).parents[2] / "examples" / "mpi_sharded.py"
LOOPBACK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@pytest.fixture(scope="module")
def single_process_weights():
    example = runpy.run_path(str(EXAMPLE))
    weights = example["initial_weights"]()
    m, v = np.zeros_like(weights), np.zeros_like(weights)
    options, clipped = {"lr": example["LR"], "clip_norm": example["CLIP_NORM"]}, 0
    for step, rows in enumerate(example["batches"](), 1):
        gradient = example["summed_gradient"](weights, rows) / len(rows)
        clipped += np.linalg.norm(gradient) > options["clip_norm"]
        fo.reference.adam(weights, gradient, m, v, step=step, **options)
    assert clipped > 20
    assert len(weights) % 2, "the shards should be uneven"
    return weights


def test_two_ranks_match_one_process(single_process_weights, tmp_path):
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    launch = [mpiexec, "-launcher", "fork", "-localhost", "127.0.0.1", "-n", "2"]
    done = subprocess.run(
        [*launch, sys.executable, "-m", "mpi4py", EXAMPLE, "--save", tmp_path / "rank"],
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "300"},
        capture_output=True,
        text=True,
        timeout=330,
    )
    assert done.returncode == 0, done.stderr
    first, second = (np.load(tmp_path / f"rank{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, single_process_weights, rtol=0, atol=2e-5)
    assert float(done.stdout.split()[-1].rstrip("%")) > 88
