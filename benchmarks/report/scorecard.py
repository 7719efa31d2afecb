"""One run's results for the terminal: each row's times, and which targets were met."""

from collections import Counter

from benchmarks.harness.race import Result, ratio_of
from benchmarks.report.formatting import duration, number, table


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


def row_text(row: Result) -> str:
    lines = []
    for name, result in row["contenders"].items():
        line = f"  {name:42}"
        if result["status"] != "ok":
            line += f"{result['status']:>10}"
        for measure in (m for m in ("step", "iteration") if m in result):
            ratio = ratio_of(result, measure, row["ours"][0])
            shown = number if row["kind"] == "count" else duration
            line += f"{shown(result[measure]['seconds']):>10}"
            line += f"{number(ratio) + 'x' if ratio else '':>8}"
        if "cores" in result and row["kind"] != "import":
            line += f"  {result['cores']:.1f} cores"
        if "bytes_per_weight" in result:
            line += f"  {result['bytes_per_weight']:.1f} B/weight"
        if "loss" in result:
            line += f"  {result['peak_bytes'] / 1e6:,.0f} MB  loss {result['loss']:#.4g}"
        lines.append(f"{line}  {result.get('note', '')}".rstrip())
    lines += [f"  -> {_goal(t)}: {_reached(t)} {_verdict(t)}" for t in row["targets"]]
    if faster := _beat_the_limit(row):
        lines.append(f"  -> faster than the limit loop: {'; '.join(faster)}")
    return "\n".join(lines)


def _beat_the_limit(row: Result) -> list[str]:
    ratios = {k: ratio_of(r, "step", row["ours"][0]) for k, r in row["contenders"].items()}
    return [k for k, ratio in ratios.items() if ratio and ratio < (ratios.get("limit") or 0)]


def _margin(target: Result) -> float:
    ratio = target.get("ratio", target["factor"]) / target["factor"]
    return 1 / ratio if target["at_most"] else ratio


def targets(run: Result) -> str:
    """A line for each target, the worst first."""
    found = [(row, target) for row in run["rows"] for target in row["targets"]]
    found.sort(key=lambda pair: _margin(pair[1]))
    lines = [
        (row["title"], _goal(t), t["rival"] or "", _reached(t), _verdict(t)) for row, t in found
    ]
    counts = Counter(target["verdict"] for _, target in found)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("met", "missed", "open"))
    header = ("workload", "target", "against", "measured (range of rounds)", "verdict")
    beaten = "; ".join(row["title"] for row in run["rows"] if _beat_the_limit(row))
    caveat = f" A contender was faster than the limit loop on: {beaten}." if beaten else ""
    return f"{table(header, lines)}\n\nTargets: {tally}.{caveat}"
