"""The exponentially weighted average of a series."""
cimport numpy as cnp

from fastoptim._core cimport library as lib

import numpy as np

cnp.import_array()


def ewma(series, double beta, bint bias_correction):
    """Averages a 3-d array along its middle axis, into a new float64 array."""
    cdef cnp.ndarray result = np.array(series, np.float64, order="C")
    cdef ptrdiff_t outer, length, inner
    outer, length, inner = np.shape(result)
    cdef cnp.ndarray weights = np.empty(inner)
    cdef double *data = <double *>cnp.PyArray_DATA(result)
    cdef double *scratch = <double *>cnp.PyArray_DATA(weights)
    if cnp.PyArray_SIZE(result):
        with nogil:
            lib.fo_ewma(data, outer, length, inner, beta, bias_correction, scratch)
    return result
