# Stepping a table: the step lock, the search for overlap, the native call and its outcome.
from fastoptim._core cimport library as lib
cimport numpy as cnp
from libc.math cimport NAN, fabs, isfinite
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, realloc

import numpy as np

from fastoptim._core.overlap import Region, refuse_overlap

cdef extern from "<stdatomic.h>" nogil:
    ctypedef int atomic_int
    int atomic_exchange(atomic_int *, int)

# Below this many elements a step is shorter than the wait to get the GIL back can be.
cdef enum:
    ELEMENTS_TO_RELEASE_GIL = 16384


cdef class Engine(GradientTable):
    """`with engine:` holds the step lock."""

    cdef Span *spans  # of the others that a step writes, sorted and merged
    cdef Py_ssize_t span_count
    cdef bint written_interleave
    cdef atomic_int locked
    cdef double norm
    cdef bint has_norm
    cdef size_t reductions  # the number of steps that have reached `all_reduce`
    cdef lib.fo_report *reports  # NULL, or where `run` puts each tensor's norms

    def __dealloc__(self):
        free(self.spans)

    def __enter__(self):
        self.lock()

    def __exit__(self, *_):
        self.unlock()

    @property
    def grad_norm(self):
        return self.norm if self.has_norm else None

    cdef inline bint try_lock(self) noexcept:
        return not atomic_exchange(&self.locked, 1)

    cdef inline int lock(self) except -1:
        if not self.try_lock():
            raise in_use()
        return 0

    cdef inline void unlock(self) noexcept:
        self.factors = None
        atomic_exchange(&self.locked, 0)

    cdef region(self, Py_ssize_t i, int operand):
        cdef const lib.fo_view *view = &self.tensors[i].view
        cdef const lib.fo_array *array = &view.arrays[operand]
        cdef int itemsize = lib.fo_formats[array.format].size
        if array.strides != NULL:
            shape, strides = as_tuple(view.shape, view.ndim), as_tuple(array.strides, view.ndim)
        else:
            size = self.entries[i].gradient_size if operand == lib.FO_GRADIENT else view.size
            if array.format == lib.FO_INT8_BLOCKS:
                size = lib.fo_int8_bytes(view.int8)
            shape, strides = (size,), (itemsize,)
        return Region(self.describe(i, operand), <uintptr_t>array.data, shape, strides, itemsize)

    cdef inline bint is_written(self, Py_ssize_t i, int operand) noexcept:
        return self.tensors[i].view.size and self.tensors[i].view.arrays[operand].data != NULL

    cdef inline bint has_shared_lines(self, Py_ssize_t i, int slot) noexcept:
        """Whether the slot is the caller's, with a value for each row or column."""
        cdef const lib.fo_reduced_slot *reduced = &self.tensors[i].reduced[slot]
        return (reduced.data != NULL and reduced.extent != lib.FO_PER_TENSOR
                and self.tensors[i].view.size and self.last_shared_operand > lib.FO_WEIGHT)

    cdef list written_regions(self):
        cdef Span span
        cdef list regions = [self.region(i, operand) for i in range(self.tensor_count)
                             for operand in range(lib.FO_WEIGHT, self.last_shared_operand + 1)
                             if self.is_written(i, operand)]
        for i in range(self.tensor_count):
            for slot in range(lib.FO_MAX_SLOTS):
                if self.has_shared_lines(i, slot):
                    span = span_of_reduced(&self.tensors[i], slot)
                    regions.append(Region(self.describe(i, lib.FO_STATE + slot), span.low,
                                          (span.high - span.low,), (1,), 1))
        return regions

    cdef int index_written(self) except -1:
        cdef Py_ssize_t i, found = 0
        cdef int operand, slot
        cdef Span *spans = <Span *>realloc(
            self.spans, (self.tensor_count * (lib.FO_MAX_SLOTS + 2) + 1) * sizeof(Span))
        if spans == NULL:
            raise MemoryError()
        self.spans = spans
        for i in range(self.tensor_count):
            self.entries[i].gradient_moved = True
            for operand in range(lib.FO_WEIGHT, self.last_shared_operand + 1):
                if self.is_written(i, operand):
                    spans[found] = span_of(&self.tensors[i].view, operand,
                                           self.tensors[i].view.size)
                    found += 1
            for slot in range(lib.FO_MAX_SLOTS):
                if self.has_shared_lines(i, slot):
                    spans[found] = span_of_reduced(&self.tensors[i], slot)
                    found += 1
        self.span_count = merge_spans(spans, found)
        self.written_interleave = self.span_count < found
        return 0

    cdef list suspect_factors(self):
        cdef list regions = []
        cdef cnp.ndarray array
        cdef ArrayInfo info
        cdef ptrdiff_t size
        for i, arrays in self.factors:
            for array in arrays:
                read_ndarray(array, &info)
                size = cnp.PyArray_SIZE(array)
                if size and touches(self.spans, self.span_count, span_of_elements(
                        info.data, info.shape, info.strides, info.ndim, size, info.itemsize)):
                    regions.append(Region(f"a factor of {self.describe(i, lib.FO_GRADIENT)}",
                                          <uintptr_t>info.data, np.shape(array),
                                          (<object>array).strides, info.itemsize))
        return regions

    cdef int check_overlaps(self) except -1:
        """Looks only at what has moved since it last passed."""
        cdef Py_ssize_t i
        cdef Entry *entry
        cdef list suspects = None
        if self.written_moved:
            self.index_written()
            if self.written_interleave:
                suspects = []
        for i in range(self.tensor_count):
            entry = &self.entries[i]
            if not entry.gradient_moved or self.tensors[i].settings == NULL:
                continue
            if entry.gradient_size and touches(
                    self.spans, self.span_count,
                    span_of(&self.tensors[i].view, lib.FO_GRADIENT, entry.gradient_size)):
                suspects = suspects or []
                suspects.append(i)
            else:
                entry.gradient_moved = False
        cdef list factors = self.suspect_factors() if self.factors else None
        if factors:
            suspects = suspects or []
        if suspects is not None:
            refuse_overlap(self.written_regions(),
                           [self.region(i, lib.FO_GRADIENT) for i in suspects] + (factors or []))
            for i in suspects:
                self.entries[i].gradient_moved = False
        self.written_moved = False
        return 0

    cdef bint run(self, StepOptions options, double grad_scale) except -1:
        """Steps what is bound. Returns False if the step was skipped. An error wrote nothing."""
        cdef lib.fo_step_options c = options.c
        cdef lib.fo_result result
        cdef Py_ssize_t i
        cdef double size = 0
        cdef const char *problem
        self.check_overlaps()
        c.grad_scale = grad_scale
        c.reports = self.reports
        c.executor = options.executor()
        for i in range(self.tensor_count):
            if self.tensors[i].settings == NULL:
                continue
            problem = lib.fo_why_unfit(&self.tensors[i])
            if problem:
                raise self.refusal(ValueError, i, lib.FO_WEIGHT, problem.decode())
            size += self.entries[i].gradient_size
            if self.factors is not None and self.tensors[i].gradient.kind == lib.FO_OUTER:
                size += self.tensors[i].view.size * (1 + self.tensors[i].gradient.batch / 16.0)
        if options.all_reduce is not None:
            self.reductions += 1
            result = run_across_processes(self.tensors, self.tensor_count, &c, options.all_reduce)
        elif size < ELEMENTS_TO_RELEASE_GIL:
            result = lib.fo_run_step(self.tensors, self.tensor_count, &c)
        else:
            with nogil:
                result = lib.fo_run_step(self.tensors, self.tensor_count, &c)
        self.has_norm = result.has_norm
        if result.has_norm:
            self.norm = result.norm.root * fabs(grad_scale) / result.norm.factor
        if result.outcome == lib.FO_OK:
            return True
        if result.outcome == lib.FO_NONFINITE and c.nonfinite == lib.FO_SKIP:
            return False
        raise self.error_for(&result)

    cdef int share_refusal(self, StepOptions options, size_t reductions) except -1:
        """For a step that raised, given `reductions` at its start. If it did not reach
        `all_reduce`, the other processes are waiting there, and must fail too."""
        if options.all_reduce is not None and self.reductions == reductions:
            fail_across_processes(options.all_reduce)
        return 0

    cdef error_for(self, const lib.fo_result *result):
        if result.tensor == ANOTHER_PROCESS:
            if result.outcome != lib.FO_NONFINITE:
                return RuntimeError("the step failed in another process; nothing was updated")
            return FloatingPointError("a gradient in another process has elements that are NaN, "
                                      "infinite or too large; nothing was updated")
        if result.outcome == lib.FO_NO_MEMORY:
            return MemoryError("no memory for the step's scratch space; nothing was updated")
        if result.outcome == lib.FO_BAD_ROW:
            height = self.tensors[result.tensor].view.shape[0]
            return self.refusal(IndexError, result.tensor, lib.FO_GRADIENT,
                                f"has row id {result.bad_row} but its parameter has {height} rows")
        return self.refusal(FloatingPointError, result.tensor, lib.FO_GRADIENT,
                            "has elements that are NaN or infinite, or too large for the weights "
                            "and state to stay finite")


cdef in_use():
    return RuntimeError("this optimizer is in use, by another thread or by a call that has not "
                        "returned; nothing was updated")


cdef double checked_scale(grad_scale) except? -1:
    cdef double scale = NAN
    if type(grad_scale) is float or not np.iscomplexobj(grad_scale):
        try:
            scale = grad_scale
        except (TypeError, OverflowError):
            pass
    if not isfinite(scale):
        raise ValueError(f"grad_scale must be a finite number, not {grad_scale!r}; "
                         "nothing was updated")
    return scale
