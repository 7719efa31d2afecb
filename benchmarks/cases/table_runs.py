"""Whole runs of models that are mostly a table, with and without rows that wait."""

from benchmarks.cases.common import whole_run
from benchmarks.contenders import Contender
from benchmarks.harness.row import Family, Row, Table
from benchmarks.report import layouts
from benchmarks.workloads import Workload
from benchmarks.workloads.table_libraries import ComplEx, MiniLM, Recommender


def _run(name: str, title: str, kind: type, factor: float, **budget: int) -> Row:
    before = Contender.of("torch fused", kind, ours=False)
    after = Contender.of("lazy=True", kind, ours=True)
    workload = Workload(kind="training", **budget)
    return whole_run(name, title, workload, before, after, factor=factor, rounds=1 if budget else 3)


_ROWS = (
    _run("recommender", "recommender, 200,000 rows", Recommender, 3),
    _run("complex", "PyKEEN's ComplEx, 100,000 entities", ComplEx, 5, steps=60, batch=256),
    _run("minilm", "multilingual MiniLM, 8 x 24 tokens", MiniLM, 1.5, steps=20, batch=8),
)
_NAMES = tuple(row.name for row in _ROWS)

FAMILY = Family(
    "table-runs",
    _ROWS,
    (Table("table-runs", layouts.whole_runs, _NAMES),),
)
