cimport cython
from libc.stdint cimport int64_t

from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport Binder
from fastoptim._core.records cimport StepOptions

cdef extern from "<stdatomic.h>" nogil:
    ctypedef int atomic_int
    int atomic_exchange(atomic_int *, int)


@cython.final
cdef class Engine:
    cdef Binder binder
    cdef public int64_t step_count, skipped_steps
    cdef readonly bint in_averaged
    cdef readonly size_t reductions  # the number of steps that have reached `all_reduce`
    cdef atomic_int locked
    cdef bint retired, has_norm
    cdef double norm

    cdef int lock(self) except -1
    cdef int bind_all(self, list records) except -1
    cdef bint run(self, StepOptions options, double grad_scale, lib.fo_report *reports,
                  before_reading) except -1
    cpdef refuse_while_averaged(self, str action)
    cpdef share_failure(self, StepOptions options, size_t reductions)


cdef inline bint try_lock(Engine engine) noexcept:
    return not atomic_exchange(&engine.locked, 1)


cdef inline void unlock(Engine engine) noexcept:
    engine.binder.release()
    atomic_exchange(&engine.locked, 0)


cdef in_use()
cdef double checked_scale(grad_scale) except? -1
cdef converted_gradient(name, gradient)
