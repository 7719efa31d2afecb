# Stepping a table: one thread at a time, the overlap check, the native call and its outcome.
cimport core
from libc.math cimport NAN, isfinite
from libc.stdint cimport uintptr_t

from fastoptim._binding.overlap import Region, refuse_overlap

cdef extern from "<stdatomic.h>" nogil:
    ctypedef int atomic_int
    int atomic_exchange(atomic_int *, int)

# Below this many elements a step is shorter than the wait to get the GIL back can be.
cdef enum:
    ELEMENTS_TO_RELEASE_GIL = 16384


cdef class Engine(Table):
    """`with engine:` takes the turn that a step would."""

    cdef bint written_interleave
    cdef atomic_int busy
    cdef double norm
    cdef bint has_norm

    def __enter__(self):
        self.take_turn()

    def __exit__(self, *_):
        self.end_turn()

    @property
    def grad_norm(self):
        return self.norm if self.has_norm else None

    cdef int take_turn(self) except -1:
        if atomic_exchange(&self.busy, 1):
            raise RuntimeError("this optimizer is in use, by another thread or by a call that has "
                               "not returned; nothing was updated")
        return 0

    cdef void end_turn(self) noexcept:
        atomic_exchange(&self.busy, 0)

    cdef region(self, Py_ssize_t i, int role):
        cdef const core.fo_view *view = &self.tensors[i].view
        cdef const core.fo_array *array = &view.arrays[role]
        if array.strides != NULL:
            shape, strides = as_tuple(view.shape, view.ndim), as_tuple(array.strides, view.ndim)
        else:
            size = self.entries[i].gradient_size if role == core.FO_GRADIENT else view.size
            shape, strides = (size,), (array.itemsize,)
        return Region(self.describe(i, role), <uintptr_t>array.data, shape, strides, array.itemsize)

    cdef inline bint is_written(self, Py_ssize_t i, int role) noexcept:
        return self.tensors[i].view.size and self.tensors[i].view.arrays[role].data != NULL

    cdef void index_written(self) noexcept:
        cdef Py_ssize_t i, count = 0
        cdef int role
        for i in range(self.count):
            self.entries[i].gradient_moved = True
            for role in range(core.FO_WEIGHT, self.last_foreign_role + 1):
                if self.is_written(i, role):
                    self.spans[count] = span_of(&self.tensors[i].view, role,
                                                self.tensors[i].view.size)
                    count += 1
        self.span_count = merge_spans(self.spans, count)
        self.written_interleave = self.span_count < count

    cdef int check_overlaps(self) except -1:
        """Looks only at what has moved since it last passed."""
        cdef Py_ssize_t i
        cdef Entry *entry
        cdef list suspects = None
        if self.written_moved:
            self.index_written()
            if self.written_interleave:
                suspects = []
        for i in range(self.count):
            entry = &self.entries[i]
            if not entry.gradient_moved or self.tensors[i].settings == NULL:
                continue
            if entry.gradient_size and touches(
                    self.spans, self.span_count,
                    span_of(&self.tensors[i].view, core.FO_GRADIENT, entry.gradient_size)):
                suspects = suspects or []
                suspects.append(i)
            else:
                entry.gradient_moved = False
        if suspects is not None:
            refuse_overlap([self.region(i, role) for i in range(self.count)
                            for role in range(core.FO_WEIGHT, self.last_foreign_role + 1)
                            if self.is_written(i, role)],
                           [self.region(i, core.FO_GRADIENT) for i in suspects])
            for i in suspects:
                self.entries[i].gradient_moved = False
        self.written_moved = False
        return 0

    cdef core.fo_result run(self, Policy policy, double grad_scale) noexcept:
        cdef core.fo_step_options options = policy.c
        cdef core.fo_result result
        cdef Py_ssize_t i, size = 0
        options.grad_scale = grad_scale
        options.executor = policy.executor()
        for i in range(self.count):
            size += self.entries[i].gradient_size
        if size < ELEMENTS_TO_RELEASE_GIL:
            result = core.fo_step(self.tensors, self.count, &options)
        else:
            with nogil:
                result = core.fo_step(self.tensors, self.count, &options)
        self.has_norm = result.has_norm
        self.norm = result.norm if result.has_norm else NAN
        return result

    cdef int report(self, const core.fo_result *result, Policy policy) except -1:
        """Raises what the outcome calls for."""
        if result.outcome == core.FO_NO_MEMORY:
            raise MemoryError("no memory for the step's scratch space; nothing was updated")
        if result.outcome == core.FO_BAD_ROW:
            height = self.tensors[result.culprit].view.shape[0]
            raise self.refusal(IndexError, result.culprit, core.FO_GRADIENT,
                               f"has row id {result.bad_row} but its parameter has {height} rows")
        problem = "has elements that are NaN or infinite, or too large for the parameter's dtype"
        if result.outcome == core.FO_NONFINITE and policy.c.nonfinite != core.FO_SKIP:
            raise self.refusal(FloatingPointError, result.culprit, core.FO_GRADIENT, problem)
        if result.outcome == core.FO_DONE_EXCEPT_NONFINITE:
            raise FloatingPointError(
                f"{self.describe(result.culprit, core.FO_GRADIENT)} {problem}; all such elements "
                "kept their value and state, and the others were updated "
                "(nonfinite='skip' drops the whole step)")
        return 0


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
