"""One of ours beside its rival, over separate runs of the benchmark."""

from collections.abc import Sequence
from statistics import median, mode
from typing import NamedTuple

from benchmarks.harness.race import Result, ratio_of
from benchmarks.report.formatting import number

ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "neon": "NEON"}

_TIE = 1.05


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Ratio":
        return cls(median(ratios), min(ratios), max(ratios))

    @property
    def is_tie(self) -> bool:
        return self.low <= 1 <= self.high or 1 / _TIE < self.median < _TIE

    def __str__(self) -> str:
        middle = "tie" if self.is_tie else f"{number(self.median)}x"
        if self.low == self.high:
            return middle
        return f"{middle} ({number(self.low)} to {number(self.high)})"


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

    def rival(self, name: str) -> str:
        return mode(filter(None, map(_rival, self.rows(name))))

    def value(self, name: str, contender: str, key: str) -> float | None:
        """The median of a contender's "seconds", or of another of its results."""
        values = []
        for row in self.rows(name):
            result = row["contenders"].get(contender, {})
            values.append((result | result.get(row["measure"], {})).get(key))
        return median(found) if (found := [x for x in values if x]) else None

    def speedup(self, name: str, ours: str, isa: str, rival: str | None = None) -> Ratio | None:
        """Without `rival`, it is over whichever was the fastest in each run."""
        ratios = [
            ratio_of(row["contenders"].get(rival or _rival(row), {}), row["measure"], ours)
            for row in self.rows(name, isa)
        ]
        return Ratio.of(found) if (found := [x for x in ratios if x]) else None


def _rival(row: Result) -> str | None:
    return row["peer"] or next((target["rival"] for target in row["targets"]), None)
