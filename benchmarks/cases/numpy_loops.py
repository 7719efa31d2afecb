"""A step inside a NumPy training loop, where our threads take turns with those of BLAS."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.cases.common import BOTH, dense_peers
from benchmarks.harness.row import Family, Row, Target
from benchmarks.workloads import Workload


def _numpy_loop(width: int, factor: float | None = None) -> Row:
    workload = Workload(((width, width),), kind="numpy loop")
    peers = dense_peers(workload)
    targets = (Target("peer", peers, factor, measure="iteration"),) if factor else ()
    targets += (Target("1 thread", (c.ONE_THREAD,), 1.05, at_most=True, measure="iteration"),)
    contenders = (*BOTH, c.ONE_THREAD, *(*peers, c.NUMBA) * bool(factor))
    name, title = f"iteration-{width}", f"NumPy iteration, {width}²"
    row = Row(name, title, workload, contenders, targets, peers, "iteration", "mean")
    return replace(row, seconds=0.06, repeats=2 if factor else 3)


FAMILY = Family(
    "numpy-loops",
    tuple(_numpy_loop(n, 1 if n in (512, 1024) else None) for n in (256, 384, 512, 1024, 2048)),
)
