"""State in fewer bytes than the arithmetic has: its arrays, and conversion between formats.

NumPy has neither format. bfloat16 is held as its bits, and int8 state as one vector of codes and
block headers, which means something only beside the parameter's shape.
"""

import math
from typing import Any

import numpy as np

from fastoptim._checkpoint.npy import BFLOAT16_BITS
from fastoptim._core.int8 import decode_int8, encode_int8, int8_bytes
from fastoptim._state.slots import Shape
from fastoptim._types import Array

INT8 = np.dtype(np.int8)
DTYPES: dict[str, np.dtype[Any]] = {"bfloat16": BFLOAT16_BITS, "int8": INT8}

# With state of each format, centered RMSprop takes the variance to be at least this share of the
# mean square.
_LEAST_VARIANCE: dict[np.dtype[Any], float] = {BFLOAT16_BITS: 1 / 128, INT8: 1 / 8}
_LARGEST_BFLOAT16 = np.uint32(0x7F7F0000).view(np.float32)


def can_convert(saved: np.dtype[Any], live: np.dtype[Any]) -> bool:
    """float32 and float64 are not converted: such state is that of a parameter of another dtype."""
    return saved in DTYPES.values() or (saved.char in "fd" and live in DTYPES.values())


def filled(value: float, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Something to assign to an array of state, so that each element is near `value`."""
    if dtype == INT8:
        return encode_int8(np.broadcast_to(rounded(np.array(value), BFLOAT16_BITS), shape))
    return rounded(np.array(value), dtype)


def widened(array: Array, shape: Shape) -> Array:
    """The exact values of state in any format, as floats."""
    if array.dtype.kind == "f":
        return array
    bits = (decode_int8(array, shape) if array.dtype == INT8 else array).astype(np.uint32)
    np.left_shift(bits, np.uint32(16), out=bits)
    return bits.view(np.float32)


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats as the nearest state of another format. A finite value stays finite."""
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    single = np.empty(values.shape, np.float32)
    np.clip(values, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16, out=single)
    np.copyto(single, values, where=np.isinf(values))
    single[np.isnan(single)] = np.nan  # A payload could carry into the sign.
    bits = single.view(np.uint32)
    flat = bits.reshape(-1)  # NumPy 1 would widen the arithmetic of a 0-d array.
    flat += (flat >> 16).astype(np.uint8) & 1
    flat += 0x7FFF
    flat >>= 16
    return encode_int8(bits) if dtype == INT8 else bits.astype(BFLOAT16_BITS)


def converted(array: Array, shape: Shape, dtype: np.dtype[Any], mean: Array | None) -> Array:
    """State in another format. `mean` is given if `array` holds the mean square that goes with it.

    Rounding may have left the square of the mean above that. A rule allows for it only as far as
    its own format needs, and would otherwise divide by a variance of zero.
    """
    values = widened(array, shape)
    if mean is not None and (share := _LEAST_VARIANCE.get(array.dtype)):
        values = np.maximum(values, np.square(widened(mean, shape)) / (1 - share))
    return rounded(np.asarray(values), dtype)


def convert_into(array: Array, shape: Shape, saved: Any, mean: Any) -> None:
    """`converted`, some rows at a time. `saved` and `mean` need only a dtype, and to be sliced."""
    width = math.prod(shape[1:])
    in_block = max(1, 64 // max(width, 1))  # The rows of one int8 block stay together.
    height = in_block * max(1, 2**16 // max(in_block * width, 1))
    for start in range(0, shape[0], height):
        rows = slice(start, min(start + height, shape[0]))
        given = [
            None if a is None else np.concatenate([a[s] for s in _slices(a.dtype, shape, rows)])
            for a in (saved, mean)
        ]
        piece: Any = converted(given[0], (rows.stop - start, *shape[1:]), array.dtype, given[1])  # type: ignore[arg-type]
        for s in _slices(array.dtype, shape, rows):
            array[s], piece = np.split(piece, [s.stop - s.start])


def _slices(dtype: np.dtype[Any], shape: Shape, rows: slice) -> list[slice]:
    """Where some rows are in a state array. Those of int8 state have codes, and then headers."""
    if dtype != INT8:
        return [rows]
    ends = [(row, *shape[1:]) for row in (rows.start, rows.stop)]
    headers = (math.prod(shape) + int8_bytes(end) - math.prod(end) for end in ends)
    return [slice(*map(math.prod, ends)), slice(*headers)]
