"""L-BFGS and BFGS: the evaluations that they need, their own work, and whole runs."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.cases.common import whole_run
from benchmarks.contenders import Contender
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.harness.timing import Trial, Turn, WrongResultError
from benchmarks.report import layouts
from benchmarks.report.comparison import Runs
from benchmarks.report.formatting import table
from benchmarks.workloads import Workload, classic_problems, full_batch


@functools.cache
def _evaluations() -> list[list[int | None]]:
    """Ours and SciPy's for each problem. Neither stops at a tolerance, which is not the same."""
    from fastoptim.scipy import lbfgs

    def run(problem: classic_problems.Problem, method: object) -> object:
        return classic_problems.losses_seen(problem, method, ftol=0, gtol=0, maxfun=1000)

    return [
        classic_problems.evaluations_to_solve(run(problem, lbfgs), run(problem, "L-BFGS-B"))
        for problem in classic_problems.PROBLEMS
    ]


class Evaluations(Trial):
    """Their geometric mean, over the problems that both solve."""

    def __init__(self, workload: Workload, side: int) -> None:
        self.solved = [sum(map(bool, counts)) for counts in zip(*_evaluations(), strict=True)]
        self.side, self.note = side, f"solves {self.solved[side]} of {len(_evaluations())}"

    def check(self) -> None:
        if self.side == 0 and self.solved[0] < self.solved[1]:
            raise WrongResultError(f"it {self.note}, and SciPy {self.solved[1]}")

    def turn(self, seconds: float, statistic: str) -> Turn:
        mean = statistics.geometric_mean(c[self.side] for c in _evaluations() if all(c))
        return Turn(mean, mean, 1)


def _classic() -> Row:
    ours, scipy = (Contender.of(x, Evaluations, side=i) for i, x in enumerate(["ours", "SciPy"]))
    title = "evaluations on classic problems, geometric mean"
    target = Target("SciPy", (scipy,), 1.1, at_most=True, subject=ours)
    workload = Workload(kind="count")
    return Row("lbfgs-classic", title, workload, (ours, scipy), (target,), (scipy,), rounds=1)


def _classic_table(runs: Runs, names: Sequence[str]) -> str:
    results = runs.rows(names[0])[0]["contenders"].items()
    lines = [(name, r.get("note", ""), f"{r['step']['seconds']:.3g}") for name, r in results]
    return table(("L-BFGS", "classic problems", "evaluations, geometric mean"), lines)


def _solver(name: str, solve: object, **options: object) -> Contender:
    """The variable gives each library a process of its own."""
    contender = Contender.of(name, full_batch.OwnWork)
    return replace(contender, options={"solve": solve, **options}, environment={"SOLVER": name})


_NUMPY = _solver("fo.LBFGS", full_batch.with_numpy)
_METHOD = _solver("fastoptim.scipy", full_batch.with_scipy, ours=True)
_SCIPY = _solver("SciPy", full_batch.with_scipy, ours=False)
_OTHERS = _solver("PyLBFGS", full_batch.with_pylbfgs), _solver("optax", full_batch.with_optax)
_ADAPTER = _solver("fastoptim.torch", full_batch.with_torch, optimizer="LBFGS")
_TORCH = _solver("torch", full_batch.with_torch, optimizer="torch")


def _own_work(size: int, history: int, over_scipy: float, over_torch: float) -> list[Row]:
    def row(dtype: str, factor: float, ours: tuple[Contender, ...], *others: Contender) -> Row:
        workload = Workload(((size,),), kind="custom", options={"history": history}, dtype=dtype)
        targets = tuple(Target(others[0].name, others[:1], factor, subject=x) for x in ours)
        name, title = f"lbfgs-{size}-{dtype}", f"{size:,} {dtype}, history {history}"
        return Row(name, title, workload, (*ours, *others), targets, others[:1], rounds=3)

    return [
        row("float64", over_scipy, (_NUMPY, _METHOD), _SCIPY, *_OTHERS),
        row("float32", over_torch, (_ADAPTER,), _TORCH),
    ]


def _deblurring() -> Row:
    scipy, ours = (
        Contender.of(name, full_batch.Deblurring, ours=name != "SciPy")
        for name in ("SciPy", "fastoptim.scipy")
    )
    workload = Workload(kind="training", options={"goal": 4.325})  # 0.1% above the least loss
    return whole_run(
        "deblurring", "non-negative deblurring, 256²", workload, scipy, ours, factor=2.5, rounds=3
    )


def _pinn(name: str, title: str, cls: str, factor: float, rounds: int, **problem: object) -> Row:
    torch = Contender.of("torch LBFGS", full_batch.Pinn, optimizer="torch")
    ours = Contender.of(f"fastoptim.torch.{cls}", full_batch.Pinn, optimizer=cls)
    workload = Workload(kind="training", options=problem)
    return whole_run(name, title, workload, torch, ours, factor=factor, rounds=rounds)


_OWN_WORK = (
    *_own_work(1000, 100, 8, 8),
    *_own_work(10_000, 100, 8, 5),
    *_own_work(100_000, 10, 5, 3),
    *_own_work(1_000_000, 10, 4, 1.2),
)
_RUNS = (
    _deblurring(),
    _pinn(
        "poisson",
        "Poisson PINN, 501 weights, 2 seeds",
        "LBFGS",
        1.5,
        3,
        equation=full_batch.poisson,
        depth=2,
        points=256,
        goal=1e-6,
        seeds=2,
    ),
    _pinn(
        "burgers",
        "Burgers PINN, 921 weights, 3 seeds",
        "BFGS",
        2.5,
        1,
        equation=full_batch.burgers,
        depth=3,
        points=1000,
        goal=1e-3,
        seeds=3,
    ),
)

FAMILY = Family(
    "quasi-newton",
    (_classic(), *_OWN_WORK, *_RUNS),
    (
        Table("lbfgs-evaluations", _classic_table, ("lbfgs-classic",)),
        Table("lbfgs-work", layouts.all_times, tuple(row.name for row in _OWN_WORK)),
        Table("lbfgs-runs", layouts.whole_runs, tuple(row.name for row in _RUNS)),
    ),
)
