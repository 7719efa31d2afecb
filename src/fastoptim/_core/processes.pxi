# A step over one process's share of a model: all of them clip, skip and raise alike.
from fastoptim._core cimport library as lib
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


cdef lib.fo_result run_across_processes(lib.fo_tensor *tensors, ptrdiff_t tensor_count,
                                         const lib.fo_step_options *options, all_reduce) except *:
    cdef lib.fo_result result
    cdef lib.fo_step *step
    values = np.zeros(SHARED_VALUES)
    cdef double *shared = <double *>cnp.PyArray_DATA(values)
    with nogil:
        step = lib.fo_begin(tensors, tensor_count, options, &result)
        if step:
            lib.fo_measure(step, &result)
    try:
        if result.has_norm:
            put_norm(shared, result.norm)
        if result.outcome != lib.FO_OK:
            shared[<int>NONFINITE if result.outcome == lib.FO_NONFINITE else <int>FAILED] = 1
        all_reduce(values[:])  # A view cannot be resized.
        result.norm = whole_norm(shared)
        if shared[<int>FAILED] and result.outcome in (lib.FO_OK, lib.FO_NONFINITE):
            result.outcome, result.tensor = lib.FO_NO_MEMORY, ANOTHER_PROCESS
        elif shared[<int>NONFINITE] and result.outcome == lib.FO_OK:
            result.outcome, result.tensor = lib.FO_NONFINITE, ANOTHER_PROCESS
        if result.outcome == lib.FO_OK:
            with nogil:
                lib.fo_apply(step, result.norm)
    finally:
        if step:
            lib.fo_end(step)
    return result


cdef int fail_across_processes(all_reduce) except -1:
    values = np.zeros(SHARED_VALUES)
    values[<int>FAILED] = 1
    all_reduce(values)
    return 0


cdef void put_norm(double *shared, lib.fo_norm norm) noexcept:
    if norm.factor == 1 and norm.root > ldexp(1, 400):
        norm = lib.fo_norm(norm.root / STRETCH, 1 / STRETCH)
    shared[<int>(ORDINARY if norm.factor == 1 else SMALL if norm.factor > 1 else LARGE)] = (
        norm.root * norm.root)


cdef lib.fo_norm whole_norm(const double *shared) noexcept:
    cdef double small = shared[<int>SMALL], ordinary = shared[<int>ORDINARY]
    if shared[<int>LARGE] != 0:
        return lib.fo_norm(sqrt(shared[<int>LARGE] + ordinary / STRETCH / STRETCH), 1 / STRETCH)
    if ordinary != 0 or small == 0:
        return lib.fo_norm(sqrt(ordinary + small / STRETCH / STRETCH), 1)
    return lib.fo_norm(sqrt(small), STRETCH)
