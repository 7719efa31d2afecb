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
from benchmarks import avx2, chart, figures, scorecard
from benchmarks.comparison import Runs
from benchmarks.race import Result, run_row
from benchmarks.row import Row, for_cpu, with_baseline
from benchmarks.rows import ROWS
from benchmarks.worker import Workers

ROOT = Path(__file__).parent.parent
_PACKAGES = ("fastoptim", "numpy", "torch", "deepspeed", "jax", "optax", "numba", "bitsandbytes")
_PACKAGES += ("schedulefree", "scikit-learn", "transformers")
_SHARDED_ROWS = ("fsdp2-128", "fsdp2-128-clip", "fsdp2-512", "fsdp2-512-clip")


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


def _sharded_results(names: list[str], rounds: int) -> Iterator[Result]:
    """These rows need two processes for each contender, so they have a program of their own."""
    if names:
        command = [sys.executable, "-m", "benchmarks.sharded", str(rounds), *names]
        output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
        yield from map(json.loads, output.splitlines())


def _record(run: Result, results: Iterable[Result], count: int, path: Path) -> None:
    """Saves after every row, so that an interrupted run keeps what it has measured."""
    order, start = [*(row.name for row in ROWS), *_SHARDED_ROWS], time.monotonic()
    for number, result in enumerate(results, 1):
        progress = f"[{number}/{count}, {time.monotonic() - start:.0f} s]"
        print(f"\n{progress} {result['name']}: {result['title']}")
        print(scorecard.row_text(result), flush=True)
        rows = {row["name"]: row for row in (*run["rows"], result)}
        run["rows"] = [rows[name] for name in order if name in rows]
        path.write_text(json.dumps(run, indent=1))


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    rows = [row for row in ROWS if _matches(row.name, options.rows or ["*"])]
    sharded = [name for name in _SHARDED_ROWS if _matches(name, options.rows or ["*"])]
    wanted = (options.contenders or "*").split(",")
    for patterns, names in (
        (options.rows, [row.name for row in rows] + sharded),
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
            print(f"{row.name:18} {row.title}: {'; '.join(c.name for c in row.contenders)}")
        print(*sharded, sep="\n")
        return
    if options.quick:
        rows = [replace(row, seconds=row.seconds / 2) for row in rows]

    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "results.json"
    earlier = json.loads(path.read_text())["rows"] if options.append and path.exists() else []
    run: Result = {"machine": _machine(options.threads), "rows": earlier}
    results = _results(rows, wanted, options.threads, rounds), _sharded_results(sharded, rounds)
    _record(run, itertools.chain(*results), len(rows) + len(sharded), path)
    tables = "\n\n".join(filter(None, figures.figures(Runs([run])).values()))
    (options.out / "results.md").write_text(tables, "utf-8")
    chart.draw(Runs([run]), options.out / "performance.png")
    print(f"\n{scorecard.targets(run)}\nThe tables, JSON and chart are in {options.out}")
    if any(row["contenders"][n]["status"] != "ok" for row in run["rows"] for n in row["ours"]):
        sys.exit("fastoptim itself was not timed on every row")


if __name__ == "__main__":
    main()
