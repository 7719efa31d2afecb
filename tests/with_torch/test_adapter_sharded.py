"""FSDP2, tensor parallelism, ZeRO, FSDP1 and DeepSpeed in four processes: see sharded_checks.py."""

import json
import os
import subprocess
import sys

import pytest
import sharded_checks
from distributed_worker import ON_LOOPBACK


@pytest.fixture(scope="module")
def failures_by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    env = ON_LOOPBACK | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, sharded_checks.__file__, folder], env=env, timeout=400)
    return [json.loads((folder / f"{r}.json").read_text()) for r in range(sharded_checks.RANKS)]


@pytest.mark.parametrize("name", sharded_checks.CHECKS)
def test_on_every_rank(failures_by_rank, name):
    for failures in failures_by_rank:
        assert failures[name] is None, failures[name]
