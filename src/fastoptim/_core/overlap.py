"""The exact test for shared memory, for arrays whose address ranges cross."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from fastoptim._types import Array

# Deciding overlap is NP-complete for arbitrary strides; slices need a tiny part of this.
_MAX_WORK = 10**6
_MAX_PAIRS = 250_000
_MAX_FOLDS = 8


class Region(NamedTuple):
    subject: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class _Footprint(NamedTuple):
    """A region's address range, with (stride, length) for each axis, outermost first."""

    low: int
    high: int
    axes: list[tuple[int, int]]
    position: int  # in the list of regions


def _footprint(position: int, region: Region) -> _Footprint:
    axes = [(s, n) for s, n in zip(region.strides, region.shape, strict=True) if n > 1 and s]
    low = region.address + sum(s * (n - 1) for s, n in axes if s < 0)
    high = region.address + sum(s * (n - 1) for s, n in axes if s > 0) + region.itemsize
    return _Footprint(low, high, sorted(((abs(s), n) for s, n in axes), reverse=True), position)


def _folded(f: _Footprint, origin: int, period: int) -> _Footprint:
    """The footprint modulo `period`, which no stride exceeds."""
    low = (f.low - origin) % period
    width = f.high - f.low - sum(s * (n - 1) for s, n in f.axes if s == period)
    return _Footprint(low, low + width, [(s, n) for s, n in f.axes if s < period], f.position)


def _clusters(footprints: list[_Footprint]) -> Iterator[list[_Footprint]]:
    cluster: list[_Footprint] = []
    reach = 0
    for footprint in sorted(footprints, key=lambda f: f.low):
        if cluster and footprint.low >= reach:
            yield cluster
            cluster = []
        cluster.append(footprint)
        reach = max(reach, footprint.high)
    yield cluster


def _groups(footprints: list[_Footprint], folds: int = _MAX_FOLDS) -> Iterator[list[int]]:
    """The positions of two or more arrays that may overlap each other, and no array beyond them."""
    for cluster in _clusters(footprints):
        if len(cluster) < 2:
            continue
        # Arrays that are apart modulo the outermost stride are apart, as are a matrix's columns.
        if folds and (period := max((f.axes[0][0] for f in cluster if f.axes), default=0)):
            folded = [_folded(f, cluster[0].low, period) for f in cluster]
            if all(f.high <= period for f in folded):
                yield from _groups(folded, folds - 1)
                continue
        yield [f.position for f in cluster]


def _suspects(footprints: list[_Footprint], written: int) -> Iterator[tuple[int, int]]:
    """The pairs in a group whose address ranges cross, with one position below `written`."""
    for positions in _groups(footprints):
        group = sorted(footprints[position] for position in positions)
        lows = [f.low for f in group]
        targets = [i for i, f in enumerate(group) if f.position < written]
        for i, f in enumerate(group):
            partners = range(len(group)) if f.position < written else targets
            end = bisect_left(partners, bisect_left(lows, f.high))
            for j in partners[bisect_left(partners, i + 1) : end]:
                yield f.position, group[j].position


def _as_array(region: Region) -> Array:
    interface = {
        "version": 3,
        "data": (region.address, True),
        "shape": region.shape,
        "strides": region.strides,
        "typestr": f"|V{region.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _relation(a: Array, b: Array) -> str | None:
    try:
        return "share memory" if np.shares_memory(a, b, max_work=_MAX_WORK) else None  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return "may share memory"


def refuse_overlap(written: list[Region], read: list[Region]) -> None:
    """Raises ValueError if a written region shares memory with any other region."""
    regions = written + read
    array = cache(lambda i: _as_array(regions[i]))
    footprints = [_footprint(i, region) for i, region in enumerate(regions)]
    for tried, (i, j) in enumerate(_suspects(footprints, len(written))):
        if tried == _MAX_PAIRS:
            problem = (
                f"are among more than {_MAX_PAIRS:,} pairs of interleaved arrays, too many to "
                "check for shared memory (pass the array that they are views of, or copies)"
            )
        elif not (relation := _relation(array(i), array(j))):
            continue
        elif max(i, j) < len(written):
            problem = f"{relation} (list a tied weight once and add its gradients, or use a copy)"
        else:
            problem = f"{relation} (the step would overwrite the gradient; pass a copy of it)"
        raise ValueError(
            f"{regions[i].subject} and {regions[j].subject} {problem}; nothing was updated"
        )
