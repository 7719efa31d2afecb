cimport cython
from cpython.pythread cimport PyThread_type_lock

from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport Binder
from fastoptim._core.records cimport StepOptions


@cython.final
cdef class WaitingRows:
    cdef lib.fo_history *history
    cdef object arrays, next_arrays  # those that the history points to, and those of this step
    cdef ptrdiff_t row_size
    cdef bint is_closed

    cdef PyThread_type_lock mutex
    cdef long thread, process  # that hold the mutex
    cdef int depth

    cdef int lock(self) except -1
    cdef void unlock(self) noexcept
    cdef int catch_up_locked(self, ids, StepOptions options) except -1


cdef list begin_waiting(Binder binder, StepOptions options)
cdef int end_waiting(list locked, bint has_written) except -1
