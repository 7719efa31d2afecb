"""Allocation of state as NumPy arrays."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from fastoptim._types import Array

_CACHE_LINE = 64
PAGE = 4096
_LARGE = 16 * PAGE

# Streams at one offset within their pages compete for the same cache sets, and a load waits for
# an earlier store to its offset. NumPy's large arrays all start near offset 0.
STAGGER = 13 * _CACHE_LINE

Request = tuple[Array, np.dtype[Any]]


def _laid_out_like(template: Array, flat: Array) -> Array:
    """Gives `flat` the template's order of axes and directions, so both are read in step."""
    if template.flags.c_contiguous:
        return flat.reshape(template.shape)
    order = sorted(range(template.ndim), key=lambda axis: -abs(template.strides[axis]))
    array = flat.reshape([template.shape[axis] for axis in order]).transpose(np.argsort(order))
    backwards = tuple(axis for axis, stride in enumerate(template.strides) if stride < 0)
    return np.flip(array, backwards) if backwards else array


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An empty array that starts a page, so that a row spans no more cache lines than it must."""
    size = math.prod(shape)
    buffer = np.empty(size * dtype.itemsize + PAGE, np.uint8)
    return np.frombuffer(buffer.data, dtype, size, -buffer.ctypes.data % PAGE).reshape(shape)


def zeros_like(requests: Sequence[Sequence[Request]]) -> list[list[Array]]:
    """Zeroed, aligned arrays in one buffer, for each parameter's list of requests.

    The arrays at one position in those lists form a stream, and lie next to each other.
    """
    starts: dict[tuple[int, int], int] = {}
    end = 0
    for s, stream in enumerate(zip_longest(*requests)):
        for i, request in enumerate(stream):
            if request is not None:
                size = request[0].size * request[1].itemsize
                end += ((s + 1) * STAGGER - end) % (PAGE if size >= _LARGE else _CACHE_LINE)
                starts[s, i] = end
                end += size

    buffer = np.zeros(end + PAGE, np.uint8)
    buffer = buffer[-buffer.__array_interface__["data"][0] % PAGE :]

    def carve(start: int, template: Array, dtype: np.dtype[Any]) -> Array:
        flat = buffer[start : start + template.size * dtype.itemsize].view(dtype)
        return _laid_out_like(template, flat)

    return [
        [carve(starts[s, i], *request) for s, request in enumerate(wanted)]
        for i, wanted in enumerate(requests)
    ]
