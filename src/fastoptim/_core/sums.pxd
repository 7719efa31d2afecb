cimport cython

from fastoptim._core.engine cimport Engine
from fastoptim._core.records cimport Record


@cython.final
cdef class MicroBatches(Record):
    cdef bint has_dense  # whether the buffer holds any micro-batch
    cdef list rows  # RowTerms with flat ids, or None

    cdef buffer(self, parameter)


@cython.final
cdef class Sums:
    cdef list parameters, sums
    cdef Engine adder

    cdef bint are_pending(self) noexcept
    cdef int add(self, list gradients) except -1
    cdef int add_to_buffers(self, list gradients) except -1
    cdef void drop(self) noexcept


@cython.final
cdef class LastBatch:
    cdef Sums owner
    cdef list totals
    cdef list rows, gradients  # the sparse and the dense ones that are not yet in the buffers
