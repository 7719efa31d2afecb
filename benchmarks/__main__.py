"""Compares fastoptim with other CPU optimizers, and writes a table, JSON and a chart."""

import argparse
import contextlib
import json
import os
import platform
import re
import sys
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

import fastoptim as fo
from benchmarks import avx2, chart, tables
from benchmarks.race import Result, run_row
from benchmarks.row import Row, for_cpu, with_baseline
from benchmarks.rows import ROWS
from benchmarks.worker import Workers

ROOT = Path(__file__).parent.parent
_PACKAGES = ("fastoptim", "numpy", "torch", "deepspeed", "jax", "optax", "numba", "bitsandbytes")
_PACKAGES += ("schedulefree", "scikit-learn")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="names of rows, or patterns such as '1m-*' (default: all)")
    add("-c", "--contenders", help="those to run beside ours, as patterns: 'limit,torch*'")
    add("-q", "--quick", action="store_true", help="three rounds of shorter turns")
    add("--rounds", type=int, help="turns for each contender (default: 9)")
    add("--threads", type=int, default=fo.get_num_threads(), help="for every contender")
    add("--isa", choices=["avx2"], help="hold every contender to this instruction set")
    add("--baseline", type=Path, metavar="PATH", help="also run the fastoptim installed in PATH")
    add("--out", type=Path, default=ROOT / "build" / "bench", help="folder for the results")
    add("--list", action="store_true", help="list the rows and their contenders")
    add("--docs", type=Path, metavar="JSON", help="run nothing; put this run's figures in the docs")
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


def _run(rows: list[Row], wanted: list[str], threads: int, rounds: int, out: Path) -> Result:
    run: Result = {"machine": _machine(threads), "rounds": rounds, "rows": []}
    out.mkdir(parents=True, exist_ok=True)
    names, start = [row.name for row in rows], time.monotonic()
    with Workers(threads) as workers:
        # Memory comes first: arrays that reuse a heap of freed small ones seem to cost nothing.
        for number, row in enumerate(sorted(rows, key=lambda row: not row.memory), 1):
            elapsed = time.monotonic() - start
            print(f"\n[{number}/{len(rows)}, {elapsed:.0f} s] {row.name}: {row.title}", flush=True)
            entrants = [
                c for c in row.contenders if c in row.ours or c.install or _matches(c.name, wanted)
            ]
            result = run_row(row, entrants, workers, rounds)
            print(tables.row_text(result), flush=True)
            run["rows"] = sorted([*run["rows"], result], key=lambda row: names.index(row["name"]))
            # After every row, so that an interrupted run keeps what it has measured.
            (out / "results.json").write_text(json.dumps(run, indent=1))
    return run


def _write_docs(run: Result) -> None:
    if absent := {row.name for row in ROWS} - {row["name"] for row in run["rows"]}:
        sys.exit(f"the docs need a whole run, and this one lacks {', '.join(sorted(absent))}")
    chart.draw(run, ROOT / "docs" / "images" / "performance.png")
    tables.rewrite(ROOT / "docs" / "performance.md", run)
    tables.rewrite(ROOT / "README.md", run)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.docs:
        _write_docs(json.loads(options.docs.read_text()))
        return
    rows = [row for row in ROWS if _matches(row.name, options.rows or ["*"])]
    wanted = (options.contenders or "*").split(",")
    for patterns, names in (
        (options.rows, [row.name for row in rows]),
        (wanted, [contender.name for row in rows for contender in row.contenders]),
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
            print(f"{row.name:18} {row.title}: {'; '.join(c.name for c in row.contenders)}")
        return
    if options.quick:
        rows = [replace(row, seconds=row.seconds / 2) for row in rows]

    run = _run(rows, wanted, options.threads, rounds, options.out)
    (options.out / "results.md").write_text("\n\n".join(tables.figures(run).values()), "utf-8")
    chart.draw(run, options.out / "performance.png")
    print(f"\n{tables.targets(run)}\nThe tables, JSON and chart are in {options.out}")
    if any(row["contenders"][n]["status"] != "ok" for row in run["rows"] for n in row["ours"]):
        sys.exit("fastoptim itself was not timed on every row")


if __name__ == "__main__":
    main()
