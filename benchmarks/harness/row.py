"""A row of the comparison, with its workload, contenders and targets, and a family of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import contenders as c
from benchmarks.contenders import Contender
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Target:
    """`subject` is `factor` times as fast as the fastest rival, or at most that times as slow.

    Peers do not check their gradients, so the usual subject is fastoptim without its check.
    """

    label: str
    rivals: tuple[Contender, ...]
    factor: float
    at_most: bool = False
    measure: str = "step"
    subject: Contender = c.PROPAGATE
    # These replace `factor` on a CPU without AVX-512, or without bfloat16 units.
    without_avx512: float | None = None
    without_bfloat16: float | None = None


@dataclass(frozen=True)
class Row:
    """The first contender is ours, with its defaults. Those that may come close are listed next."""

    name: str
    title: str
    workload: Workload
    contenders: tuple[Contender, ...]
    targets: tuple[Target, ...] = ()
    peers: tuple[Contender, ...] = ()  # A published speed-up is over the fastest of these.
    measure: str = "step"  # Or "iteration", which includes making the gradients.
    statistic: str = "median"
    seconds: float = 0.03  # The timed part of a turn.
    rounds: int | None = None  # The most rounds. If it is set, slow contenders run them all too.
    # Runs the rounds this many times for an "at most" target, which may hinge on a few percent.
    repeats: int = 1
    # Also measure memory. That needs tensors of over 32 MiB, which malloc maps and unmaps whole.
    memory: bool = False
    # A whole run must end within 5% of the first peer's loss. With this, any lower loss passes too.
    lower_loss_passes: bool = False

    @property
    def ours(self) -> tuple[Contender, ...]:
        """fastoptim's contenders, whose times are the denominators of the ratios."""
        subjects = [self.contenders[0], c.PROPAGATE, *(target.subject for target in self.targets)]
        return tuple(x for x in self.contenders if x in subjects)


@dataclass(frozen=True)
class Table:
    """The text between `<!-- figures:NAME -->` and `<!-- /figures:NAME -->` in the docs.

    `layout` is one of report/layouts.py, or a function like them. It gets the results and `rows`,
    which are names, and may be those of another family's rows.
    """

    name: str
    layout: Callable[[Any, Sequence[str]], str]
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Family:
    """The rows on one subject, which can be run and published without the others."""

    name: str
    rows: tuple[Row, ...]
    tables: tuple[Table, ...] = ()
    # A module that times the rows in place of the workers. It is run with the number of rounds and
    # the rows' names as its arguments, and prints each row's `race.verdicts` as a line of JSON.
    program: str | None = None


def with_baseline(row: Row, install: str) -> Row:
    """Adds a twin of each of ours from another install. The last of ours must be no slower."""
    twins = tuple(replace(x, name=f"{x.name}, baseline", install=install) for x in row.ours)
    target = Target("baseline", twins[-1:], 1.05, True, row.measure, row.ours[-1])
    return replace(row, contenders=(*row.contenders, *twins), targets=(*row.targets, target))


def for_cpu(row: Row, has_avx512: bool, has_bfloat16: bool) -> Row:
    """The row with the targets that apply to this CPU."""

    def factor(target: Target) -> float:
        if target.without_bfloat16 and not has_bfloat16:
            return target.without_bfloat16
        return target.without_avx512 if target.without_avx512 and not has_avx512 else target.factor

    return replace(row, targets=tuple(replace(t, factor=factor(t)) for t in row.targets))
