"""What a row of the comparison has: a workload, its contenders and its targets."""

from dataclasses import dataclass, replace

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
    # The factor on a CPU that lacks these, if it differs.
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
    peers: tuple[Contender, ...] = ()
    measure: str = "step"
    statistic: str = "median"
    seconds: float = 0.03  # The timed part of a turn.
    rounds: int | None = None  # In place of the run's, however long a turn takes.
    repeats: int = 1  # Multiplies the rounds for "at most" targets, a matter of a few percent.
    memory: bool = False  # Needs tensors of over 32 MiB, which malloc maps and unmaps whole.

    @property
    def ours(self) -> tuple[Contender, ...]:
        """The contenders that ratios are taken over."""
        subjects = [self.contenders[0], c.PROPAGATE, *(target.subject for target in self.targets)]
        return tuple(x for x in self.contenders if x in subjects)


def with_baseline(row: Row, install: str) -> Row:
    """Adds a twin of each of ours from another install. The last of ours must be no slower."""
    twins = tuple(replace(x, name=f"{x.name}, baseline", install=install) for x in row.ours)
    target = Target("baseline", twins[-1:], 1.05, True, row.measure, row.ours[-1])
    return replace(row, contenders=(*row.contenders, *twins), targets=(*row.targets, target))


def for_cpu(row: Row, has_avx512: bool, has_bfloat16: bool) -> Row:
    def factor(target: Target) -> float:
        if target.without_bfloat16 and not has_bfloat16:
            return target.without_bfloat16
        return target.without_avx512 if target.without_avx512 and not has_avx512 else target.factor

    return replace(row, targets=tuple(replace(t, factor=factor(t)) for t in row.targets))
