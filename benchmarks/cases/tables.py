"""An iteration of dense Adam on embedding tables: in the example's recommender, and in NumPy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import fastoptim
from benchmarks.contenders import Contender
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.report import layouts
from benchmarks.report.comparison import ISA_NAMES, Runs
from benchmarks.report.formatting import duration, table
from benchmarks.workloads import Workload

_BATCHES = 4096  # Enough that a row's visits do not repeat while its momentum lasts.
_CHECKED_STEPS = 3


class Ranking(Trial):
    """Half of the rows are users, and half items. Ids are uniform, so rows wait longest."""

    def __init__(self, workload: Workload, library: str, **options: Any) -> None:
        import torch

        import fastoptim.torch
        from examples.recommender import Ranker

        torch.manual_seed(0)
        self.rows, self.is_lazy = workload.shapes[0][0], options.get("lazy", False)
        self.is_sparse = library == "sparse"
        self.model = Ranker(self.rows, self.rows, self.is_sparse)
        self.batches = torch.randint(self.rows, (_BATCHES, 3, workload.batch))
        if library == "fastoptim":
            fastoptim.torch.defer_gradients(self.model, **options)
        optimizer = {
            "fastoptim": fastoptim.torch.Adam,
            "torch": partial(torch.optim.Adam, **options),
            "sparse": torch.optim.SparseAdam,
        }[library](list(self.model.parameters()))
        batches = cycle([tuple(batch) for batch in self.batches])

        def prepare() -> None:
            optimizer.zero_grad()
            self.model(*next(batches)).backward()

        self.prepare, self.step = prepare, optimizer.step

    def check(self) -> None:
        """Compares the first steps with torch's in float64, on a copy of the rows that they use."""
        import torch

        from examples.recommender import Ranker

        used, batches = self.batches[:_CHECKED_STEPS].unique(return_inverse=True)
        twin = Ranker(len(used), len(used), self.is_sparse).double()
        twin.load_state_dict({name: w[used] for name, w in self.model.state_dict().items()})
        start = torch.cat([*twin.parameters()])
        adam = torch.optim.SparseAdam if self.is_sparse else torch.optim.Adam
        optimizer = adam(list(twin.parameters()))
        for batch in batches:
            optimizer.zero_grad()
            twin(*batch).backward()
            optimizer.step()
            self.prepare()
            self.step()
        expected = torch.cat([*twin.parameters()])
        error = torch.cat([w[used] for w in self.model.parameters()]) - expected
        if not (share := (error.norm() / (expected - start).norm()).item()) < 1e-3:
            raise WrongResultError(f"it is off by {share:.1e} of the distance moved")
        # A row that has never had a gradient is cheap to catch up, so visit most rows first.
        for _ in range(3 * self.rows // len(batches[0, 0]) if self.is_lazy else 0):
            self.prepare()
            self.step()


class Lookups(Trial):
    """A NumPy iteration's own part: it looks up the rows of 1,024 triples, and steps with Adam."""

    def __init__(self, workload: Workload, is_table: bool) -> None:
        rng, (shape,) = np.random.default_rng(0), workload.shapes
        weights = rng.random(shape, np.float32)
        self.table = table = fastoptim.Table(weights) if is_table else weights
        self.ids = rng.integers(len(table), size=(_BATCHES, 3 * workload.batch))
        self.values = values = 1e-4 * rng.standard_normal((self.ids.shape[1], shape[1]), np.float32)
        optimizer, batches = fastoptim.Adam(table), cycle(self.ids)

        def step() -> None:
            ids = next(batches)
            table[ids] if is_table else table.take(ids, 0)
            optimizer.step(fastoptim.Rows(ids, values, copy=False))

        self.step = step

    def check(self) -> None:
        ids, places = np.unique(self.ids[0], return_inverse=True)
        expected = self.table[ids]
        gradient = np.zeros_like(expected) + fastoptim.Rows(places, self.values)
        expected -= 1e-3 * gradient / (abs(gradient) + 1e-8)
        self.step()
        if not np.allclose(self.table[ids], expected, 0, 1e-6):
            raise WrongResultError("its first step is not Adam's")
        for _ in range(3 * len(self.table) // self.ids.shape[1]):
            self.step()


LAZY = Contender.of("rows that wait", Ranking, library="fastoptim", lazy=True)
DEFERRED = Contender.of("no stored gradient", Ranking, library="fastoptim")
FUSED = Contender.of("torch fused", Ranking, library="torch", fused=True)
HUGE_PAGES = replace(FUSED, name="fused, huge pages", environment={"THP_MEM_ALLOC_ENABLE": "1"})
PLAIN = Contender.of("torch", Ranking, library="torch")
SPARSE = Contender.of("torch SparseAdam", Ranking, library="sparse")
_PEERS = (PLAIN, FUSED, HUGE_PAGES, SPARSE)


def _iteration(rows: int, deferred: float, lazy: float) -> Row:
    target = partial(Target, measure="iteration")
    targets = (
        target(FUSED.name, (FUSED,), deferred, subject=DEFERRED),
        target(FUSED.name, (FUSED,), lazy, subject=LAZY),
        target(SPARSE.name, (SPARSE,), 1, subject=LAZY),
    )
    workload = Workload(((rows // 2, 64),) * 2, kind="custom", batch=1024)
    contenders = (LAZY, DEFERRED, *_PEERS)
    return Row(
        f"torch-table-{rows}",
        f"{rows:,} rows",
        workload,
        contenders,
        targets,
        (FUSED,),
        "iteration",
        seconds=0.1,
    )


def _times_and_speedups(runs: Runs, names: Sequence[str]) -> str:
    """A column for each size: every contender's time, then ours over torch's fused Adam."""
    names = [name for name in names if runs.has(name)]
    lines = [
        (x.name, *(duration(runs.value(name, x.name, "seconds") or 0) for name in names))
        for x in (*_PEERS, DEFERRED, LAZY)
    ]
    for x in (DEFERRED, LAZY):
        by_isa = zip(*(layouts.ratios(runs, name, x.name) for name in names), strict=True)
        for isa, ratios in zip(runs.isas, by_isa, strict=False):
            lines.append((f"{x.name}, over fused, {ISA_NAMES[isa]}", *ratios))
    return table(("one iteration", *(runs.rows(name)[0]["title"] for name in names)), lines)


_ITERATIONS = (
    _iteration(10_000, 0.95, 0.95),
    _iteration(100_000, 1.5, 3),
    _iteration(10**6, 5, 50),
)


def _lookups(rows: int) -> Row:
    ours = Contender.of("Table", Lookups, is_table=True)
    plain = Contender.of("array with Rows", Lookups, is_table=False)
    workload = Workload(((rows, 64),), kind="custom", batch=1024)
    target = Target(plain.name, (plain,), 2, at_most=True, subject=ours)
    return Row(f"table-{rows}", f"{rows:,} rows", workload, (ours, plain), (target,), (plain,))


_LOOKUPS = tuple(map(_lookups, (10_000, 100_000, 10**6)))

FAMILY = Family(
    "tables",
    (*_ITERATIONS, *_LOOKUPS),
    (
        Table("torch-tables", _times_and_speedups, tuple(row.name for row in _ITERATIONS)),
        Table("numpy-tables", layouts.all_times, tuple(row.name for row in _LOOKUPS)),
    ),
)
