"""The sums of micro-batches that wait for a step.

Nothing here runs Python code once it has begun to write, so an interrupt finds a micro-batch whole
or not at all.
"""
cimport cython

from fastoptim._core.engine cimport Engine
from fastoptim._core.gradients cimport RowTerms, joined_rows, readable_gradient
from fastoptim._core.records cimport Record, Settings, StepOptions

import numpy as np

from fastoptim._gradients import Rows

cdef Settings ADD = Settings("sum", {"overwrite": False}, ())
cdef Settings OVERWRITE = Settings("sum", {"overwrite": True}, ())
cdef StepOptions UNCHECKED = StepOptions(None, "propagate")


@cython.final
cdef class MicroBatches(Record):
    """One parameter's micro-batches. Rows are listed. Dense ones are added to a buffer, which is
    this record's `weight`, by a step of the rule "sum"."""

    def parts(self):
        """The dense sum, and the ids and values of the rows. Each may be None."""
        cdef RowTerms rows = None if self.rows is None else joined_rows(self.rows)
        dense = self.weight if self.has_dense else None
        return (dense, None, None) if rows is None else (dense, *rows.plain())

    def set_parts(self, parameter, dense, ids, values):
        self.rows = None if ids is None else [readable_gradient(Rows(ids, values, copy=False))]
        if dense is not None:
            self.buffer(parameter)[...] = dense
        self.has_dense = dense is not None

    cdef buffer(self, parameter):
        """It has the weights' order of axes, since the norm's last bits follow that order."""
        if self.weight is None:
            self.weight = np.empty_like(parameter.weight, parameter.precision, subok=False)
        return self.weight


@cython.final
cdef class Sums:
    """The `sum` of each of a container's records."""

    def __cinit__(self, list records not None):
        self.parameters, self.adder = records, Engine()
        self.sums = [<MicroBatches?>record.sum for record in records]

    @cython.boundscheck(False)
    cdef bint are_pending(self) noexcept:
        cdef Py_ssize_t i
        cdef MicroBatches own
        for i in range(len(self.sums)):
            own = <MicroBatches>self.sums[i]
            if own.has_dense or own.rows is not None:
                return True
        return False

    cdef int add(self, list gradients) except -1:
        """Adds all of the gradients, or none. The caller has checked them."""
        cdef Py_ssize_t i
        cdef MicroBatches own
        self.add_to_buffers([g if is_dense(g) else None for g in gradients])
        for i in range(len(gradients)):
            if type(gradients[i]) is RowTerms:
                own = <MicroBatches>self.sums[i]
                own.rows = own.rows or []
                own.rows.append(gradients[i])
        return 0

    cdef int add_to_buffers(self, list gradients) except -1:
        cdef Py_ssize_t i
        cdef MicroBatches own
        cdef bint added = False
        try:
            for i in range(len(gradients)):
                own = <MicroBatches>self.sums[i]
                own.gradient, own.settings = gradients[i], ADD if own.has_dense else OVERWRITE
                if own.gradient is not None:
                    own.buffer(self.parameters[i])
            self.adder.bind_all(self.sums)
            added = self.adder.run(UNCHECKED, 1, NULL, None)
        finally:
            self.adder.binder.release()
            for own in self.sums:
                own.has_dense |= added and own.gradient is not None
                own.gradient = None
        return 0

    cdef void drop(self) noexcept:
        cdef MicroBatches own
        for own in self.sums:
            own.has_dense, own.rows = False, None


@cython.final
cdef class LastBatch:
    """Completes the sums with a step's own gradients, and uses them up.

    `totals` are what the step reads: for each parameter all of its rows, or its buffer. The engine
    calls this object to fill the buffers, and only when the step can no longer fail for memory. So
    a step that does fail can be tried again.
    """

    def __cinit__(self, Sums owner not None, list gradients not None):
        cdef MicroBatches own
        self.owner, self.totals, self.rows, self.gradients = owner, [], [], []
        for parameter, own, gradient in zip(owner.parameters, owner.sums, gradients):
            frozen = parameter.frozen
            has_buffer = not frozen and (own.has_dense or is_dense(gradient))
            parts = (own.rows or []) + ([] if gradient is None or has_buffer else [gradient])
            rows = joined_rows(parts) if parts and not frozen else None
            self.totals.append(own.buffer(parameter) if has_buffer else rows)
            self.rows.append(rows if has_buffer else None)
            self.gradients.append(gradient if has_buffer else None)

    def __call__(self):
        cdef MicroBatches own
        if any(self.rows):
            self.owner.add_to_buffers(self.rows)
        for own, rows in zip(self.owner.sums, self.rows):
            own.rows = own.rows if rows is None else None
        self.owner.add_to_buffers(self.gradients)
        self.owner.drop()


cdef inline bint is_dense(gradient) noexcept:
    return gradient is not None and type(gradient) is not RowTerms
