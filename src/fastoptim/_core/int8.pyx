"""The size of int8 state, and its conversion to and from bfloat16."""
cimport numpy as cnp
from libc.stdint cimport uint16_t

from fastoptim._core cimport library as lib

import math

import numpy as np

cnp.import_array()


cdef lib.fo_int8_layout int8_layout(shape) except *:
    size = math.prod(shape)
    if min(shape, default=0) < 0 or size >= 2 ** 60:
        raise ValueError(f"no array has shape {shape}")
    return lib.fo_int8_layout_of(size, shape[0] if shape else 1)


def int8_bytes(tuple shape not None):
    """The length of the int8 state of a parameter with this shape."""
    return lib.fo_int8_bytes(int8_layout(shape))


def encode_int8(bits):
    """Rounds bfloat16 values, given as uint16, to the nearest int8 state."""
    cdef cnp.ndarray values = np.asarray(bits, np.uint16, order="C")
    cdef lib.fo_int8_layout layout = int8_layout(np.shape(values))
    cdef cnp.ndarray state = np.empty(lib.fo_int8_bytes(layout), np.int8)
    lib.fo_int8_from_bfloat16(cnp.PyArray_BYTES(state), <uint16_t *>cnp.PyArray_DATA(values),
                              layout)
    return state


def decode_int8(array, tuple shape not None):
    """The bfloat16 values of int8 state, as uint16."""
    cdef cnp.ndarray state = np.asarray(array, np.int8, order="C")
    cdef lib.fo_int8_layout layout = int8_layout(shape)
    if np.shape(state) != (lib.fo_int8_bytes(layout),):
        raise ValueError(f"int8 state of shape {np.shape(state)} does not fit shape {shape}")
    cdef cnp.ndarray values = np.empty(shape, np.uint16)
    lib.fo_int8_to_bfloat16(<uint16_t *>cnp.PyArray_DATA(values), cnp.PyArray_BYTES(state), layout)
    return values
