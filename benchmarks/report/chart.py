"""The chart: the speed-up of each whole run, and of some steps alone."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator, StrMethodFormatter

from benchmarks.cases.dense import HEADLINE
from benchmarks.cases.whole_runs import NAMES as WHOLE_RUNS
from benchmarks.report.comparison import ISA_NAMES, Runs
from benchmarks.report.layouts import quotient

_COLORS, _TIE_COLOR = ("#1f63b5", "#8db8e8"), "#b0b0b0"
_PANELS = {
    "Whole training runs, to the same loss": WHOLE_RUNS,
    "Adam's step alone on NumPy arrays, over the fastest peer": HEADLINE,
}


def draw(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=list(map(len, _PANELS.values())))
    for axes, (title, names) in zip(panels, _PANELS.items(), strict=True):
        axes.set_title(title, loc="left", fontweight="bold")
        _bars(axes, runs, list(filter(runs.has, names)))
    panels[-1].set_xlabel("speed-up with default settings: the peer's time over ours")
    legend = [Patch(color=c, label=ISA_NAMES[i]) for c, i in zip(_COLORS, runs.isas, strict=False)]
    panels[0].legend(handles=legend, frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, runs: Runs, names: list[str]) -> None:
    labels, height = [], 0.76 / len(runs.isas)
    for line, name in enumerate(names):
        row = runs.rows(name)[0]
        ours = row["ours"][-1 if name in WHOLE_RUNS else 0]
        labels.append(f"{row['title']}\n{runs.rival(name)} → {ours}")
        for k, (isa, color) in enumerate(zip(runs.isas, _COLORS, strict=False)):
            if ratio := runs.speedup(name, ours, isa):
                y, color = line - 0.38 + (k + 0.5) * height, _TIE_COLOR if ratio.is_tie else color
                axes.barh(y, ratio.median - 1, 0.9 * height, left=1, color=color)
                axes.plot([ratio.low, ratio.high], [y, y], color="black", linewidth=0.8)
                label = quotient(runs, name, ours, isa)
                axes.text(1.03 * max(ratio.high, 1), y, label, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100])
    axes.set_xlim(0.7, 120)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(names)), labels, fontsize=9)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
