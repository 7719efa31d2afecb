"""The published figures, from made-up times."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from observing import ROOT

from benchmarks import __main__ as command
from benchmarks import publish
from benchmarks.cases import FAMILIES, ROWS, TABLES
from benchmarks.contenders import NUMPY, OURS, TORCH
from benchmarks.harness.race import run_row
from benchmarks.harness.row import Row, Target
from benchmarks.report import layouts
from benchmarks.report.comparison import Ratio, Runs
from benchmarks.workloads import Workload

PEERS = (NUMPY, TORCH)
ROW = Row("row", "a row", Workload(((9,),)), (OURS, *PEERS), (Target("peer", PEERS, 1),), PEERS)


class MadeUpWorkers:
    """A turn takes the next of the contender's milliseconds, or else 123."""

    def __init__(self, times=None, losses=None):
        self.times = {name: iter(each) for name, each in (times or {}).items()}
        self.losses = losses or {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def of(self, contender):
        return self

    def drop(self, contender):
        pass

    def ask(self, method, name, *arguments):
        if method == "build":
            return {"bytes_per_weight": 123} if arguments[-1] else {}
        seconds = next(self.times.get(name, iter(())), 123) / 1000
        run = {"loss": self.losses.get(name, 123), "peak_bytes": 123e6}
        return {"step": seconds, "iteration": seconds, "cores": 1} | run


def raced(rounds=9, **made_up):
    return run_row(ROW, ROW.contenders, MadeUpWorkers(**made_up), rounds)


def test_a_figure_is_the_quotient_of_the_times_beside_it():
    def run(numpy, torch):
        times = {OURS.name: [10] * 9, NUMPY.name: [numpy] * 9, TORCH.name: [torch] * 9}
        return {"machine": {"isa": "avx2"}, "rows": [raced(times=times)]}

    runs = Runs([run(20, 90), run(70, 50), run(30, 40)])
    assert str(runs.speedup("row", OURS.name, "avx2")) == "3.00x (2.00 to 7.00)"
    assert layouts.quotient(runs, "row", OURS.name, "avx2") == "3.00x: 30.0 ms / 10.0 ms"


def test_a_ratio_is_that_of_the_times_as_they_are_rounded():
    row = raced(rounds=1, times={OURS.name: [100.4], NUMPY.name: [899.6], TORCH.name: [999]})
    runs = Runs([{"machine": {"isa": "avx2"}, "rows": [row]}])
    assert layouts.quotient(runs, "row", OURS.name, "avx2") == "9.00x: 900 ms / 100 ms"


@pytest.mark.parametrize(
    ("ratios", "text"),
    [
        ([0.9, 1.3, 1.4], "1.30x (0.90 to 1.40)"),
        ([1.01, 1.02, 1.03], "tie (1.01 to 1.03)"),
        ([0.7, 0.8, 0.9], "0.80x (0.70 to 0.90)"),
    ],
)
def test_a_tie_is_shown_as_one(ratios, text):
    assert str(Ratio(ratios[1], ratios[0], ratios[2])) == text


@pytest.mark.parametrize(("first_times", "rounds"), [([], 9), ([60, 123, 190] * 3, 18)])
def test_a_row_whose_rounds_disagree_is_measured_again(first_times, rounds):
    results = raced(times={OURS.name: first_times})["contenders"]
    assert len(results[OURS.name]["step"]["rounds"]) == rounds


@pytest.mark.parametrize(("own_rounds", "rounds"), [(None, 3), (7, 14)])
def test_slow_turns_are_measured_again_only_in_a_row_that_sets_its_rounds(own_rounds, rounds):
    times = {OURS.name: [500, 900, 900] + [500] * 11, TORCH.name: [700] * 14}
    row = replace(ROW, contenders=(OURS, TORCH), rounds=own_rounds)
    results = run_row(row, row.contenders, MadeUpWorkers(times), 9)["contenders"]
    assert len(results[OURS.name]["step"]["rounds"]) == rounds


@pytest.mark.parametrize(("loss", "status"), [(124, "ok"), (140, "wrong"), (float("nan"), "wrong")])
def test_a_whole_run_must_reach_the_peers_loss(loss, status):
    result = raced(losses={OURS.name: loss})
    assert result["contenders"][OURS.name]["status"] == status
    assert (result["peer"] is None) == (status == "wrong")


@pytest.mark.parametrize(("loss", "status"), [(50, "ok"), (140, "wrong"), (float("nan"), "wrong")])
def test_a_row_may_let_a_lower_loss_pass(loss, status):
    row = replace(ROW, lower_loss_passes=True)
    result = run_row(row, row.contenders, MadeUpWorkers(losses={OURS.name: loss}), 1)
    assert result["contenders"][OURS.name]["status"] == status


def test_a_table_can_show_every_contender():
    row = raced(rounds=1, times={OURS.name: [10], NUMPY.name: [30]})
    lines = layouts.all_times(Runs([{"machine": {"isa": "avx2"}, "rows": [row]}]), ["row"])
    cells = [cell.strip() for cell in lines.splitlines()[-1].strip("|").split("|")]
    assert cells == ["a row", "10.0 ms", "30.0 ms", "123 ms", "3.00x"]


def test_each_name_has_one_meaning_and_tables_name_real_rows():
    rows, families, tables = ([x.name for x in each] for each in (ROWS, FAMILIES, TABLES))
    assert len({*rows, *families}) == len(rows) + len(families)
    assert len(set(tables)) == len(tables)
    assert {name for table in TABLES for name in table.rows} <= set(rows)


@pytest.fixture
def made_up_run(tmp_path, monkeypatch):
    """Runs the command on made-up times. Publishing then writes to a copy of the docs."""

    def program_results(rows, rounds):
        return [run_row(row, row.contenders, MadeUpWorkers(), rounds) for row in rows]

    def run(*names):
        monkeypatch.setattr("sys.argv", ["benchmarks", "--rounds=1", f"--out={tmp_path}", *names])
        command.main()
        return json.loads((tmp_path / "results.json").read_text())

    shutil.copytree(
        ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("images", "api")
    )
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.setattr(command, "Workers", lambda threads: MadeUpWorkers())
    monkeypatch.setattr(command, "_program_results", program_results)
    return run


def tables_in(root):
    text = "".join(
        page.read_text("utf-8") for page in (root / "README.md", *root.glob("docs/**/*.md"))
    )
    return dict(re.findall(r"(?s)<!-- figures:([\w-]+) -->(.*?)<!-- /figures", text))


def test_a_whole_run_fills_every_table_and_a_part_of_one_is_refused(tmp_path, made_up_run):
    run = made_up_run()
    publish.write_docs([run] * 3)

    tables = tables_in(tmp_path)
    assert tables.keys() == {"setup", *(table.name for table in TABLES)}
    assert (tmp_path / "docs/images/performance.png").exists()
    assert "Runs for each instruction set: 3" in tables.pop("setup")
    assert "tie" in tables.pop("costs")
    assert [name for name, table in tables.items() if "123" not in table] == []

    with pytest.raises(SystemExit, match=r"every contender in run-demo$"):
        publish.write_docs([run, run, run | {"rows": run["rows"][1:]}])
    assert publish.lacking(run, TABLES) == []
    run["rows"][0]["contenders"][OURS.name] = {"status": "failed"}
    assert publish.lacking(run, TABLES) == ["run-demo"]


def test_a_ratio_on_a_second_instruction_set_comes_with_its_times(made_up_run):
    run = made_up_run("tables")
    runs = Runs([run | {"machine": {"isa": isa}} for isa in ("avx512", "avx2")])
    (table,) = (table for table in TABLES if table.name == "torch-tables")
    lines = [line for line in table.layout(runs, table.rows).splitlines() if "AVX2" in line]
    assert [line.count("tie: 123 ms / 123 ms") for line in lines] == [3, 3]


def test_one_family_is_run_and_published_alone(tmp_path, made_up_run):
    (family,) = (family for family in FAMILIES if family.name == "outer")
    run = made_up_run("outer")
    assert [row["name"] for row in run["rows"]] == [row.name for row in family.rows]

    run["machine"]["cpu"] = "another CPU"
    publish.write_docs([run], family.tables)
    before, after = tables_in(ROOT), tables_in(tmp_path)
    assert [name for name in before if before[name] != after[name]] == ["outer"]
    assert "123" in after["outer"]
    assert "Measured on another CPU" in after["outer"]
    with pytest.raises(SystemExit, match=r"no page has the markers .* for new$"):
        publish.write_docs([run], [replace(family.tables[0], name="new")])
