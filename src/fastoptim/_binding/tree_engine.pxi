# The engine of the NumPy classes: fixed shapes, state of its own, and leaves read at each step.
# Needs settings.pxi, tree.pxi, arrays.pxi, table.pxi and engine.pxi.
cimport core
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, realloc

import numpy as np


@cython.final
cdef class TreeEngine(Engine):
    cdef readonly Tree tree
    cdef public int64_t step_count, skipped_steps
    cdef readonly bint in_averaged
    cdef core.fo_settings *settings  # by group
    cdef Py_ssize_t group_count
    cdef Py_ssize_t *groups  # by tensor
    cdef list slots, averages, row_until  # keep the arrays that the table points to alive
    cdef bint slots_bound

    def __cinit__(self, params):
        cdef Py_ssize_t i
        self.tree = Tree(params)
        self.last_shared_operand = core.FO_WEIGHT
        self.make_table(len(self.tree.names))
        self.slots = [None] * self.tensor_count
        self.averages = [None] * self.tensor_count
        self.row_until = [None] * self.tensor_count
        self.groups = <Py_ssize_t *>calloc(self.tensor_count + 1, sizeof(Py_ssize_t))
        if self.groups == NULL:
            raise MemoryError()
        self.make_room_for(0)
        leaves = self.read_parameters(params)
        for i in range(self.tensor_count):
            self.bind_weight(i, leaves[i])
        self.check_overlaps()

    def __dealloc__(self):
        free(self.groups)
        free(self.settings)

    cdef str name(self, Py_ssize_t i):
        return self.tree.names[i]

    cdef core.fo_tensor *tensor(self, Py_ssize_t i) except NULL:
        if not 0 <= i < self.tensor_count:
            raise IndexError(i)
        return &self.tensors[i]

    # Parameters

    cdef list read_parameters(self, params):
        cdef list leaves = self.tree.leaves(params, "parameter")
        cdef Py_ssize_t i
        for i in range(self.tensor_count):
            if not cnp.PyArray_CheckExact(leaves[i]):
                self.check_ndarray(i, core.FO_WEIGHT, leaves[i])
        return leaves

    cdef inline int bind_parameter(self, Py_ssize_t i, array) except -1:
        cdef ArrayInfo info
        cdef int built_for = self.tensors[i].view.arrays[core.FO_WEIGHT].format
        read_ndarray(<cnp.ndarray>array, &info)
        if info.format != built_for:
            raise self.refusal(TypeError, i, core.FO_WEIGHT,
                               f"has dtype {array.dtype} but the optimizer was built for "
                               f"{format_name(built_for)} (convert it back)")
        return self.bind_written(i, core.FO_WEIGHT, array, &info)

    cdef int bind_parameters(self, list leaves) except -1:
        cdef Py_ssize_t i
        for i in range(self.tensor_count):
            self.tensors[i].settings = NULL
            self.bind_parameter(i, leaves[i])
        return self.check_overlaps()

    def parameters(self, params):
        """The leaves, checked as a step checks them. Call it within `with engine:`."""
        cdef list leaves = self.read_parameters(params)
        self.bind_parameters(leaves)
        return leaves

    # State

    def bind_state(self, Py_ssize_t i, unsigned int group, key, slots, average):
        """Gives tensor i its group and its state, where uint16 holds bfloat16.

        The arrays are bound at the next step, whose settings say what each slot is.
        """
        cdef core.fo_tensor *tensor = self.tensor(i)
        cdef ArrayInfo info
        if self.slots[i] is not None:
            raise ValueError("the tensor has its state already")
        self.make_room_for(group)
        self.slots[i], self.averages[i] = tuple(slots), average
        self.slots_bound = False
        if average is not None:
            read_ndarray(average, &info)
            if info.format != core.fo_arithmetic_format(tensor.view.arrays[core.FO_WEIGHT].format):
                raise TypeError(f"the average cannot have dtype {average.dtype}")
            self.bind_written(i, core.FO_AVERAGE, average, &info)
        tensor.key = key
        self.groups[i] = group

    def progress(self, Py_ssize_t i):
        """Tensor i's updates, the steps of its average, and the step up to which that is current:
        one number, or one for each row."""
        cdef core.fo_tensor *tensor = self.tensor(i)
        until = tensor.average.until if self.row_until[i] is None else self.row_until[i]
        return tensor.updates, tensor.average.steps, until

    def set_progress(self, Py_ssize_t i, int64_t updates, int64_t average_steps, until):
        cdef core.fo_tensor *tensor = self.tensor(i)
        if isinstance(until, np.ndarray) and until.ndim:
            self.track_rows(i)
            self.row_until[i][...] = until
        else:
            tensor.average.until = until
            self.forget_rows(i)
        tensor.updates = updates
        tensor.average.steps = average_steps

    cdef int track_rows(self, Py_ssize_t i) except -1:
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef cnp.npy_intp row, height = tensor.view.shape[0] if tensor.view.ndim else 0
        self.row_until[i] = array = cnp.PyArray_EMPTY(1, &height, cnp.NPY_INT64, False)
        tensor.average.row_until = <int64_t *>cnp.PyArray_DATA(array)
        for row in range(height):
            tensor.average.row_until[row] = tensor.average.until
        return 0

    cdef int forget_rows(self, Py_ssize_t i) except -1:
        self.tensors[i].average.row_until = NULL
        self.row_until[i] = None
        return 0

    # Groups

    cdef int make_room_for(self, Py_ssize_t group) except -1:
        cdef void *grown
        if group >= self.group_count:
            grown = realloc(self.settings, (group + 1) * sizeof(core.fo_settings))
            if grown == NULL:
                raise MemoryError()
            self.settings = <core.fo_settings *>grown
            self.group_count = group + 1
        return 0

    cdef int load_settings(self, tuple settings, tuple rates) except -1:
        cdef Py_ssize_t group, i
        cdef Settings given
        for group in range(self.group_count):
            given = <Settings?>settings[group]
            self.settings[group] = given.c
            if rates is not None:
                self.settings[group].lr = rates[group]
        if not self.slots_bound:
            for i in range(self.tensor_count):
                self.bind_slots(i, settings[self.groups[i]], self.slots[i] or (), 0, core.FO_UINT16)
            self.slots_bound = True
        return 0

    # The step

    def step(self, params, grads, grad_scale, tuple settings not None, rates,
             StepOptions options not None):
        """`rates` has one rate for each group, or is a function of the step count that does."""
        cdef double scale = checked_scale(grad_scale)
        cdef int64_t step_count = self.step_count
        cdef Py_ssize_t i

        # All that may run Python code comes before the lock, which a signal handler may want.
        cdef bint scheduled = type(rates) is not tuple
        if scheduled:
            rates = rates(step_count)
        cdef list gradients = self.tree.leaves(grads, "gradient")
        for i in range(self.tensor_count):
            gradients[i] = self.convert_gradient(i, gradients[i])
        cdef list leaves = self.read_parameters(params)

        self.lock()
        try:
            if self.in_averaged:
                raise RuntimeError("cannot step inside `with opt.averaged():`; nothing was updated")
            if scheduled and self.step_count != step_count:
                raise in_use()
            self.load_settings(settings, rates)
            self.update(leaves, gradients, scale, options)
        finally:
            self.unlock()

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int update(self, list leaves, list gradients, double scale, StepOptions options) except -1:
        cdef Py_ssize_t i
        cdef core.fo_tensor *tensor
        cdef bint tracks_rows = False
        for i in range(self.tensor_count):
            tensor = &self.tensors[i]
            self.bind_parameter(i, leaves[i])
            if gradients[i] is None:
                tensor.settings = NULL
                continue
            tensor.settings = &self.settings[self.groups[i]]
            self.bind_gradient(i, gradients[i])
            if tensor.average.row_until:
                tracks_rows = True
            elif tensor.gradient.kind == core.FO_ROWS and tensor.view.arrays[core.FO_AVERAGE].data:
                self.track_rows(i)

        if not self.run(options, scale):
            self.skipped_steps += 1
            return 0
        self.step_count += 1
        for i in range(self.tensor_count if tracks_rows else 0):
            if self.tensors[i].settings != NULL and self.tensors[i].gradient.kind != core.FO_ROWS:
                self.forget_rows(i)  # The step has brought every row up to date.
        return 0

    def averaged(self, params, tuple settings not None):
        return Averaged(self, params, settings)  # defined in averaged.pxi
