"""Arrays in the .npy format, a piece at a time, so that memory does not grow with their size."""

import io
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np

from fastoptim._types import Array

BFLOAT16_BITS = np.dtype(np.uint16)
PIECE_BYTES = 2**18

_MAGIC = np.lib.format.magic(1, 0)


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def storable(weights: Array) -> Array:
    """A view that the format can describe."""
    plain = np.asarray(weights)
    return plain.view(BFLOAT16_BITS) if plain.itemsize == 2 else plain


def write(file: IO[bytes], array: Array) -> None:
    fortran_order = array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1])
    file.write(_formatted(array.shape, fortran_order, array.dtype))
    for piece in _pieces(array.T if fortran_order else array):
        file.write(piece.tobytes())


def read_header(file: IO[bytes]) -> Header:
    start = file.read(len(_MAGIC) + 2)
    if not start.startswith(_MAGIC):
        raise ValueError("an array is not in version 1.0 of the .npy format")
    return _parsed(start[-2:] + file.read(int.from_bytes(start[-2:], "little")))


class Stored:
    """An array whose data lies at `start` in a file."""

    def __init__(self, file: IO[bytes], start: int, header: Header) -> None:
        self._file, self._start = file, start
        self.shape, self.fortran_order, self.dtype = header

    def copy_to(self, array: Array, skipped_bytes: int = 0) -> Array:
        """`array` may have any layout."""
        self._file.seek(self._start + skipped_bytes)
        for piece in _pieces(array.T if self.fortran_order else array):
            if len(data := self._file.read(piece.nbytes)) < piece.nbytes:
                raise OSError("the file shrank after it was verified, so only part of it is loaded")
            piece[...] = np.frombuffer(data, self.dtype).reshape(piece.shape)
        return array

    def __getitem__(self, rows: slice) -> Array:
        """A range of rows, of an array in C order."""
        array = np.empty((rows.stop - rows.start, *self.shape[1:]), self.dtype.newbyteorder("="))
        return self.copy_to(array, rows.start * array[:1].nbytes)


def _pieces(array: Array) -> Iterator[Array]:
    """Views that cover the array in C order."""
    if array.nbytes <= PIECE_BYTES:
        yield array
    elif rows := PIECE_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _pieces(row)


# NumPy takes longer over a header than zipfile does over a small array, and shapes repeat.
@lru_cache(maxsize=1024)
def _formatted(shape: tuple[int, ...], fortran_order: bool, dtype: np.dtype[Any]) -> bytes:
    text = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": fortran_order, "shape": shape}
    np.lib.format.write_array_header_1_0(text, fields)
    return text.getvalue()


@lru_cache(maxsize=1024)
def _parsed(text: bytes) -> Header:
    return Header(*np.lib.format.read_array_header_1_0(io.BytesIO(text)))
