# The sum of the micro-batches that wait for a step. Nothing here runs Python code once it has begun
# to write, so an interrupt finds a micro-batch whole or not at all.
from fastoptim._core cimport library as lib
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

import numpy as np

cdef Settings ADD = Settings("sum", {"overwrite": False}, ())
cdef Settings OVERWRITE = Settings("sum", {"overwrite": True}, ())
cdef StepOptions UNCHECKED = StepOptions(None, "propagate")


cdef int sum_type(const lib.fo_tensor *tensor) noexcept:
    cdef int format = lib.fo_arithmetic_format(tensor.view.arrays[lib.FO_WEIGHT].format)
    return cnp.NPY_DOUBLE if format == lib.FO_FLOAT64 else cnp.NPY_FLOAT


cdef new_sum(const lib.fo_tensor *tensor):
    """An array with the weights' order of axes. The norm's last bits follow that order."""
    cdef const ptrdiff_t *strides = tensor.view.arrays[lib.FO_WEIGHT].strides
    shape = as_tuple(tensor.view.shape, tensor.view.ndim)
    dtype = cnp.PyArray_DescrFromType(sum_type(tensor))
    if strides == NULL:
        return np.empty(shape, dtype)
    order = sorted([(-abs(strides[axis]), axis) for axis in range(tensor.view.ndim)])
    axes = [axis for _, axis in order]
    array = np.empty([shape[axis] for axis in axes], dtype)
    return array.transpose([axes.index(axis) for axis in range(len(axes))])


@cython.final
@cython.internal
cdef class Accumulator(Engine):
    """Its weights are the dense sums, which it keeps from step to step. Rows are listed apart."""

    cdef tuple names
    cdef list buffers
    cdef list dense  # a buffer that holds a sum, or None
    cdef list rows  # a list of RowTerms with flat ids, or None

    def __cinit__(self, tuple names not None):
        self.names = names
        self.last_shared_operand = lib.FO_WEIGHT
        self.make_table(len(names))
        self.buffers = [None] * len(names)
        self.clear()

    cdef str name(self, Py_ssize_t i):
        return self.names[i]

    cdef int clear(self) except -1:
        self.dense, self.rows = [None] * self.tensor_count, [None] * self.tensor_count
        return 0

    cdef bint holds_any(self) noexcept:
        cdef Py_ssize_t i
        for i in range(self.tensor_count):
            if self.dense[i] is not None or self.rows[i] is not None:
                return True
        return False

    cdef int add(self, Table owner, list gradients) except -1:
        """Adds all of them or none. The owner has bound them, and so checked their shapes."""
        cdef Py_ssize_t i
        cdef list sparse = []
        try:
            for i in range(self.tensor_count):
                self.tensors[i].settings = NULL
                if type(gradients[i]) is RowTerms:
                    sparse.append((i, self.checked_rows(i, &owner.tensors[i], gradients[i])))
                elif gradients[i] is not None:
                    if self.buffers[i] is None:
                        self.buffers[i] = new_sum(&owner.tensors[i])
                    self.bind_weight(i, self.buffers[i])
                    self.tensors[i].settings = &OVERWRITE.c if self.dense[i] is None else &ADD.c
                    self.bind_gradient(i, gradients[i])
            self.run(UNCHECKED, 1)
        finally:
            self.factors = None
        for i in range(self.tensor_count):
            if self.tensors[i].settings != NULL:
                self.dense[i] = self.buffers[i]
        for i, rows in sparse:
            if self.rows[i] is None:
                self.rows[i] = []
            self.rows[i].append(rows)
        return 0

    cdef RowTerms checked_rows(self, Py_ssize_t i, const lib.fo_tensor *tensor,
                                   RowTerms rows):
        try:
            rows.flatten(&tensor.view)
        except IndexError as error:
            raise self.refusal(IndexError, i, lib.FO_GRADIENT, error) from None
        return rows

    cdef RowTerms joined_rows(self, Py_ssize_t i):
        return None if self.rows[i] is None else joined_rows(self.rows[i])

    cdef list take(self):
        """The sums, as gradients that last until the next `add`."""
        cdef list sums = self.dense
        cdef list sparse = [self.joined_rows(i) for i in range(self.tensor_count)]
        cdef RowTerms rows
        self.clear()
        for i, rows in enumerate(sparse):
            if sums[i] is None:
                sums[i] = rows
            elif rows is not None:
                rows.add_to(sums[i])
        return sums
