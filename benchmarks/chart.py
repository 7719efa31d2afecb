"""The chart: the speed-up on the headline rows, and the time per weight at each size."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from benchmarks.race import Result, ratio_of
from benchmarks.tables import HEADLINES, number

_BLUE = "#1f63b5"
_CURVES = {
    "NumPy out=": {"color": "#8c6d31"},
    "torch fused": {"color": "#e4572e"},
    "optax": {"color": "#9467bd"},
    "DeepSpeed": {"color": "#2a9d62"},
    "numba": {"color": "#e0a800"},
    "fastoptim, propagate, 1 thread": {"color": _BLUE, "linestyle": ":"},
    "fastoptim, propagate": {"color": _BLUE},
    "fastoptim": {"color": _BLUE, "linewidth": 3},
    "limit": {"color": "black", "linestyle": "--", "marker": ""},
}


def draw(run: Result, path: Path) -> None:
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    bars, curves = figure.subplots(1, 2, width_ratios=(1, 1))
    sizes = [row for row in run["rows"] if row["name"].startswith("size-")]
    compared = [row for row in run["rows"] if row["peer"] and row not in sizes]
    _speedups(bars, [row for row in compared if row["name"] in HEADLINES] or compared)
    _time_per_weight(curves, sizes)
    for axes in (bars, curves):
        axes.spines[["top", "right"]].set_visible(False)
    machine = run["machine"]
    figure.suptitle(f"float32 Adam unless named; {machine['cpu']}, {machine['threads']} threads")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _speedups(axes: Axes, rows: list[Result]) -> None:
    ratios = [
        ratio_of(row["contenders"][row["peer"]], row["measure"], row["ours"][0]) for row in rows
    ]
    colors = [_BLUE if ratio >= 1 else "#c0392b" for ratio in ratios]
    axes.barh([row["title"] for row in rows], [r - 1 for r in ratios], left=1, color=colors)
    for y, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        label = f" {number(ratio)}x {row['peer']}"
        axes.text(max(ratio, 1), y, label, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50])
    axes.set_xlim(0.9 * min([1, *ratios]), 4 * max([1, *ratios]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(len(rows), -1)
    axes.set_title("Speed-up by default over the fastest peer")


def _time_per_weight(axes: Axes, rows: list[Result]) -> None:
    for name, style in _CURVES.items():
        points = [
            (row["weights"], row["contenders"][name]["step"]["seconds"] * 1e9 / row["weights"])
            for row in rows
            if "step" in row["contenders"].get(name, {})
        ]
        if points:
            label = "limit (no arithmetic)" if name == "limit" else name
            style = {"marker": "o", "markersize": 4} | style
            axes.loglog(*zip(*points, strict=True), label=label, **style)
    if axes.lines:
        axes.legend(frameon=False)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.25)
    axes.set(xlabel="weights in one tensor", ylabel="nanoseconds a weight")
    axes.set_title("Time of a step (lower is better)")
