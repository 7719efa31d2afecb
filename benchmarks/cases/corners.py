"""The sweep for slow corners. The cases are in `benchmarks/corners/`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.corners import CASES, around_the_step, gradients, solvers, steps, with_torch  # noqa: F401
from benchmarks.harness.row import Family, Row, Target
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.workloads import Workload


def _numbers(result: Any) -> np.ndarray:
    if isinstance(result, Mapping | list | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        return np.concatenate([np.zeros(0), *map(_numbers, parts)])
    if callable(result):
        return _numbers(result())
    return np.asarray(result.detach() if hasattr(result, "detach") else result, float).ravel()


class Corner(Trial):
    def __init__(self, workload: Workload, side: int) -> None:
        self.sides, self.is_ours = CASES[workload.options["case"]](), not side
        self.step = self.sides[side]

    def check(self) -> None:
        if not self.is_ours:
            return
        results = [call() for call in self.sides[:2]]
        ours, plain = map(_numbers, self.sides[2:] or results)
        if ours.shape != plain.shape or not abs(ours - plain).max() <= 1e-3 * abs(plain).max():
            raise WrongResultError("its result is not that of the plain way")


_OURS = Contender.of("fastoptim", Corner, side=0)
# The variable gives it a process of its own, so its idle threads cannot spin in our turn.
_PLAIN = replace(Contender.of("the plain way", Corner, side=1), environment={"CORNER": "plain"})
_TARGET = Target(_PLAIN.name, (_PLAIN,), 0.9, subject=_OURS)


def _row(title: str) -> Row:
    name = "corner-" + "-".join(re.findall(r"[a-z0-9_]+", title.lower()))
    workload = Workload(kind="custom", options={"case": title})
    return Row(
        name, title, workload, (_OURS, _PLAIN), (_TARGET,), (_PLAIN,), seconds=0.01, rounds=5
    )


FAMILY = Family("corners", tuple(map(_row, CASES)))
