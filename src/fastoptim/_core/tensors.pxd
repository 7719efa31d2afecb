cimport cython

from fastoptim._core cimport dlpack
from fastoptim._core.arrays cimport ArrayInfo
from fastoptim._core.spans cimport Span


@cython.final
cdef class TensorReader:
    cdef const dlpack.DLExchange *exchange
    cdef object tensor_type, is_plain, is_lazy, is_shared, offset_of, storage_of, size_of
    cdef set plain_types

    cdef int read(self, tensor, ArrayInfo *out) except -1
    cdef int check_storage(self, tensor, Span span, int itemsize) except -1
