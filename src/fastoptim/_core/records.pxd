cimport cython
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from fastoptim._core cimport library as lib

cdef enum:
    UNUSED = -1  # in place of a slot's extent
    FULL_PRECISION = -1  # in place of a slot's format: that of the arithmetic
    # For fewer elements, getting the GIL back could take longer than the work.
    ELEMENTS_TO_RELEASE_GIL = 16384


cdef struct SlotLayout:
    int extent, format


@cython.final
cdef class Settings:
    cdef lib.fo_settings c
    cdef SlotLayout slots[lib.FO_MAX_SLOTS]
    cdef tuple keys  # of the slots in a record's state, with None for those not in use
    cdef object count_key
    cdef bint has_average, needs_count

    cpdef Settings with_rate(self, double lr)


@cython.final
cdef class StepOptions:
    cdef lib.fo_step_options c
    cdef object all_reduce
    cdef int threads
    cdef uintptr_t gomp_parallel, omp_get_thread_num

    cdef lib.fo_executor executor(self) noexcept


cdef class Record:
    cdef public object name, weight, gradient, state, arrays, waiting
    cdef public Settings settings
    cdef public int64_t count, average_steps
    cdef public double last_ema
    cdef public uint64_t rounding_key
    cdef public int replicas
    cdef public bint has_new_state
    cdef object new_clock  # for the rows' averages; it enters `state` once a step has used it
