"""Measures the rows of the docs in separate runs, and rewrites their tables and their chart."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import fastoptim as fo
from benchmarks.cases import FAMILIES, TABLES
from benchmarks.harness.race import Result
from benchmarks.harness.row import Table
from benchmarks.report import chart, layouts
from benchmarks.report.comparison import Runs

ROOT = Path(__file__).parent.parent
_MARKED = re.compile(r"(<!-- figures:([\w-]+) -->)\n?(.*?)\n?(<!-- /figures:\2 -->)", re.DOTALL)


def lacking(run: Result, tables: Sequence[Table]) -> list[str]:
    """The rows of these tables that are absent, or in which a contender gave no time."""
    complete = {
        row["name"]
        for row in run["rows"]
        if all(result.get("status") == "ok" for result in row["contenders"].values())
    }
    needed = dict.fromkeys(name for table in tables for name in table.rows)
    return [name for name in needed if name not in complete]


def measured(folder: Path, tables: Sequence[Table], isa: str, is_held: bool) -> Result:
    """Measures the rows that the folder lacks, so an interrupted command goes on where it was."""
    results = folder / "results.json"
    earlier = json.loads(results.read_text()) if results.exists() else {"rows": []}
    if missing := lacking(earlier, tables):
        options = ["--out", str(folder), "--append", *["--isa", isa] * is_held]
        subprocess.run([sys.executable, "-m", "benchmarks", *options, *missing], check=True)
    return json.loads(results.read_text())


def write_docs(results: list[Result], tables: Sequence[Table] = TABLES) -> None:
    """The chart and the docs' description of the machine are rewritten only with all tables."""
    for run in results:
        if missing := lacking(run, tables):
            sys.exit(f"the docs need a time from every contender in {', '.join(missing)}")
    pages = {
        path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
    }
    old = {match[2]: match[3] for page in pages.values() for match in _MARKED.finditer(page)}
    if unmarked := [table.name for table in tables if table.name not in old]:
        sys.exit(f"no page has the markers <!-- figures:NAME --> for {', '.join(unmarked)}")
    runs = Runs(results)
    new = {table.name: table.layout(runs, table.rows) for table in tables}
    setup = layouts.setup(runs)
    if len(tables) == len(TABLES):
        new["setup"] = setup
        chart.draw(runs, ROOT / "docs/images/performance.png")
    elif (machine := setup.splitlines()[0]) not in old["setup"]:
        new = {name: f"{text}\n\nMeasured on {machine}" for name, text in new.items()}
    for path, page in pages.items():
        rewritten = _MARKED.sub(
            lambda m: f"{m[1]}\n{new[m[2]]}\n{m[4]}" if m[2] in new else m[0], page
        )
        if rewritten != page:
            path.write_text(rewritten, "utf-8")


def main() -> None:
    families = {family.name: family.tables for family in FAMILIES if family.tables}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", help=f"any of {', '.join(families)} (default: all)")
    add("--runs", type=int, default=3, help="for each instruction set (default: 3)")
    add("--no-avx2", action="store_true", help="on a CPU with AVX-512, leave out the AVX2 runs")
    add("--out", type=Path, default=ROOT / "build/published", help="folder for the runs")
    options, widest = parser.parse_args(), fo.info()["isa"]
    if unknown := set(options.families) - set(families):
        parser.error(f"no family with tables is called {', '.join(sorted(unknown))}")
    if options.runs < 1:
        parser.error("--runs must be positive")
    tables = [
        table for name in dict.fromkeys(options.families or families) for table in families[name]
    ]
    isas = [widest, "avx2"] if widest == "avx512" and not options.no_avx2 else [widest]
    results = [
        measured(options.out / f"{isa}-{number}", tables, isa, isa != widest)
        for number in range(options.runs)
        for isa in isas
    ]
    write_docs(results, tables)


if __name__ == "__main__":
    main()
