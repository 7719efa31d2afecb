"""`python -m benchmarks --docs`, on made-up times and a copy of the pages."""

import json
import re
import shutil

import pytest
from observing import ROOT

from benchmarks import __main__ as command
from benchmarks.rows import ROWS

PAGES = ("README.md", "docs/performance.md")


class MadeUpWorkers:
    """Every call takes 123 ms."""

    def __init__(self, threads):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def of(self, contender):
        return self

    def drop(self, contender):
        pass

    def ask(self, method, *arguments):
        if method == "build":
            return {"bytes_per_weight": 123} if arguments[-1] else {}
        return {"step": 0.123, "iteration": 0.123, "cores": 1}


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "Workers", MadeUpWorkers)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["benchmarks", *map(str, arguments)])
        command.main()

    return run


def test_a_whole_run_fills_every_table_and_a_part_of_one_is_refused(run_command, tmp_path):
    results = tmp_path / "build/bench/results.json"
    run_command("--rounds", 1)
    run_command("--docs", results)

    text = "".join((tmp_path / page).read_text("utf-8") for page in PAGES)
    tables = dict(re.findall(r"(?s)<!-- figures:([\w-]+) -->(.*?)<!-- /figures", text))
    assert (tmp_path / "docs/images/performance.png").exists()
    assert "1 rounds a row" in tables.pop("setup")
    assert "1.00x (1.00 to 1.00)" in tables.pop("targets")
    assert "123 ms" in tables.pop("headline")
    assert "123.0" in tables.pop("memory")
    for name, table in tables.items():
        assert "123" in table, name
    shown = {line.split("|")[1].strip() for line in re.findall(r"\|.*", "".join(tables.values()))}
    assert [row.name for row in ROWS if row.title not in shown] == []

    run = json.loads(results.read_text())
    results.write_text(json.dumps(run | {"rows": run["rows"][1:]}))
    with pytest.raises(SystemExit, match="lacks tiny"):
        run_command("--docs", results)
