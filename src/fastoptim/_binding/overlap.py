"""The exact test for shared memory, for arrays whose address ranges cross."""

import math
from collections.abc import Iterator
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from fastoptim._types import Array

# Deciding overlap is NP-complete for arbitrary strides; slices need a tiny part of this.
_MAX_WORK = 10**6
_MOST_TRIED_IN_PAIRS = 32


class Region(NamedTuple):
    subject: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class _Footprint(NamedTuple):
    """A region from its lowest address, with (stride, length) for each axis, outermost first."""

    low: int
    axes: list[tuple[int, int]]
    region: Region
    written: bool

    @property
    def high(self) -> int:
        return self.low + sum(stride * (n - 1) for stride, n in self.axes) + self.region.itemsize


def _footprint(region: Region, written: bool) -> _Footprint:
    axes = [(s, n) for s, n in zip(region.strides, region.shape, strict=True) if n > 1 and s]
    low = region.address + sum(s * (n - 1) for s, n in axes if s < 0)
    return _Footprint(low, sorted(((abs(s), n) for s, n in axes), reverse=True), region, written)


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


def _suspects(footprints: list[_Footprint]) -> Iterator[tuple[_Footprint, _Footprint]]:
    """Yields the pairs that may overlap, without trying all pairs of a matrix's columns."""
    for cluster in _clusters(footprints):
        if len(cluster) < 2:
            continue
        period = max((f.axes[0][0] for f in cluster if f.axes), default=0)
        if period:
            # Arrays that are apart modulo the outermost stride are apart.
            origin = cluster[0].low
            folded = [
                f._replace(low=(f.low - origin) % period, axes=[a for a in f.axes if a[0] < period])
                for f in cluster
            ]
            if all(f.high <= period for f in folded):
                yield from _suspects(folded)
                continue
        few = len(cluster) <= _MOST_TRIED_IN_PAIRS
        yield from combinations(cluster, 2) if few else _collisions(cluster)


def _collisions(cluster: list[_Footprint]) -> Iterator[tuple[_Footprint, _Footprint]]:
    """Marks what is written on a map, and yields pairs only for an array that meets a mark."""
    unfolded = sorted((_footprint(f.region, f.written) for f in cluster), key=lambda f: -f.written)
    origin = min(f.low for f in unfolded)
    unit = math.gcd(
        *(math.gcd(f.low - origin, f.region.itemsize, *(s for s, _ in f.axes)) for f in unfolded)
    )
    marks = np.zeros((max(f.high for f in unfolded) - origin) // unit, bool)
    for i, f in enumerate(unfolded):
        axes = [*((s // unit, n) for s, n in f.axes), (1, f.region.itemsize // unit)]
        strides, shape = zip(*axes, strict=True)
        cells: Array = np.ndarray(shape, bool, marks, (f.low - origin) // unit, strides)
        if cells.any():
            yield from ((earlier, f) for earlier in unfolded[:i])
        if f.written:
            cells[...] = True


def _as_array(region: Region) -> Array:
    interface = {
        "version": 3,
        "data": (region.address, True),
        "shape": region.shape,
        "strides": region.strides,
        "typestr": f"|V{region.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _relation(a: Region, b: Region) -> str | None:
    try:
        shared = np.shares_memory(_as_array(a), _as_array(b), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return "may share memory"
    return "share memory" if shared else None


def refuse_overlap(written: list[Region], read: list[Region]) -> None:
    """Raises ValueError if a written region shares memory with any other region."""
    footprints = [_footprint(r, True) for r in written] + [_footprint(r, False) for r in read]
    for a, b in _suspects(footprints):
        if (a.written or b.written) and (relation := _relation(a.region, b.region)):
            remedy = (
                "list a tied weight once and add its gradients, or use a copy"
                if a.written and b.written
                else "the step would overwrite the gradient; pass a copy of it"
            )
            raise ValueError(
                f"{a.region.subject} and {b.region.subject} {relation} ({remedy}); "
                "nothing was updated"
            )
