cimport cython
cimport numpy as cnp

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport NO_FORMAT, ArrayInfo, ndarray_format


cdef class Terms:
    cdef list borrowed  # the caller's arrays that the step reads, beside the stored one
    cdef ptrdiff_t describe(self, lib.fo_tensor *tensor, ArrayInfo *stored) except -1


@cython.final
cdef class RowTerms(Terms):
    cdef cnp.ndarray ids  # C-contiguous int64
    cdef cnp.ndarray values  # C-contiguous, in a format that the kernels read
    cdef cnp.ndarray offsets, weights  # None, or those of bags, which have one row of values each
    cdef object height  # the number of rows that the parameter must have, or None
    cdef bint as_dense  # whether the other rows are stepped too

    cdef int describe_bags(self, lib.fo_gradient *gradient) except -1
    cdef as_list(self)
    cdef RowTerms copied(self, int type_number)
    cdef int flatten(self, const lib.fo_view *view) except -1
    cdef tuple plain(self)
    cdef add_to(self, dense)


cdef inline bint is_readable(gradient) noexcept:
    return cnp.PyArray_CheckExact(gradient) and ndarray_format(<cnp.ndarray>gradient) != NO_FORMAT


cdef readable_gradient(gradient)
cdef RowTerms joined_rows(list parts)
cdef as_pairs(array)
cdef gradient_as_pairs(gradient, tuple shape)
