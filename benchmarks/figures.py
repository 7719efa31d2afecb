"""The tables of the docs, from one run of the benchmark or several."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import contenders as c
from benchmarks.comparison import ISA_NAMES, Ratio, Runs
from benchmarks.tables import duration, table
from benchmarks.training_rows import TRAINING_ROWS

TRAINING = tuple(row.name for row in TRAINING_ROWS)
HEADLINE_STEPS = ("tiny", "many", "mlp", "1m-adam", "large-33m")

# The rows of each table of speed-ups.
_SPEEDUPS = {
    "dense": (*HEADLINE_STEPS, "1m-momentum", "1m-rmsprop", "clip-adamw-ema", "sparse-adam"),
    "rules": (
        *(f"{rule}-block" for rule in ("adafactor", "schedule-free", "lamb")),
        *("muon-384x1536", "muon-512x512"),
    ),
    "narrow": ("bf16-state", "bf16-all", "int8-state", "narrow-int8"),
    "outer": (
        *(f"outer-1024x1024-{batch}" for batch in (1, 8, 32, 256)),
        *("outer-4096x4096-8", "outer-64x28-32", "loop-outer", "deferred-2048", "deferred-4096"),
    ),
    "torch": (
        *("torch-layer", "torch-transformer", "torch-many"),
        *("fsdp2-512", "fsdp2-512-clip"),
    ),
}

# Each row's option, beside the plain step.
_COSTS = ("option-bounds", "option-report", "narrow-state", "narrow-all", "narrow-int8")
_MEMORY = ("large-33m", "bf16-state", "int8-state", "bf16-all", "outer-4096x4096-8")

PUBLISHED = tuple(dict.fromkeys(sum(_SPEEDUPS.values(), TRAINING + _COSTS + _MEMORY)))


def _time(runs: Runs, name: str, contender: str) -> str:
    seconds = runs.value(name, contender, "seconds")
    return duration(seconds) if seconds else ""


def _rival_time(runs: Runs, name: str) -> str:
    return f"{_time(runs, name, runs.rival(name))}, {runs.rival(name)}"


def _speedups(runs: Runs, name: str, ours: str) -> list[str]:
    return [str(runs.speedup(name, ours, isa) or "") for isa in runs.isas]


def _isas(runs: Runs, label: str = "") -> list[str]:
    return [label + ISA_NAMES[isa] for isa in runs.isas]


def _titled(runs: Runs, names: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """The name, the title and our contenders of each row that was timed."""
    for name in filter(runs.has, names):
        row = runs.rows(name)[0]
        yield name, row["title"], row["ours"]


def _training(runs: Runs) -> str:
    lines = []
    for name, title, all_ours in _titled(runs, TRAINING):
        for ours in all_ours:
            before = (title, _rival_time(runs, name)) if ours == all_ours[0] else ("", "")
            after = f"{_time(runs, name, ours)}, {ours}"
            peaks = [runs.value(name, x, "peak_bytes") for x in (runs.rival(name), ours)]
            memory = " → ".join(f"{peak / 1e6:,.0f}" for peak in peaks) if all(peaks) else ""
            lines.append((*before, after, *_speedups(runs, name, ours), memory))
    return table(("whole run", "before", "after", *_isas(runs), "peak MB"), lines)


def _losses(runs: Runs) -> str:
    lines = []
    for name, title, all_ours in _titled(runs, TRAINING):
        losses = (runs.value(name, x, "loss") for x in (runs.rival(name), *all_ours))
        before, *after = (f"{loss:#.4g}" if loss else "" for loss in losses)
        lines.append((title, before, " and ".join(after)))
    return table(("whole run", "final loss before", "after"), lines)


def _steps(runs: Runs) -> str:
    lines = [
        (
            title,
            *(_time(runs, name, x.name) for x in (c.PYTHON, c.NUMPY)),
            _rival_time(runs, name),
            _time(runs, name, ours),
            *_speedups(runs, name, ours),
        )
        for name, title, (ours, *_) in _titled(runs, HEADLINE_STEPS)
    ]
    return table(
        ("Adam's step", "pure Python", "NumPy", "fastest peer", "fastoptim", *_isas(runs)), lines
    )


def _bounds(runs: Runs) -> str:
    others = (c.PROPAGATE, c.ONE_THREAD, c.NUMBA, c.LIMIT)
    lines = [
        (title, *(_time(runs, name, x.name) for x in others))
        for name, title, _ in _titled(runs, HEADLINE_STEPS)
    ]
    return table(("Adam's step", *(x.name for x in others)), lines)


def _compared(runs: Runs, names: Sequence[str]) -> str:
    lines = [
        (
            title,
            _rival_time(runs, name),
            _time(runs, name, ours),
            *_speedups(runs, name, ours),
            *_speedups(runs, name, c.PROPAGATE.name),
        )
        for name, title, (ours, *_) in _titled(runs, names)
    ]
    header = ("workload", "fastest peer", "fastoptim", *_isas(runs), *_isas(runs, "propagate, "))
    return table(header, lines)


def _costs(runs: Runs) -> str:
    def cost(name: str, ours: str, plain: str) -> Iterator[str]:
        for isa in runs.isas:
            ratio = runs.speedup(name, ours, isa, plain)
            yield str(Ratio.of([1 / x for x in ratio])) if ratio else ""

    lines = [
        (f"the check, on {title}", *cost(name, c.OURS.name, c.PROPAGATE.name))
        for name, title, _ in _titled(runs, ("1m-adam", "large-33m"))
    ]
    for name, title, _ in _titled(runs, _COSTS):
        target = runs.rows(name)[0]["targets"][0]
        lines.append((title, *cost(name, target["subject"], target["rival"])))
    return table(("time over the step without it", *_isas(runs)), lines)


def _memory(runs: Runs) -> str:
    lines = []
    for name, title, (ours, *_) in _titled(runs, _MEMORY):
        own, other = (runs.value(name, x, "bytes_per_weight") for x in (ours, runs.rival(name)))
        if own and other:
            lines.append((title, f"{other:.1f}, {runs.rival(name)}", f"{own:.1f}"))
    return table(("peak bytes a weight", "fastest peer", "fastoptim"), lines)


def _setup(runs: Runs) -> str:
    machine = runs.runs[0]["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cpu']} {'with' if machine['bfloat16_units'] else 'without'} bfloat16 units, "
        f"{machine['threads']} threads on {machine['cores']} cores, {machine['system']}. "
        f"Runs for each instruction set: {len(runs.runs) // len(runs.isas)}.\n{versions}."
    )


def figures(runs: Runs) -> dict[str, str]:
    """The text for each pair of markers in the docs."""
    return {
        "setup": _setup(runs),
        "training": _training(runs),
        "losses": _losses(runs),
        "steps": _steps(runs),
        "bounds": _bounds(runs),
        **{key: _compared(runs, names) for key, names in _SPEEDUPS.items()},
        "costs": _costs(runs),
        "memory": _memory(runs),
    }


def rewrite(path: Path, runs: Runs) -> None:
    """Replaces what stands between `<!-- figures:NAME -->` and `<!-- /figures:NAME -->`."""
    texts = figures(runs)
    marked = re.compile(r"(<!-- figures:([\w-]+) -->).*?(<!-- /figures:\2 -->)", re.DOTALL)
    page = marked.sub(lambda m: f"{m[1]}\n{texts[m[2]]}\n{m[3]}", path.read_text("utf-8"))
    path.write_text(page, "utf-8")
