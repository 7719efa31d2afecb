"""The comparison's own safeguards. Nothing here asserts a time."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import fastoptim as fo
from benchmarks import contenders
from benchmarks.cases import ROWS
from benchmarks.contenders import OURS, PROPAGATE, Contender
from benchmarks.contenders.ours import Ours, WithOuter
from benchmarks.harness.builder import build
from benchmarks.harness.race import judge, needs_more, run_row
from benchmarks.harness.row import Row, Target, for_cpu, with_baseline
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.harness.worker import Workers
from benchmarks.report import scorecard
from benchmarks.workloads import Workload, gpt2_small, steps

SMALL = Workload(((300, 70), (7,)))
CLIPPED = replace(SMALL, rule="adamw", options={"weight_decay": 0.1}, clip_and_average=True)


class SkipsTheLastWeight(Ours):
    def step(self):
        last = self.params[0][-1, -1]
        super().step()
        self.params[0][-1, -1] = last


class Misconfigured(Ours):
    def __init__(self, workload, params, **settings):
        super().__init__(workload, params)
        for name, value in settings.items():
            setattr(self.optimizer, name, value)


class AveragesNothing(Ours):
    def averages(self):
        return self.params


class DiesWhenTimed(Ours):
    def step(self):
        if self.optimizer.step_count == steps.Dense.checked_steps:
            os._exit(3)
        super().step()


def fake(factory, **options):
    return Contender(factory, __name__, factory, options)


@pytest.mark.parametrize(
    ("contender", "workload"),
    [
        (fake("SkipsTheLastWeight"), SMALL),
        (fake("Misconfigured", betas=(0.8, 0.999)), SMALL),
        (fake("Misconfigured", lr=1.01e-3), Workload(((1000, 32),), kind="sparse")),
        (fake("Misconfigured", lr=0), replace(SMALL, dtype="bfloat16", state_dtype="bfloat16")),
        (fake("Misconfigured", bias_correction=False), Workload(((32, 32),), kind="numpy loop")),
        (fake("Misconfigured", clip_norm=math.inf), CLIPPED),
        (fake("Misconfigured", weight_decay=0), CLIPPED),
        (fake("AveragesNothing"), CLIPPED),
    ],
)
def test_a_wrong_result_is_caught_where_the_right_one_passes(contender, workload):
    build(OURS, workload)
    with pytest.raises(WrongResultError):
        build(contender, workload)


class SkipsAMiddleWeight(Ours):
    def step(self):
        middle = self.params[0][150, 1]
        super().step()
        self.params[0][150, 1] = middle


@pytest.mark.parametrize(
    ("rule", "options"),
    [("adafactor", {}), ("lamb", {}), ("muon", {}), ("adagrad", {"rowwise": True})],
)
def test_every_weight_is_checked_under_a_rule_with_sums(rule, options):
    workload = Workload(((300, 70), (5, 3)), rule, "whole", options)
    build(OURS, workload)
    with pytest.raises(WrongResultError):
        build(fake("SkipsAMiddleWeight"), workload)


class SkipsASample(WithOuter):
    def feed(self, gradients):
        super().feed([(a[1:], b[1:]) for a, b in gradients])


@pytest.mark.parametrize("kind", ["factors", "numpy loop"])
def test_a_wrong_product_is_caught_where_the_right_ones_pass(kind):
    workload = Workload(((32, 32),), kind=kind, batch=8)
    build(contenders.OUTER, workload)
    build(contenders.MATMUL, workload)
    with pytest.raises(WrongResultError):
        build(fake("SkipsASample"), workload)


def test_a_row_survives_wrong_missing_and_dying_contenders(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    missing = Contender("absent", "no_such_optimizer_library", "Adam")
    peers = (fake("SkipsTheLastWeight"), fake("DiesWhenTimed"), missing, contenders.NUMPY_OUT)
    row = Row("row", "a row", SMALL, (OURS, PROPAGATE, *peers), (Target("peer", peers, 0),), peers)
    with Workers(threads=1) as workers:
        result = run_row(replace(row, seconds=0.001), row.contenders, workers, rounds=2)

    statuses = [entry["status"] for entry in result["contenders"].values()]
    assert statuses == ["ok", "ok", "wrong", "failed", "missing", "ok"]
    assert result["peer"] == "NumPy out="
    assert "open, without SkipsTheLastWeight; DiesWhenTimed; absent" in scorecard.row_text(result)


class ReportsItsProcess(Trial):
    def __init__(self, workload, label):
        self.note = f"{label} {os.environ.get('A_SETTING')} {os.getpid()}"

    def check(self):
        pass

    def step(self):
        pass


def test_trials_of_one_module_share_a_process_unless_their_environments_differ(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    a, b, c = (Contender.of(name, ReportsItsProcess, label=name) for name in "abc")
    entrants = a, b, replace(c, environment={"A_SETTING": "on"})
    row = Row("row", "a row", Workload(kind="custom"), entrants, measure="iteration", seconds=0.001)
    with Workers(threads=1) as workers:
        results = run_row(row, entrants, workers, rounds=1)["contenders"].values()
    labels, settings, pids = zip(*(result["note"].split() for result in results), strict=True)
    assert (labels, settings) == (("a", "b", "c"), ("None", "None", "on"))
    assert pids[0] == pids[1] != pids[2]
    assert all("iteration" in result for result in results)


@pytest.mark.parametrize(
    ("factor", "at_most", "ratio", "verdict"),
    [
        (1.9, False, 2, "met"),
        (3, False, 2, "missed"),
        (0.6, True, 0.5, "met"),
        (0.4, True, 0.5, "missed"),
    ],
)
def test_a_target_is_judged_against_the_fastest_rival(factor, at_most, ratio, verdict):
    rivals = (contenders.NUMPY, contenders.TORCH)
    results = {}
    for rival, slower in zip(rivals, (4, 2), strict=True):
        over = {OURS.name: {"ratio": 1}, PROPAGATE.name: {"ratio": slower, "range": [1, 5]}}
        results[rival.name] = {"status": "ok", "step": {"over": over}}
    judged = judge(Target("peer", rivals, factor, at_most), results)
    assert (judged["ratio"], judged["verdict"]) == (ratio, verdict)


@pytest.mark.parametrize(
    ("times", "has_own_target", "goes_on"),
    [((2, 2, 2), False, False), ((2, 1.4, 2), False, True), ((2, 2, 2), True, True)],
)
def test_a_peer_stops_early_only_if_it_decides_nothing(times, has_own_target, goes_on):
    peers = fast, slow = contenders.NUMPY_OUT, contenders.NUMPY
    targets = (Target("textbook", (slow,), 1),) * has_own_target
    row = Row("row", "a row", SMALL, (OURS, *peers), targets, peers)
    turns = {fast.name: [{"step": 1e-3}] * 3, slow.name: [{"step": t * 1e-3} for t in times]}
    assert needs_more(row, fast, turns)
    assert needs_more(row, slow, turns) == goes_on


@pytest.mark.parametrize(("has_bfloat16", "factors"), [(True, [1.5, 1]), (False, [1.5, 20])])
def test_muons_target_follows_the_bfloat16_units(has_bfloat16, factors):
    (row,) = (row for row in ROWS if row.name == "muon-384x1536")
    assert [target.factor for target in for_cpu(row, True, has_bfloat16).targets] == factors


def test_a_baseline_is_imported_from_its_own_folder(tmp_path):
    shutil.copytree(Path(fo.__file__).parent, tmp_path / "fastoptim")
    with (tmp_path / "fastoptim/__init__.py").open("a") as file:
        file.write("Adam.step = lambda self, grads: None\n")
    row = with_baseline(Row("row", "a row", SMALL, (OURS,), seconds=0.001), str(tmp_path))
    with Workers(threads=1) as workers:
        results = run_row(row, row.contenders, workers, rounds=1)["contenders"]
    assert [result["status"] for result in results.values()] == ["ok", "wrong"]


def test_the_workloads_are_what_their_titles_say():
    assert len(gpt2_small()) == 148
    sizes = {row.name: row.workload.size for row in ROWS}
    assert len(sizes) == len(ROWS)
    assert (sizes["tiny"], sizes["mlp"], sizes["large-gpt2"]) == (2400, 235_146, 124_439_808)
