"""Numbers and tables as text."""

from collections.abc import Iterable, Sequence

_PER_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6}


def number(x: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{x:,.0f}" if x >= 99.95 else f"{x:.1f}" if x >= 9.995 else f"{x:.2f}"


def duration(seconds: float) -> str:
    unit = "s" if seconds >= 1 else "ms" if seconds >= 1e-3 else "µs"
    return f"{number(seconds * _PER_SECOND[unit])} {unit}"


def as_shown(seconds: float) -> float:
    """The time, rounded as `duration` rounds it."""
    digits, unit = duration(seconds).split()
    return float(digits.replace(",", "")) / _PER_SECOND[unit]


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Markdown, without the columns that are empty."""
    columns = [c for c in zip(header, *lines, strict=True) if any(c[1:])]
    widths = [max(3, *map(len, column)) for column in columns]
    cells = list(zip(*columns, strict=True))
    cells.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)
