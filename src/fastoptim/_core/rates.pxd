cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class StepRates:
    cdef object base
    cdef tuple own_rates, own_scales
    cdef double base_factor, own_factor
    cdef list fixed  # the rates, or None if any follows a schedule

    cdef list at(self, int64_t k)
