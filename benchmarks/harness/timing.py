"""How one turn of one contender is timed."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

SLOW = 0.2  # A call of more seconds than this needs no warming up, and gets fewer rounds.
STATISTICS = {"median": statistics.median, "mean": statistics.fmean}


class WrongResultError(Exception):
    pass


class Turn(NamedTuple):
    step: float
    iteration: float  # The step and what prepares its gradients.
    cores: float  # CPU time over wall time.
    # Of a whole training run:
    peak_bytes: int | None = None
    loss: float | None = None


class Trial:
    """One contender on one workload, ready to be checked and timed."""

    step: Callable[[], object]
    prepare: Callable[[], object] | None = None  # Makes new gradients before each step.
    note = ""

    def check(self) -> None:
        """Raises WrongResultError, or leaves the trial ready to be timed."""
        raise NotImplementedError

    def turn(self, seconds: float, statistic: str) -> Turn:
        """Warms up for half of `seconds`, then times calls for `seconds`."""
        summary = STATISTICS[statistic]
        gc.disable()
        try:
            samples, cores = self._timed(seconds / 2, 1)
            if (typical := statistics.median(iteration for _, iteration in samples)) < SLOW:
                # Reading the clock must not count against a step of a microsecond.
                calls = 1 if self.prepare else math.ceil(20e-6 / typical)
                samples, cores = self._timed(seconds, calls)
        finally:
            gc.enable()
        steps, iterations = zip(*samples, strict=True)
        return Turn(summary(steps), summary(iterations), cores)

    def _timed(self, seconds: float, calls: int) -> tuple[list[tuple[float, float]], float]:
        step, prepare, clock, batch = self.step, self.prepare, time.perf_counter, range(calls)
        samples: list[tuple[float, float]] = []
        cpu, first = time.process_time(), clock()
        while not samples or clock() < first + seconds:
            start = clock()
            if prepare:
                prepare()
            middle = clock()
            for _ in batch:
                step()
            end = clock()
            samples.append(((end - middle) / calls, (end - start) / calls))
        return samples, (time.process_time() - cpu) / (clock() - first)
