"""Arrays in the formats and memory layouts that users make, and comparison of their bits."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

bfloat16 = ml_dtypes.bfloat16

_SENTINEL = 0xA5


def widened(array):
    """As float64. Snapshots hold bfloat16 state as uint16."""
    return (array.view(bfloat16) if array.dtype == np.uint16 else array).astype(np.float64)


def exactly_summable(values):
    """Rounded so that sums of a few are exact in float32."""
    return np.round(values * 2**14) / 2**14


def as_unsigned(array):
    array = np.asarray(array)
    return array.view(f"u{array.itemsize}")


def assert_same_bits(actual, expected):
    """Compares two nests of arrays and plain values."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same_bits([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for a, e in zip(actual, expected, strict=True):
            assert_same_bits(a, e)
    elif isinstance(expected, np.ndarray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if not np.array_equal(as_unsigned(actual), as_unsigned(expected)):
            np.testing.assert_array_equal(as_unsigned(actual), as_unsigned(expected))
    else:
        assert actual == expected


@dataclass(frozen=True)
class Layout:
    """A view into a larger buffer."""

    order: tuple  # the axes, from the slowest in memory to the fastest
    steps: tuple  # as in a slice, for each axis
    padding: int = 0  # unused elements after the fastest axis
    offset: int = 0  # bytes, beyond those that keep the array aligned

    def place(self, values):
        """A copy of `values` in this layout, with sentinels all around it."""
        spans = [values.shape[axis] * abs(self.steps[axis]) for axis in self.order]
        if spans:
            spans[-1] += self.padding
        margin = 64 + self.offset
        buffer = np.full(np.prod(spans, dtype=int) * values.itemsize + 2 * margin, _SENTINEL, "u1")
        whole = np.ndarray(spans, values.dtype, buffer, margin).transpose(np.argsort(self.order))
        view = whole[(*(slice(None, None, step) for step in self.steps), ...)]
        view = view[(*map(slice, values.shape), ...)]
        view[...] = values
        return view


def assert_sentinels_intact(view):
    """Destroys the contents of a view from `Layout.place`."""
    as_unsigned(view)[...] = np.full(view.itemsize, _SENTINEL, "u1").view(f"u{view.itemsize}")[0]
    assert (view.base == _SENTINEL).all()


MATRIX_LAYOUTS = {
    "C": Layout((0, 1), (1, 1)),
    "Fortran": Layout((1, 0), (1, 1)),
    "sliced": Layout((0, 1), (1, 2), padding=3),
    "reversed": Layout((0, 1), (-1, -1)),
}


@cache
def layouts(ndim):
    steps = st.sampled_from([1, 1, 1, -1, 2, -2, 3] if ndim < 4 else [1, 1, 1, -1, -1, 2])
    return st.builds(
        Layout,
        order=st.permutations(range(ndim)).map(tuple),
        steps=st.tuples(*[steps] * ndim),
        padding=st.sampled_from([0, 0, 1, 5]),
    )


seeds = st.integers(0, 2**32 - 1)
