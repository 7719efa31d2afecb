"""`pytest benchmarks/`: the kernels beside the NumPy reference and pure Python loops."""

from typing import Any

import pytest

from benchmarks.cases import ROWS
from benchmarks.contenders import OURS, PYTHON, REFERENCE, Contender
from benchmarks.harness.builder import build

_WORKLOADS = {row.name: row.workload for row in ROWS}


@pytest.mark.benchmark(max_time=0.5, min_rounds=3)
@pytest.mark.parametrize("contender", [OURS, REFERENCE, PYTHON], ids=lambda c: c.name)
@pytest.mark.parametrize("row", ["tiny", "mlp", "1m-momentum", "1m-rmsprop", "1m-adam"])
def test_step(benchmark: Any, row: str, contender: Contender) -> None:
    workload = _WORKLOADS[row]
    benchmark.group = f"{workload.rule}, {workload.size:,} weights"
    benchmark(build(contender, workload).step)
