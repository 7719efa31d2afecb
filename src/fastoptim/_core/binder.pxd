cimport cython

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport ArrayInfo
from fastoptim._core.spans cimport Span
from fastoptim._core.tensors cimport TensorReader

cdef enum:
    # A message names one of a record's arrays by its role: FO_GRADIENT, FO_WEIGHT, FO_STATE plus
    # the number of a slot, or one of these.
    AVERAGE_ROLE = lib.FO_STATE + lib.FO_MAX_SLOTS
    COUNT_ROLE


# What the binder keeps beside each fo_tensor.
cdef struct Entry:
    ptrdiff_t *dims  # a copy of the shape, then of each operand's strides
    ptrdiff_t gradient_size
    lib.fo_reduced_slot count  # where the state keeps it, if that is in an array
    bint gradient_moved  # since the last search for overlap
    bint slots_stay_bound  # whether the slots are bound, and can stay so


@cython.final
cdef class Binder:
    cdef lib.fo_tensor *tensors
    cdef Entry *entries
    cdef Py_ssize_t size
    cdef list records
    cdef list held  # keeps tensors alive, should another thread take them out of a state
    cdef TensorReader reader
    cdef object name_of
    cdef bint owns_state
    cdef bint has_tables, has_averages  # whether any bound record has a `waiting`, or an `ema`

    # For the search for overlap:
    cdef bint written_moved  # whether a weight or slot has moved since the last one
    cdef Span *spans  # of the caller's arrays that a step writes, sorted and merged
    cdef Py_ssize_t span_count
    cdef bint written_interleave  # whether some of those arrays lie in each other's gaps

    cdef int set_records(self, list records) except -1
    cdef int bind(self, Py_ssize_t i) except -1
    cdef int bind_weight(self, Py_ssize_t i, array) except -1
    cdef void release(self) noexcept
    cdef str describe(self, Py_ssize_t i, int role)
    cdef refusal(self, kind, Py_ssize_t i, int role, problem)


cdef inline int role_of(int operand) noexcept:
    return AVERAGE_ROLE if operand == lib.FO_AVERAGE else operand


cdef refusal(kind, str culprit, problem)
cdef str why_not_an_array(value)
