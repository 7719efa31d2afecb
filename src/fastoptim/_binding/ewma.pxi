# The average of a series. Needs no other file.
cimport core
cimport numpy as cnp

import numpy as np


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
            core.fo_ewma(data, outer, length, inner, beta, bias_correction, scratch)
    return result
