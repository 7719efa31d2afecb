# What the processes that share a model tell each other in a step, so that all of them clip, skip
# and raise alike. They sum one small array.
from libc.math cimport ldexp, sqrt

from fastoptim._core cimport library as lib

# The entries of that array. A sum of squares goes in the entry for its size, scaled by 2^600 or
# 2^-600 if it would otherwise leave a double's range.
cdef enum:
    SMALL, ORDINARY, LARGE, NONFINITE, FAILED, SHARED_VALUES

cdef enum:
    ANOTHER_PROCESS = -1  # in place of a tensor's index


cdef inline void put_result(double *shared, lib.fo_result result) noexcept:
    cdef lib.fo_norm norm = result.norm
    if result.outcome != lib.FO_OK:
        shared[<int>NONFINITE if result.outcome == lib.FO_NONFINITE else <int>FAILED] = 1
    if not result.has_norm:
        return
    if norm.factor == 1 and norm.root > ldexp(1, 400):
        norm = lib.fo_norm(ldexp(norm.root, -600), ldexp(1, -600))
    shared[<int>(ORDINARY if norm.factor == 1 else SMALL if norm.factor > 1 else LARGE)] = (
        norm.root * norm.root)


cdef inline void take_result(lib.fo_result *result, const double *shared) noexcept:
    cdef double small = shared[<int>SMALL], ordinary = shared[<int>ORDINARY]
    if shared[<int>LARGE] != 0:
        result.norm = lib.fo_norm(sqrt(shared[<int>LARGE] + ldexp(ordinary, -1200)), ldexp(1, -600))
    elif ordinary != 0 or small == 0:
        result.norm = lib.fo_norm(sqrt(ordinary + ldexp(small, -1200)), 1)
    else:
        result.norm = lib.fo_norm(sqrt(small), ldexp(1, 600))
    if shared[<int>FAILED] and result.outcome in (lib.FO_OK, lib.FO_NONFINITE):
        result.outcome, result.tensor = lib.FO_NO_MEMORY, ANOTHER_PROCESS
    elif shared[<int>NONFINITE] and result.outcome == lib.FO_OK:
        result.outcome, result.tensor = lib.FO_NONFINITE, ANOTHER_PROCESS
