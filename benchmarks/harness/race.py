"""Runs one row in interleaved rounds, and judges its targets."""

import contextlib
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.harness.row import Row, Target
from benchmarks.harness.timing import SLOW, STATISTICS
from benchmarks.harness.worker import ContenderError, Workers

Result = dict[str, Any]

_FIRST_ROUNDS = 3  # A contender that is slow, or far behind another rival, gets only these.
_FAR_BEHIND = 1.5  # Times a rival's time, in every round.
_WIDE_SPREAD = 1.25  # The upper quartile of the rounds' ratios over the lower.
_MOST_ATTEMPTS = 3
_SAME_LOSS = 0.05  # The relative difference that two final losses may have.


def run_row(row: Row, entrants: Sequence[Contender], workers: Workers, rounds: int) -> Result:
    """`entrants` are some of the row's contenders, and include `row.ours`."""
    race = _Race(row, workers)
    for number, batch in enumerate(_batches(row, [c for c in entrants if c not in row.ours])):
        race.build(batch if number else [*row.ours, *batch])
        race.run(batch, min(rounds, row.rounds or rounds))
        for contender in batch:
            workers.drop(contender)
    for contender in row.ours:
        workers.drop(contender)

    race.compare_losses()
    return verdicts(row, {c.name: race.results[c.name] for c in entrants})


def verdicts(row: Row, results: dict[str, Result]) -> Result:
    """The row's result, given each contender's."""
    peer = _fastest(results, row.peers, row.measure, row.ours[0])
    return {
        "name": row.name,
        "title": row.title,
        "kind": row.workload.kind,
        "weights": row.workload.size,
        "measure": row.measure,
        "statistic": row.statistic,
        "ours": [contender.name for contender in row.ours],
        "peer": peer,
        "contenders": results,
        "targets": [judge(target, results) for target in row.targets],
    }


def _batches(row: Row, others: list[Contender]) -> list[list[Contender]]:
    """Splits the contenders into batches that fit in memory. Ours run beside every batch."""
    if not row.workload.size:
        return [others]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    arrays = 2.5 + row.workload.moments + row.workload.clip_and_average
    each = arrays * row.workload.size * max(4, np.dtype(row.workload.dtype).itemsize)
    room = max(1, int(0.6 * memory / each) - len(row.ours))
    return [others[start : start + room] for start in range(0, len(others), room)] or [[]]


