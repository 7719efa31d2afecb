"""A run's results as text for the terminal, and as Markdown for the docs."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.contenders import PROPAGATE
from benchmarks.race import Result, ratio_of

HEADLINES = ("tiny", "many", "mlp", "1m-adam", "large-gpt2", "clip-adamw-ema", "bf16-all")
HEADLINES += (
    "sparse-adam",
    "iteration-1024",
    "torch-transformer",
    "sklearn-fit",
    "adafactor-block",
)


def number(x: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{x:,.0f}" if x >= 99.95 else f"{x:.1f}" if x >= 9.995 else f"{x:.2f}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{number(seconds * scale)} {unit}"


def _time(result: Result | None, measure: str) -> str:
    if result is None:
        return ""
    return duration(result[measure]["seconds"]) if result["status"] == "ok" else result["status"]


def _goal(target: Result) -> str:
    goal = "at most {:.3g}x the time of {}" if target["at_most"] else "{:.3g}x the speed of {}"
    whole = ", whole iteration" if target["measure"] == "iteration" else ""
    return f"{target['subject']}: {goal.format(target['factor'], target['label'])}{whole}"


def _reached(target: Result) -> str:
    if "ratio" not in target:
        return ""
    low, high = map(number, target["range"])
    return f"{number(target['ratio'])}x ({low} to {high})"


def _verdict(target: Result) -> str:
    without = f", without {'; '.join(target['absent'])}" if target["absent"] else ""
    return target["verdict"].replace("missed", "MISSED") + without


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [header, *lines]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def row_text(row: Result) -> str:
    lines = []
    for name, result in row["contenders"].items():
        line = f"  {name:42}"
        if result["status"] != "ok":
            line += f"{result['status']:>10}"
        for measure in (m for m in ("step", "iteration") if m in result):
            ratio = ratio_of(result, measure, row["ours"][0])
            line += f"{_time(result, measure):>10} {number(ratio) + 'x' if ratio else '':>7}"
        if "cores" in result and row["kind"] != "import":
            line += f"  {result['cores']:.1f} cores"
        if "bytes_per_weight" in result:
            line += f"  {result['bytes_per_weight']:.1f} B/weight"
        lines.append(f"{line}  {result.get('note', '')}".rstrip())
    lines += [f"  -> {_goal(t)}: {_reached(t)} {_verdict(t)}" for t in row["targets"]]
    if faster := _beat_the_limit(row):
        lines.append(f"  -> faster than the limit loop: {'; '.join(faster)}")
    return "\n".join(lines)


def _beat_the_limit(row: Result) -> list[str]:
    ratios = {k: ratio_of(r, "step", row["ours"][0]) for k, r in row["contenders"].items()}
    return [k for k, ratio in ratios.items() if ratio and ratio < (ratios.get("limit") or 0)]


def targets(run: Result) -> str:
    found = [(row, target) for row in run["rows"] for target in row["targets"]]
    lines = [
        (row["title"], _goal(t), t["rival"] or "", _reached(t), _verdict(t)) for row, t in found
    ]
    counts = Counter(target["verdict"] for _, target in found)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("met", "missed", "open"))
    header = ("workload", "target", "against", "measured (range of rounds)", "verdict")
    beaten = "; ".join(row["title"] for row in run["rows"] if _beat_the_limit(row))
    caveat = f" A contender was faster than the limit loop on: {beaten}." if beaten else ""
    return f"{_table(header, lines)}\n\nTargets: {tally}.{caveat}"


def _speedups(rows: Iterable[Result]) -> str:
    lines = []
    for row in (row for row in rows if row["peer"]):
        default, measure = row["ours"][0], row["measure"]
        peer = row["contenders"][row["peer"]]
        ratios = (ratio_of(peer, measure, name) for name in (default, PROPAGATE.name))
        lines.append(
            (
                row["title"],
                _time(row["contenders"][default], measure),
                f"{_time(peer, measure)} ({row['peer']})",
                *(f"{number(ratio)}x" if ratio else "" for ratio in ratios),
            )
        )
    return _table(("workload", "fastoptim", "fastest peer", "speed-up", 'with "propagate"'), lines)


def _grid(rows: Sequence[Result], cell: Callable[[Result, Result | None], str]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
    lines = [
        (row["title"], *(cell(row, row["contenders"].get(name)) for name in names)) for row in rows
    ]
    return _table(("workload", *names), lines)


def _times(rows: Sequence[Result], measure: str = "step") -> str:
    return _grid(rows, lambda row, result: _time(result, measure))


def _per_weight(row: Result, result: Result | None) -> str:
    if result is None or result["status"] != "ok":
        return _time(result, "step")
    nanoseconds = result["step"]["seconds"] * 1e9 / row["weights"]
    return f"{nanoseconds:.3f}" if nanoseconds < 1 else number(nanoseconds)


def _memory(rows: Sequence[Result]) -> str:
    lines = [
        (row["title"], name, f"{result['bytes_per_weight']:.1f}")
        for row in rows
        for name, result in row["contenders"].items()
        if "bytes_per_weight" in result and name != "limit" and ", " not in name
    ]
    return _table(("workload", "contender", "peak bytes a weight"), lines)


def _fits(rows: Sequence[Result]) -> str:
    lines = [
        (row["title"], name, _time(result, "step"), result.get("note", ""))
        for row in rows
        for name, result in row["contenders"].items()
    ]
    return _table(("workload", "estimator", "time", "result"), lines)


def _setup(run: Result) -> str:
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    units = "with" if machine["bfloat16_units"] else "without"
    return (
        f"{machine['cpu']} {units} bfloat16 units, "
        f"{machine['threads']} threads on {machine['cores']} cores, "
        f"{machine['isa']} kernels, {machine['system']}; {run['rounds']} rounds a row.\n{versions}."
    )


def figures(run: Result) -> dict[str, str]:
    """The text for each pair of markers in the docs."""

    def named(*prefixes: str) -> list[Result]:
        return [row for row in run["rows"] if row["name"].startswith(prefixes)]

    return {
        "headline": _speedups(row for row in run["rows"] if row["name"] in HEADLINES),
        "setup": _setup(run),
        "targets": targets(run),
        "dense": _times(named("tiny", "many", "mlp", "1m-", "large-", "clip-")),
        "sizes": _grid(named("size-"), _per_weight),
        "bfloat16": _times(named("bf16-", "int8-")),
        "narrow-cached": _times(named("narrow-")),
        "sparse": _times(named("sparse-")),
        "numpy-loop": _times(named("iteration-"), "iteration"),
        "torch-step": _times(named("torch-")),
        "torch-iteration": _times(named("torch-"), "iteration"),
        "outer": _times(named("outer-")),
        "outer-loop": _times(named("loop-outer"), "iteration"),
        "deferred": _times(named("deferred-"), "iteration"),
        "sklearn": _fits(named("sklearn-")),
        "rules": _times(named("adafactor-", "schedule-free-", "lamb-")),
        "muon": _times(named("muon-")),
        "rowwise": _times(named("rowwise-")),
        "options": _times(named("option-")),
        "awkward": _times(named("aged", "gradient-")),
        "python": _times(named("python-")),
        "memory": _memory(run["rows"]),
        "import": _times(named("import")),
    }


def rewrite(path: Path, run: Result) -> None:
    """Replaces what stands between `<!-- figures:NAME -->` and `<!-- /figures:NAME -->`."""
    texts = figures(run)
    marked = re.compile(r"(<!-- figures:([\w-]+) -->).*?(<!-- /figures:\2 -->)", re.DOTALL)
    page, count = marked.subn(
        lambda m: f"{m[1]}\n{texts[m[2]]}\n{m[3]}" if m[2] in texts else m[0],
        path.read_text("utf-8"),
    )
    if not count:
        raise ValueError(f"{path} has no <!-- figures:NAME --> markers")
    path.write_text(page, "utf-8")
