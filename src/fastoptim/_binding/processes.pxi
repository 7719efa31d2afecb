# A step over one process's share of a model: all of them clip, skip and raise alike.
# Needs no other file.
cimport core
cimport numpy as cnp
from libc.math cimport ldexp, sqrt

import numpy as np

cdef enum:
    ANOTHER_PROCESS = -1  # in place of a tensor's index

# What is summed over the processes. A sum of squares goes in the entry for its size, scaled so that
# it stays within a double's range.
cdef enum:
    SMALL, ORDINARY, LARGE, NONFINITE, FAILED, SHARED_VALUES

cdef double STRETCH = ldexp(1, 600)


cdef core.fo_result run_across_processes(core.fo_tensor *tensors, ptrdiff_t tensor_count,
                                         const core.fo_step_options *options, all_reduce) except *:
    cdef core.fo_result result
    cdef core.fo_step *step
    values = np.zeros(SHARED_VALUES)
    cdef double *shared = <double *>cnp.PyArray_DATA(values)
    with nogil:
        step = core.fo_begin(tensors, tensor_count, options, &result)
        if step:
            core.fo_measure(step, &result)
    try:
        if result.has_norm:
            put_norm(shared, result.norm)
        if result.outcome != core.FO_OK:
            shared[<int>NONFINITE if result.outcome == core.FO_NONFINITE else <int>FAILED] = 1
        all_reduce(values[:])  # A view cannot be resized.
        result.norm = whole_norm(shared)
        if shared[<int>FAILED] and result.outcome in (core.FO_OK, core.FO_NONFINITE):
            result.outcome, result.tensor = core.FO_NO_MEMORY, ANOTHER_PROCESS
        elif shared[<int>NONFINITE] and result.outcome == core.FO_OK:
            result.outcome, result.tensor = core.FO_NONFINITE, ANOTHER_PROCESS
        if result.outcome == core.FO_OK:
            with nogil:
                core.fo_apply(step, result.norm)
    finally:
        if step:
            core.fo_end(step)
    return result


cdef int fail_across_processes(all_reduce) except -1:
    values = np.zeros(SHARED_VALUES)
    values[<int>FAILED] = 1
    all_reduce(values)
    return 0


cdef void put_norm(double *shared, core.fo_norm norm) noexcept:
    if norm.factor == 1 and norm.root > ldexp(1, 400):
        norm = core.fo_norm(norm.root / STRETCH, 1 / STRETCH)
    shared[<int>(ORDINARY if norm.factor == 1 else SMALL if norm.factor > 1 else LARGE)] = (
        norm.root * norm.root)


cdef core.fo_norm whole_norm(const double *shared) noexcept:
    cdef double small = shared[<int>SMALL], ordinary = shared[<int>ORDINARY]
    if shared[<int>LARGE] != 0:
        return core.fo_norm(sqrt(shared[<int>LARGE] + ordinary / STRETCH / STRETCH), 1 / STRETCH)
    if ordinary != 0 or small == 0:
        return core.fo_norm(sqrt(ordinary + small / STRETCH / STRETCH), 1)
    return core.fo_norm(sqrt(small), STRETCH)
