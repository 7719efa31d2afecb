"""The layouts of the docs' tables. Each takes the results and the names of the rows to show."""

from collections.abc import Iterator, Sequence

from benchmarks import contenders as c
from benchmarks.report.comparison import ISA_NAMES, Runs
from benchmarks.report.formatting import duration, table


def _time(runs: Runs, name: str, contender: str, isa: str | None = None) -> str:
    seconds = runs.value(name, contender, "seconds", isa)
    return duration(seconds) if seconds else ""


def _rival_time(runs: Runs, name: str) -> str:
    return f"{_time(runs, name, runs.rival(name))}, {runs.rival(name)}"


def quotient(runs: Runs, name: str, ours: str, isa: str, rival: str | None = None) -> str:
    """A ratio with its two times, for a cell that has neither beside it."""
    if not (ratio := runs.speedup(name, ours, isa, rival)):
        return ""
    times = (_time(runs, name, x, isa) for x in (rival or runs.rival(name, isa), ours))
    return f"{ratio.middle}: {' / '.join(times)}"


def ratios(runs: Runs, name: str, ours: str) -> list[str]:
    """A cell for each instruction set. The table shows the first one's times in other cells."""
    first, *others = runs.isas
    ratio = str(runs.speedup(name, ours, first) or "")
    return [ratio, *(quotient(runs, name, ours, isa) for isa in others)]


def _isas(runs: Runs) -> list[str]:
    return [ISA_NAMES[isa] for isa in runs.isas]


def _titled(runs: Runs, names: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """The name, the title and our contenders of each row that was timed."""
    for name in filter(runs.has, names):
        row = runs.rows(name)[0]
        yield name, row["title"], row["ours"]


def whole_runs(runs: Runs, names: Sequence[str]) -> str:
    """The time, peak memory and loss of each training run, with the peer and with each of ours."""
    lines = []
    for name, title, all_ours in _titled(runs, names):
        for ours in all_ours:
            before = (title, _rival_time(runs, name)) if ours == all_ours[0] else ("", "")
            after = f"{_time(runs, name, ours)}, {ours}"
            peaks = [runs.value(name, x, "peak_bytes") for x in (runs.rival(name), ours)]
            memory = " → ".join(f"{peak / 1e6:,.0f}" for peak in peaks) if all(peaks) else ""
            losses = [runs.value(name, x, "loss") for x in (runs.rival(name), ours)]
            loss = " → ".join(f"{x:#.4g}" for x in losses) if all(losses) else ""
            lines.append((*before, after, *ratios(runs, name, ours), memory, loss))
    return table(("whole run", "before", "after", *_isas(runs), "peak MB", "final loss"), lines)


def headline(runs: Runs, names: Sequence[str]) -> str:
    """Whole runs in short, on the widest instruction set."""
    lines = [
        (
            title,
            _rival_time(runs, name),
            _time(runs, name, ours),
            runs.speedup(name, ours, runs.isas[0]).middle,
        )
        for name, title, (*_, ours) in _titled(runs, names)
    ]
    return table(("whole run", "before", "with fastoptim", "gain"), lines)


def bounds(runs: Runs, names: Sequence[str]) -> str:
    """The step without its check, beside plain code, a compiled loop and the machine's limit."""
    others = (c.PYTHON, c.NUMPY, c.PROPAGATE, c.ONE_THREAD, c.NUMBA, c.LIMIT)
    lines = [
        (title, *(_time(runs, name, x.name) for x in others))
        for name, title, _ in _titled(runs, names)
    ]
    return table(("Adam's step", *(x.name for x in others)), lines)


def speedups(runs: Runs, names: Sequence[str]) -> str:
    """Our time beside the fastest peer's, the speed-up, and our time without the check."""
    return _speedups_beside(runs, names, c.PROPAGATE.name, "unchecked")


def beside_numba(runs: Runs, names: Sequence[str]) -> str:
    """Our time beside the fastest peer's, the speed-up, and the time of a hand-written loop."""
    return _speedups_beside(runs, names, c.NUMBA.name, c.NUMBA.name)


def _speedups_beside(runs: Runs, names: Sequence[str], other: str, heading: str) -> str:
    lines = [
        (
            title,
            _rival_time(runs, name),
            _time(runs, name, ours),
            *ratios(runs, name, ours),
            _time(runs, name, other),
        )
        for name, title, (ours, *_) in _titled(runs, names)
    ]
    return table(("workload", "fastest peer", "fastoptim", *_isas(runs), heading), lines)


def all_times(runs: Runs, names: Sequence[str]) -> str:
    """Every contender's time, and the speed-up of our first contender over the fastest peer."""
    rows = list(_titled(runs, names))
    columns = dict.fromkeys(x for name, *_ in rows for x in runs.rows(name)[0]["contenders"])
    lines = [
        (title, *(_time(runs, name, x) for x in columns), *ratios(runs, name, ours))
        for name, title, (ours, *_) in rows
    ]
    return table(("workload", *columns, *_isas(runs)), lines)


def costs(runs: Runs, names: Sequence[str]) -> str:
    """What a row's option costs, or for a row against peers, what the check costs."""

    def cost(name: str, ours: str, plain: str) -> Iterator[str]:
        return (quotient(runs, name, plain, isa, ours) for isa in runs.isas)

    lines = []
    for name, title, _ in _titled(runs, names):
        target = runs.rows(name)[0]["targets"][0]
        if target["at_most"]:
            lines.append((title, *cost(name, target["subject"], target["rival"])))
        else:
            lines.append((f"the check, on {title}", *cost(name, c.OURS.name, c.PROPAGATE.name)))
    return table(("time over the step without it", *_isas(runs)), lines)


def memory(runs: Runs, names: Sequence[str]) -> str:
    """Peak memory for each weight."""
    lines = []
    for name, title, (ours, *_) in _titled(runs, names):
        own, other = (runs.value(name, x, "bytes_per_weight") for x in (ours, runs.rival(name)))
        if own and other:
            lines.append((title, f"{other:.1f}, {runs.rival(name)}", f"{own:.1f}"))
    return table(("peak bytes a weight", "fastest peer", "fastoptim"), lines)


def setup(runs: Runs) -> str:
    """A line on the machine and the number of runs, and a line of versions."""
    machine = runs.runs[0]["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cpu']} {'with' if machine['bfloat16_units'] else 'without'} bfloat16 units, "
        f"{machine['threads']} threads on {machine['cores']} cores, {machine['system']}. "
        f"Runs for each instruction set: {len(runs.runs) // len(runs.isas)}.\n{versions}."
    )
