"""One run of the comparison with other CPU optimizers. It writes tables, JSON and a chart."""

import argparse
import contextlib
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

import fastoptim as fo
from benchmarks.cases import FAMILIES, ROWS, TABLES
from benchmarks.harness import avx2
from benchmarks.harness.race import Result, run_row
from benchmarks.harness.row import Row, for_cpu, with_baseline
from benchmarks.harness.worker import Workers
from benchmarks.report import layouts, scorecard
from benchmarks.report.comparison import Runs

ROOT = Path(__file__).parent.parent
_PACKAGES = ("fastoptim", "numpy", "torch", "deepspeed", "jax", "optax", "numba", "bitsandbytes")
_PACKAGES += ("fbgemm-gpu-cpu", "schedulefree", "scikit-learn", "transformers")
_FAMILY_OF = {row.name: family for family in FAMILIES for row in family.rows}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="families, rows, or patterns such as '1m-*' (default: all)")
    add("-c", "--contenders", help="those to run beside ours, as patterns: 'limit,torch*'")
    add("-q", "--quick", action="store_true", help="three rounds of shorter turns")
    add("--rounds", type=int, help="turns for each contender (default: 9)")
    add("--threads", type=int, default=fo.get_num_threads(), help="for every contender")
    add("--isa", choices=["avx2"], help="hold every contender to this instruction set")
    add("--baseline", type=Path, metavar="PATH", help="also run the fastoptim installed in PATH")
    add("--out", type=Path, default=ROOT / "build" / "bench", help="folder for the results")
    add("--list", action="store_true", help="list each row's family and contenders")
    add("--append", action="store_true", help="keep the other rows of the results in that folder")
    return parser


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.strip().lower()) for pattern in patterns)


def _machine(threads: int) -> Result:
    cpu, versions = platform.machine(), {"Python": platform.python_version()}
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = model[1]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": cpu,
        "cores": os.cpu_count(),
        "threads": threads,
        "isa": "avx2" if avx2.is_held() else fo.info()["isa"],
        "bfloat16_units": avx2.has_bfloat16_units(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def _results(rows: list[Row], wanted: list[str], threads: int, rounds: int) -> Iterator[Result]:
    with Workers(threads) as workers:
        # Memory comes first: arrays that reuse a heap of freed small ones seem to cost nothing.
        for row in sorted(rows, key=lambda row: not row.memory):
            entrants = [
                c for c in row.contenders if c in row.ours or c.install or _matches(c.name, wanted)
            ]
            yield run_row(row, entrants, workers, rounds)


def _program_results(rows: list[Row], rounds: int) -> Iterator[Result]:
    """The results of rows whose family is timed by a program of its own."""
    for program, own in itertools.groupby(rows, lambda row: _FAMILY_OF[row.name].program):
        command = [sys.executable, "-m", program, str(rounds), *(row.name for row in own)]
        output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
        yield from map(json.loads, output.splitlines())


def _record(run: Result, results: Iterable[Result], count: int, path: Path) -> None:
    """Saves after every row, so that an interrupted run keeps what it has measured."""
    order, start = [row.name for row in ROWS], time.monotonic()
    for number, result in enumerate(results, 1):
        progress = f"[{number}/{count}, {time.monotonic() - start:.0f} s]"
        print(f"\n{progress} {result['name']}: {result['title']}")
        print(scorecard.row_text(result), flush=True)
        rows = {row["name"]: row for row in (*run["rows"], result)}
        run["rows"] = [rows[name] for name in order if name in rows]
        path.write_text(json.dumps(run, indent=1))


def _write_report(runs: Runs, folder: Path, with_chart: bool) -> None:
    tables = [t.layout(runs, t.rows) for t in TABLES if any(map(runs.has, t.rows))]
    (folder / "results.md").write_text("\n\n".join([layouts.setup(runs), *tables]), "utf-8")
    if with_chart:
        from benchmarks.report import chart  # matplotlib takes longer to load than a short row.

        chart.draw(runs, folder / "performance.png")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    chosen = options.rows or ["*"]
    rows = [r for r in ROWS if _matches(r.name, chosen) or _FAMILY_OF[r.name].name in chosen]
    wanted = (options.contenders or "*").split(",")
    for patterns, names in (
        (options.rows, [row.name for row in rows] + [f.name for f in FAMILIES if f.name in chosen]),
        (wanted, [contender.name for row in ROWS for contender in row.contenders]),
    ):
        for pattern in patterns:
            if not any(_matches(name, [pattern]) for name in names):
                parser.error(f"nothing matches {pattern!r}; --list shows the names")
    rounds = options.rounds if options.rounds is not None else 3 if options.quick else 9
    if min(rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    if options.isa:
        if options.isa not in fo.info()["available_isas"]:
            parser.error(f"this CPU cannot run {options.isa}")
        avx2.hold()
    has_avx512 = (options.isa or fo.info()["isa"]) == "avx512"
    rows = [for_cpu(row, has_avx512, avx2.has_bfloat16_units()) for row in rows]
    if options.baseline:
        if not (options.baseline / "fastoptim").is_dir():
            parser.error(f"{options.baseline} holds no fastoptim; use pip install --target")
        rows = [with_baseline(row, str(options.baseline.resolve())) for row in rows]
    if options.list:
        for row in rows:
            contenders = "; ".join(c.name for c in row.contenders)
            print(f"{_FAMILY_OF[row.name].name:12} {row.name:20} {row.title}: {contenders}")
        return
    if options.quick:
        rows = [replace(row, seconds=row.seconds / 2) for row in rows]

    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "results.json"
    earlier = json.loads(path.read_text())["rows"] if options.append and path.exists() else []
    run: Result = {"machine": _machine(options.threads), "rows": earlier}
    raced = [r for r in rows if not _FAMILY_OF[r.name].program]
    by_programs = [r for r in rows if _FAMILY_OF[r.name].program]
    results = itertools.chain(
        _results(raced, wanted, options.threads, rounds), _program_results(by_programs, rounds)
    )
    _record(run, results, len(rows), path)
    _write_report(Runs([run]), options.out, with_chart=not options.rows)
    print(f"\n{scorecard.targets(run)}\nThe results are in {options.out}")
    statuses = {row["contenders"][n]["status"] for row in run["rows"] for n in row["ours"]}
    if statuses - {"ok"} or {r.name for r in by_programs} - {row["name"] for row in run["rows"]}:
        sys.exit("fastoptim itself was not timed on every row")


if __name__ == "__main__":
    main()
