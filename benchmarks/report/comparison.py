"""One of ours beside its rival, over separate runs of the benchmark."""

from collections.abc import Sequence
from statistics import median, mode
from typing import NamedTuple

from benchmarks.harness.race import Result
from benchmarks.report.formatting import as_shown, number

ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "neon": "NEON"}

_TIE = 1.05


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        return 1 / _TIE < self.median < _TIE

    @property
    def middle(self) -> str:
        return "tie" if self.is_tie else f"{number(self.median)}x"

    def __str__(self) -> str:
        if self.low == self.high:
            return self.middle
        return f"{self.middle} ({number(self.low)} to {number(self.high)})"


class Runs:
    """Runs on one machine. Times are those of the first run's instruction set."""

    def __init__(self, runs: Sequence[Result]) -> None:
        self.runs = runs
        self.isas = list(dict.fromkeys(run["machine"]["isa"] for run in runs))

    def rows(self, name: str, isa: str | None = None) -> list[Result]:
        """The row in each run that has it."""
        runs = (run for run in self.runs if run["machine"]["isa"] == (isa or self.isas[0]))
        return [row for run in runs for row in run["rows"] if row["name"] == name]

    def has(self, name: str) -> bool:
        return any(map(_rival, self.rows(name)))

    def rival(self, name: str, isa: str | None = None) -> str:
        """The contender that was most often the fastest."""
        return mode([*filter(None, map(_rival, self.rows(name, isa)))] or [""])

    def value(self, name: str, contender: str, key: str, isa: str | None = None) -> float | None:
        """The median of a contender's "seconds", or of another of its results."""
        values = [_value(row, contender, key) for row in self.rows(name, isa)]
        return median(found) if (found := [x for x in values if x]) else None

    def speedup(self, name: str, ours: str, isa: str, rival: str | None = None) -> Ratio | None:
        """The quotient of the two times that the docs show, and its range over the runs."""
        pair = rival or self.rival(name, isa), ours
        times = [[_value(row, x, "seconds") for x in pair] for row in self.rows(name, isa)]
        if not (ratios := [theirs / own for theirs, own in times if theirs and own]):
            return None
        theirs, own = (as_shown(self.value(name, x, "seconds", isa)) for x in pair)
        return Ratio(theirs / own, min(ratios), max(ratios))


def _value(row: Result, contender: str, key: str) -> float | None:
    result = row["contenders"].get(contender, {})
    return (result | result.get(row["measure"], {})).get(key)


def _rival(row: Result) -> str | None:
    return row["peer"] or next((target["rival"] for target in row["targets"]), None)