class _Race:
    def __init__(self, row: Row, workers: Workers) -> None:
        self.row, self.workers = row, workers
        self.results: dict[str, Result] = {c.name: {"status": "ok"} for c in row.contenders}

    def working(self, contenders: Sequence[Contender]) -> list[Contender]:
        """Those that have not failed so far."""
        return [c for c in contenders if self.results[c.name]["status"] == "ok"]

    @contextlib.contextmanager
    def _recording_failure(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            self.results[contender.name] = {"status": error.status, "note": error.reason}

    def build(self, contenders: Sequence[Contender]) -> None:
        """Two workers build at a time, since more would raise the peak of memory.

        If their checks multiply matrices, only one does, since two BLAS pools stall each other.
        """
        workload = self.row.workload
        multiplies = workload.kind not in ("dense", "whole", "sparse") or workload.rule == "muon"
        queues = defaultdict(list)
        for contender in contenders:
            if not contender.tunes_itself:
                queues[self.workers.of(contender)].append(contender)
        with ThreadPoolExecutor(1 if multiplies else 2) as pool:
            list(pool.map(lambda queue: list(map(self._build, queue)), queues.values()))
        for contender in contenders:
            if contender.tunes_itself:
                self._build(contender)

    def _build(self, contender: Contender) -> None:
        with self._recording_failure(contender):
            request = "build", contender, self.row.workload, self.row.memory
            self.results[contender.name] |= self.workers.of(contender).ask(*request)

    def run(self, others: list[Contender], rounds: int) -> None:
        everyone = [*self.row.ours, *others]
        turns: dict[str, list[Result]] = {c.name: [] for c in everyone}
        rng = np.random.default_rng(0)

        def run_rounds(running: list[Contender], count: int) -> None:
            for _ in range(count):
                # Shuffled, since in a mere rotation each would always follow the same contender.
                for contender in rng.permutation(self.working(running)):
                    with self._recording_failure(contender):
                        request = "turn", contender.name, self.row.seconds, self.row.statistic
                        turns[contender.name].append(self.workers.of(contender).ask(*request))

        run_rounds(everyone, min(rounds, _FIRST_ROUNDS))
        running = [c for c in self.working(everyone) if needs_more(self.row, c, turns)]
        run_rounds(running, rounds - _FIRST_ROUNDS)
        rivals = [*self.row.peers, *(c for t in self.row.targets for c in t.rivals)]
        close = [c for t in self.row.targets if t.at_most for c in (t.subject, *t.rivals)]
        for attempt in range(1, _MOST_ATTEMPTS):
            deciding = [c for c in self.working(running) if c in (*self.row.ours, *rivals)]
            if rounds_disagree(self.row, deciding, turns):
                running = deciding
            elif attempt < self.row.repeats:
                running = [c for c in running if c in close]
            else:
                break
            run_rounds(running, rounds)
        ours = {c.name: turns[c.name] for c in self.working(self.row.ours)}
        for contender in self.working(everyone):
            summary = summary_of(self.row, turns[contender.name], ours)
            self.results[contender.name] = summary | self.results[contender.name]

    def compare_losses(self) -> None:
        """A whole run must end at the loss of the peer's."""
        peer = self.results.get(self.row.peers[0].name, {}) if self.row.peers else {}
        expected = peer.get("loss")
        for contender in self.working(self.row.ours) if expected else ():
            loss = self.results[contender.name]["loss"]
            is_lower = self.row.lower_loss_passes and loss <= expected
            if not (is_lower or abs(loss - expected) <= _SAME_LOSS * expected):
                note = f"its loss is {loss:.4g}, and not {expected:.4g}"
                self.results[contender.name] = {"status": "wrong", "note": note}
                for result in self.results.values():
                    result.get("step", {}).get("over", {}).pop(contender.name, None)


def summary_of(row: Row, turns: list[Result], ours: dict[str, list[Result]]) -> Result:
    """A ratio is this contender's time over one of ours, in the rounds that both ran."""
    typical = STATISTICS[row.statistic]
    summary: Result = {"cores": statistics.median(turn["cores"] for turn in turns)}
    if turns[0].get("loss") is not None:
        summary |= {key: turns[0][key] for key in ("loss", "peak_bytes")}
    iterates = "loop" in row.workload.kind or row.measure == "iteration"
    for measure in ("step", "iteration") if iterates else ("step",):
        times = [turn[measure] for turn in turns]
        summary[measure] = {"seconds": typical(times), "rounds": times, "over": {}}
        for name, our_turns in ours.items():
            pairs = [(t, turn[measure]) for t, turn in zip(times, our_turns, strict=False)]
            theirs, own = zip(*pairs, strict=True)
            ratios = [a / b for a, b in pairs]
            summary[measure]["over"][name] = {
                "ratio": typical(theirs) / typical(own),
                "range": [min(ratios), max(ratios)],
            }
    return summary


def needs_more(row: Row, contender: Contender, turns: dict[str, list[Result]]) -> bool:
    """Whether further rounds could make a contender the fastest of the peers or of some rivals."""
    own = turns[contender.name]
    if own[0]["step"] > SLOW and row.rounds is None:
        return False

    def is_far_ahead(rival: Contender) -> bool:
        theirs = turns.get(rival.name, [])
        return len(theirs) == len(own) and all(
            a[row.measure] > _FAR_BEHIND * b[row.measure] for a, b in zip(own, theirs, strict=True)
        )

    groups = [g for g in (row.peers, *(t.rivals for t in row.targets)) if contender in g]
    return not groups or not all(any(map(is_far_ahead, group)) for group in groups)


def rounds_disagree(row: Row, running: list[Contender], turns: dict[str, list[Result]]) -> bool:
    """Whether the ratio of the nearest rival to ours varies widely from round to round."""
    times = {c.name: [turn[row.measure] for turn in turns[c.name]] for c in running}
    own = times.get(row.ours[0].name, [])
    others = [times[c.name] for c in running if c not in row.ours]
    if len(own) <= _FIRST_ROUNDS or not others:
        return False
    nearest = min(others, key=statistics.median)
    lower, _, upper = statistics.quantiles([a / b for a, b in zip(nearest, own, strict=False)])
    return upper > _WIDE_SPREAD * lower


def ratio_of(result: Result, measure: str, ours: str) -> float | None:
    """A contender's time over that of one of ours, if both were timed."""
    return result.get(measure, {}).get("over", {}).get(ours, {}).get("ratio")


def _fastest(
    results: dict[str, Result], rivals: Sequence[Contender], measure: str, ours: Contender
) -> str | None:
    ratios = {c.name: ratio_of(results.get(c.name, {}), measure, ours.name) for c in rivals}
    return min(filter(ratios.get, ratios), key=ratios.get, default=None)


def judge(target: Target, results: dict[str, Result]) -> Result:
    """A target is met only against all of its rivals. Without some, it is at best "open"."""
    absent = [c.name for c in target.rivals if results.get(c.name, {}).get("status") != "ok"]
    judged = {
        "subject": target.subject.name,
        "label": target.label,
        "factor": target.factor,
        "at_most": target.at_most,
        "measure": target.measure,
        "absent": absent,
        "rival": (rival := _fastest(results, target.rivals, target.measure, target.subject)),
    }
    if rival is None:
        return judged | {"verdict": "open"}
    timing = results[rival][target.measure]["over"][target.subject.name]
    ratio, *spread = (1 / x if target.at_most else x for x in (timing["ratio"], *timing["range"]))
    reached = ratio <= target.factor if target.at_most else ratio >= target.factor
    verdict = "missed" if not reached else "open" if absent else "met"
    return judged | {"ratio": ratio, "range": sorted(spread), "verdict": verdict}
