"""Steps that form the gradient from its two factors: `Outer` and `defer_gradients`."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.cases.common import dense_peers, without
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.report import layouts
from benchmarks.workloads import Workload


def _outer(m: int, n: int, batch: int, factor: float, memory: bool = False) -> Row:
    workload = Workload(((m, n),), kind="factors", batch=batch)
    target = Target("matmul and the step", (c.MATMUL,), factor, subject=c.OUTER)
    name, title = f"outer-{m}x{n}-{batch}", f"Outer, {m} x {n}, batch {batch}"
    return Row(name, title, workload, (c.OUTER, c.MATMUL), (target,), memory=memory)


def _outer_loop() -> Row:
    workload = Workload(((1024, 1024),), kind="numpy loop", batch=16)
    peers = dense_peers(workload)
    target = Target("peer", peers, 2, measure="iteration", subject=c.OUTER)
    contenders, title = (c.OUTER, c.OURS, *peers), "NumPy iteration with Outer, 1024², batch 16"
    row = Row("loop-outer", title, workload, contenders, (target,), peers, "iteration", "mean")
    return replace(without(row, c.TORCH_FOREACH, c.TORCH), seconds=0.06)


def _deferred(width: int, factor: float) -> Row:
    workload = Workload(rule="adamw", kind="torch loop", model=f"three of {width}", batch=8)
    peers = (c.TORCH_FUSED,)
    target = Target("torch fused", peers, factor, measure="iteration", subject=c.DEFERRED)
    name, title = f"deferred-{width}", f"torch iteration, three layers of {width}, batch 8"
    contenders = (c.DEFERRED, c.ADAPTER, *peers)
    return Row(name, title, workload, contenders, (target,), peers, "iteration", seconds=0.1)


_ROWS = (
    _outer(1024, 1024, 1, 5),
    _outer(1024, 1024, 8, 1.8),
    _outer(1024, 1024, 32, 1.3),
    _outer(4096, 4096, 8, 2.2, memory=True),
    _outer(4096, 4096, 32, 1.9),
    _outer(1024, 1024, 256, 0.95),
    _outer(1024, 1024, 1024, 0.95),
    _outer(1001, 777, 100, 0.95),
    _outer(4099, 10, 64, 0.95),
    _outer(13, 5003, 257, 0.95),
    _outer(64, 28, 32, 0.95),
    _outer_loop(),
    _deferred(2048, 1.35),
    _deferred(4096, 2),
)
_PUBLISHED = (
    *(f"outer-1024x1024-{batch}" for batch in (1, 8, 32, 256)),
    *("outer-4096x4096-8", "outer-64x28-32", "loop-outer", "deferred-2048", "deferred-4096"),
)

FAMILY = Family("outer", _ROWS, (Table("outer", layouts.speedups, _PUBLISHED),))
