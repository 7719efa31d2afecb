"""Measures the rows of the docs in separate runs, and rewrites their tables and their chart."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import fastoptim as fo
from benchmarks import chart, figures
from benchmarks.comparison import Runs
from benchmarks.race import Result

ROOT = Path(__file__).parent.parent
RUNS = 3


def lacking(run: Result) -> list[str]:
    """The published rows that are absent, or in which a contender gave no time."""
    whole = {
        row["name"]
        for row in run["rows"]
        if all(result.get("status") == "ok" for result in row["contenders"].values())
    }
    return [name for name in figures.PUBLISHED if name not in whole]


def measured(folder: Path, isa: str, is_held: bool) -> Result:
    """Measures the rows that the folder lacks, so an interrupted command goes on where it was."""
    results = folder / "results.json"
    if missing := lacking(json.loads(results.read_text()) if results.exists() else {"rows": []}):
        options = ["--out", str(folder), "--append", *["--isa", isa] * is_held]
        subprocess.run([sys.executable, "-m", "benchmarks", *options, *missing], check=True)
    return json.loads(results.read_text())


def write_docs(runs: list[Result]) -> None:
    for run in runs:
        if missing := lacking(run):
            sys.exit(f"the docs need a time from every contender in {', '.join(missing)}")
    chart.draw(Runs(runs), ROOT / "docs/images/performance.png")
    for page in ("README.md", "docs/performance.md"):
        figures.rewrite(ROOT / page, Runs(runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/published", help="for the runs")
    out, widest = parser.parse_args().out, fo.info()["isa"]
    isas = [widest, "avx2"] if widest == "avx512" else [widest]
    write_docs([measured(out / f"{x}-{k}", x, x != widest) for k in range(RUNS) for x in isas])
