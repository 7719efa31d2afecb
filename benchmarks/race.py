"""Runs one row in interleaved rounds, and judges its targets."""

import contextlib
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.rows import Row, Target
from benchmarks.trials import SLOW
from benchmarks.worker import ContenderError, Workers

Result = dict[str, Any]

_ROUNDS_IF_SLOW = 3


def run_row(row: Row, entrants: Sequence[Contender], workers: Workers, rounds: int) -> Result:
    """`entrants` are some of the row's contenders, with ours first."""
    if row.memory:  # Arrays that reuse an earlier row's freed heap would seem to cost nothing.
        workers.close_all()
    race = _Race(row, workers)
    race.load(entrants)
    ours, *others = entrants
    race.build(ours)
    for heat in _heats(row, race.standing(others)):
        for contender in heat:
            race.build(contender)
        race.run(ours, heat, rounds * row.repeats)
        for contender in heat:
            workers.drop(contender)
    workers.drop(ours)

    results = {c.name: race.results[c.name] for c in entrants}
    peer = _fastest(results, row.peers, row.measure)
    return {
        "name": row.name,
        "title": row.title,
        "kind": row.workload.kind,
        "weights": row.workload.size,
        "measure": row.measure,
        "statistic": row.statistic,
        "peer": peer,
        "contenders": results,
        "targets": [judge(target, results) for target in row.targets],
    }


def _heats(row: Row, others: list[Contender]) -> list[list[Contender]]:
    """Splits a row that would not fit in memory. Ours runs in every heat."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    arrays = 2.5 + row.workload.moments + row.workload.clip_and_average
    each = arrays * row.workload.size * max(4, np.dtype(row.workload.dtype).itemsize)
    room = max(1, int(0.6 * memory / max(each, 1)) - 1)
    return [others[start : start + room] for start in range(0, len(others), room)] or [[]]


class _Race:
    def __init__(self, row: Row, workers: Workers) -> None:
        self.row, self.workers = row, workers
        self.results: dict[str, Result] = {c.name: {"status": "ok"} for c in row.contenders}

    def standing(self, contenders: Sequence[Contender]) -> list[Contender]:
        return [c for c in contenders if self.results[c.name]["status"] == "ok"]

    @contextlib.contextmanager
    def _recording_failure(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            self.results[contender.name] = {"status": error.status, "note": error.reason}

    def load(self, contenders: Sequence[Contender]) -> None:
        """Lets the libraries import side by side. `build` will meet and record any failure."""
        workers = {self.workers.of(contender): contender for contender in contenders}
        for worker, contender in workers.items():
            worker.send("load", contender)
        for worker in workers:
            with contextlib.suppress(ContenderError):
                worker.receive()

    def build(self, contender: Contender) -> None:
        with self._recording_failure(contender):
            request = "build", contender, self.row.workload, self.row.memory
            self.results[contender.name] |= self.workers.of(contender).ask(*request)

    def run(self, ours: Contender, others: list[Contender], rounds: int) -> None:
        turns: dict[str, list[Result]] = {c.name: [] for c in (ours, *others)}
        rng = np.random.default_rng(0)
        for number in range(rounds):
            # Shuffled, since in a mere rotation each would always follow the same contender.
            for contender in rng.permutation(self.standing([ours, *others])):
                taken = turns[contender.name]
                if number >= _ROUNDS_IF_SLOW and taken[0]["step"] > SLOW:
                    continue
                with self._recording_failure(contender):
                    request = "turn", contender.name, self.row.seconds, self.row.statistic
                    taken.append(self.workers.of(contender).ask(*request))
        baseline = turns[ours.name] if self.standing([ours]) else []
        for contender in self.standing([ours, *others]):
            summary = self._summary(turns[contender.name], baseline)
            self.results[contender.name] = summary | self.results[contender.name]

    def _summary(self, turns: list[Result], ours: list[Result]) -> Result:
        """A ratio is this contender's time over ours, in the rounds that both took part in."""
        typical = {"median": statistics.median, "mean": statistics.fmean}[self.row.statistic]
        summary: Result = {"cores": statistics.median(turn["cores"] for turn in turns)}
        for measure in ("step", "iteration") if "loop" in self.row.workload.kind else ("step",):
            times = [turn[measure] for turn in turns]
            summary[measure] = {"seconds": typical(times), "rounds": times}
            if pairs := [(time, turn[measure]) for time, turn in zip(times, ours, strict=False)]:
                theirs, own = zip(*pairs, strict=True)
                ratios = [a / b for a, b in pairs]
                summary[measure]["ratio"] = typical(theirs) / typical(own)
                summary[measure]["range"] = [min(ratios), max(ratios)]
        return summary


def _fastest(results: dict[str, Result], rivals: Sequence[Contender], measure: str) -> str | None:
    timed = [c.name for c in rivals if "ratio" in results.get(c.name, {}).get(measure, {})]
    return min(timed, key=lambda name: results[name][measure]["ratio"], default=None)


def judge(target: Target, results: dict[str, Result]) -> Result:
    """A target is met only against all of its rivals. Without some, it is at best "open"."""
    absent = [c.name for c in target.rivals if results.get(c.name, {}).get("status") != "ok"]
    judged = {
        "label": target.label,
        "factor": target.factor,
        "at_most": target.at_most,
        "measure": target.measure,
        "absent": absent,
        "rival": (rival := _fastest(results, target.rivals, target.measure)),
    }
    if rival is None:
        return judged | {"verdict": "open"}
    timing = results[rival][target.measure]
    ratio, *spread = (1 / x if target.at_most else x for x in (timing["ratio"], *timing["range"]))
    reached = ratio <= target.factor if target.at_most else ratio >= target.factor
    verdict = "missed" if not reached else "open" if absent else "met"
    return judged | {"ratio": ratio, "range": sorted(spread), "verdict": verdict}
