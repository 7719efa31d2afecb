"""The limit: the fastest variant of limit.c, which only moves a step's bytes."""

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np

import fastoptim as fo
from benchmarks.harness import avx2
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.workloads import Array, Workload

_LINE = 64
_HUGE_PAGE = 2 << 20
_STAGGERS = (17 * _LINE, 0, 4096 * 33 + 13 * _LINE)  # Bytes between the streams' page offsets.
_WINDOW = 250_000  # Units, each a cache line of the narrowest stream.
_FIELDS = ("units", "threads", "group", "distance", "hint", "streaming", "lanes", "chunk")

Variant = dict[str, int]


class _Plan(ctypes.Structure):
    _fields_ = (("streams", ctypes.c_void_p * 4), *((name, ctypes.c_ssize_t) for name in _FIELDS))


@functools.cache
def _library(widths: tuple[int, ...]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "limit.so")
        flags = [
            "-O2",
            avx2.MARCH if avx2.is_held() else "-march=native",
            "-fopenmp",
            "-shared",
            "-fPIC",
        ]
        macros = [
            f"-DWIDTHS={','.join(map(str, widths))}",
            f"-DNARROWEST={min(widths)}",
            f"-DWIDEST={max(widths)}",
        ]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            [os.environ.get("CC", "cc"), *flags, *macros, source, "-o", built], check=True
        )
        return ctypes.CDLL(built)


class Limit(Trial):
    """The tensors lie end to end, aligned, in buffers that NumPy puts on huge pages if it can."""

    def __init__(self, workload: Workload) -> None:
        state = workload.state_dtype or np.result_type(workload.dtype, np.float32)
        dtypes = [workload.dtype] * 2 + [state] * workload.moments
        widths = tuple(np.dtype(dtype).itemsize for dtype in dtypes)
        self.units = -(-workload.size * min(widths) // _LINE)
        self.lengths = [self.units * _LINE * width // min(widths) for width in widths]
        slack = 2 * _HUGE_PAGE + len(widths) * max(_STAGGERS)
        self.buffers = [np.ones((length + slack) // 4, np.uint32) for length in self.lengths]
        self.run = _library(widths).run
        self.variant = self._fastest_variant()
        self.step = self._bound(self.variant, 0, self.units)
        self.note = ", ".join(f"{key} {value}" for key, value in self.variant.items())

    def _streams(self, stagger: int) -> list[Array]:
        streams = []
        for i, (buffer, length) in enumerate(zip(self.buffers, self.lengths, strict=True)):
            start = -buffer.ctypes.data % _HUGE_PAGE + i * stagger
            streams.append(buffer[start // 4 : (start + length) // 4])
        return streams

    def _bound(self, variant: Variant, start: int, units: int) -> functools.partial[None]:
        plan = _Plan(units=units, **{k: v for k, v in variant.items() if k in _FIELDS})
        for i, stream in enumerate(self._streams(variant["stagger"])):
            plan.streams[i] = stream.ctypes.data + start * stream.nbytes // self.units
        return functools.partial(self.run, ctypes.byref(plan))

    def _fastest_variant(self) -> Variant:
        """Settles one choice at a time, starting from the values that usually win."""
        threads = fo.get_num_threads()
        choices = {
            "threads": sorted({threads, max(threads // 2, 1), 1}, reverse=True),
            "chunk": (1 << 13, 1 << 10, 0),
            "distance": (1024, 0, 512, 2048),
            "hint": (1, 0, 2),
            "group": (2, 1, 4),
            "streaming": (0, 1),
            "lanes": (1, 2),
            "stagger": _STAGGERS,
        }
        best = {key: values[0] for key, values in choices.items()}
        for key in (*choices, "distance", "threads"):
            others = [best | {key: value} for value in choices[key] if value != best[key]]
            best = self._race([best, *others])
        return best

    def _race(self, variants: list[Variant]) -> Variant:
        """Compares in many short rounds, since a machine drifts by more than variants differ.

        Far past the cache, a sample covers the next window of the buffers in place of them all.
        """
        units = _WINDOW if self.units >= 4 * _WINDOW else self.units
        starts = itertools.cycle(range(0, self.units - units + 1, units))
        calls = max(1, min(100, _WINDOW // units))

        def sample(variant: Variant) -> float:
            step = self._bound(variant, next(starts), units)
            if units == self.units:
                step()  # So that the cache holds what this variant leaves there.
            return timeit.timeit(step, number=calls)

        # Only a variant that is ahead of the first in a short race goes on to a long one.
        for rounds, margin in ((7, 1), (19, 0.99)):
            times = np.array([[sample(variant) for variant in variants] for _ in range(rounds)])
            ratios = np.median(times / times[:, :1], axis=0)
            if ratios.min() >= margin:
                return variants[0]
            fastest = variants[ratios.argmin()]
            variants = [variants[0], *itertools.compress(variants, ratios < 1)]
        return fastest

    def check(self) -> None:
        """With a gradient of ones, a pass adds one to every word of the other streams."""
        gradient, *written = self._streams(self.variant["stagger"])
        for stream in (gradient, *written):
            stream.fill(1)
        self.step()
        if any(stream.min() != 2 or stream.max() != 2 for stream in written):
            raise WrongResultError("the loop did not write every element once")
