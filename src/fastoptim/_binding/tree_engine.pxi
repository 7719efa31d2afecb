# The engine of the NumPy classes: fixed shapes, state of its own, and leaves read at each step.
cimport core
cimport cython
cimport numpy as cnp
from libc.math cimport NAN, isnan
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, realloc

import numpy as np


@cython.final
cdef class TreeEngine(Engine):
    cdef readonly Tree tree
    cdef public int64_t step_count, skipped_steps
    cdef public bint paused
    cdef core.fo_settings *settings  # by group
    cdef Py_ssize_t group_count
    cdef Py_ssize_t *groups  # by tensor
    cdef list state  # keeps the arrays that the table points to alive
    cdef list averaged_until

    def __cinit__(self, params, str noun not None="gradient"):
        cdef Py_ssize_t i
        cdef Source source
        self.tree = Tree(params)
        self.noun = noun
        self.last_foreign_role = core.FO_WEIGHT
        self.make_table(len(self.tree.names))
        self.state = [None] * self.count
        self.averaged_until = [None] * self.count
        self.groups = <Py_ssize_t *>calloc(self.count + 1, sizeof(Py_ssize_t))
        self.settings = <core.fo_settings *>calloc(1, sizeof(core.fo_settings))
        if self.groups == NULL or self.settings == NULL:
            raise MemoryError()
        self.group_count = 1
        leaves = self.read_parameters(params)
        for i in range(self.count):
            read_ndarray(leaves[i], &source)
            self.check_weight_format(i, leaves[i], &source)
            self.set_shape(i, &source)
            self.bind_written(i, core.FO_WEIGHT, leaves[i], &source)
            self.tensors[i].running = NAN
        self.check_overlaps()

    def __dealloc__(self):
        free(self.groups)
        free(self.settings)

    cdef str name(self, Py_ssize_t i):
        return self.tree.names[i]

    cdef core.fo_tensor *tensor(self, Py_ssize_t i) except NULL:
        if not 0 <= i < self.count:
            raise IndexError(i)
        return &self.tensors[i]

    cdef list read_parameters(self, params):
        cdef list leaves = self.tree.leaves(params, "parameter")
        cdef Py_ssize_t i
        for i in range(self.count):
            if not cnp.PyArray_CheckExact(leaves[i]):
                self.check_kind(i, core.FO_WEIGHT, leaves[i])
        return leaves

    cdef inline int bind_parameter(self, Py_ssize_t i, array) except -1:
        cdef Source source
        cdef int built_for = self.tensors[i].view.arrays[core.FO_WEIGHT].format
        read_ndarray(<cnp.ndarray>array, &source)
        if source.format != built_for:
            raise self.refusal(TypeError, i, core.FO_WEIGHT,
                               f"has dtype {array.dtype} but the optimizer was built for "
                               f"{FORMAT_NAMES[built_for]} (convert it back)")
        return self.bind_written(i, core.FO_WEIGHT, array, &source)

    def parameters(self, params):
        """The leaves, checked as a step checks them. Call it within `with engine:`."""
        cdef list leaves = self.read_parameters(params)
        cdef Py_ssize_t i
        for i in range(self.count):
            self.tensors[i].settings = NULL
            self.bind_parameter(i, leaves[i])
        self.check_overlaps()
        return leaves

    def adopt(self, Py_ssize_t i, unsigned int group, key, slots, average):
        """Gives tensor i its group and its state, where uint16 holds bfloat16."""
        cdef core.fo_tensor *tensor = self.tensor(i)
        cdef int role, full = arithmetic_format(tensor.view.arrays[core.FO_WEIGHT].format)
        cdef Source source
        cdef list arrays = [*slots, *[None] * (core.FO_MAX_SLOTS - len(slots)), average]
        self.make_room_for(group)
        if self.state[i] is not None:
            raise ValueError("the tensor has its state already")
        self.state[i] = arrays
        for role in range(core.FO_STATE, core.FO_ROLES):
            array = arrays[role - core.FO_STATE]
            if array is not None:
                read_ndarray(array, &source)
                if role != core.FO_AVERAGE and arrays[0].dtype == array.dtype == np.uint16:
                    source.format = core.FO_BFLOAT16
                elif source.format != full:
                    raise TypeError(f"state cannot have dtype {array.dtype}")
                self.bind_written(i, role, array, &source)
        tensor.key = key
        self.groups[i] = group

    cdef int make_room_for(self, Py_ssize_t group) except -1:
        cdef void *grown
        if group >= self.group_count:
            grown = realloc(self.settings, (group + 1) * sizeof(core.fo_settings))
            if grown == NULL:
                raise MemoryError()
            self.settings = <core.fo_settings *>grown
            self.group_count = group + 1
        return 0

    def progress(self, Py_ssize_t i):
        """Tensor i's update count, running scalar, and how current each row's average is."""
        cdef core.fo_tensor *tensor = self.tensor(i)
        return (tensor.count, None if isnan(tensor.running) else tensor.running,
                self.averaged_until[i])

    def set_progress(self, Py_ssize_t i, int64_t count, running, averaged_until):
        cdef core.fo_tensor *tensor = self.tensor(i)
        tensor.count = count
        tensor.running = NAN if running is None else running
        self.track_rows(i, averaged_until)

    cdef int track_rows(self, Py_ssize_t i, counts) except -1:
        cdef core.fo_tensor *tensor = &self.tensors[i]
        tensor.averaged_until = NULL
        self.averaged_until[i] = None
        if counts is not None and tensor.view.ndim:
            self.averaged_until[i] = array = np.full(tensor.view.shape[0], counts, np.int64)
            tensor.averaged_until = <int64_t *>cnp.PyArray_DATA(array)
        return 0

    def step(self, params, grads, grad_scale, tuple settings not None, rates,
             Policy policy not None):
        """`rates` has one rate for each group, or is a function of the step count that does."""
        cdef double scale = checked_scale(grad_scale)
        self.take_turn()
        try:
            if self.paused:
                raise RuntimeError("cannot step inside `with opt.averaged():`; nothing was updated")
            self.load_settings(settings, rates if type(rates) is tuple else rates(self.step_count))
            self.update(self.tree.leaves(grads, self.noun), params, scale, policy)
        finally:
            self.end_turn()

    cdef int load_settings(self, tuple settings, tuple rates) except -1:
        cdef Py_ssize_t group
        cdef Settings given
        for group in range(self.group_count):
            given = <Settings?>settings[group]
            self.settings[group] = given.c
            self.settings[group].lr = rates[group]
        return 0

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int update(self, list gradients, params, double scale, Policy policy) except -1:
        cdef Py_ssize_t i
        cdef core.fo_tensor *tensor
        cdef bint tracks_rows = False
        self.ready_gradients(gradients)
        cdef list leaves = self.read_parameters(params)

        # Conversions, which may run the user's code and change any array, are behind us.
        for i in range(self.count):
            tensor = &self.tensors[i]
            self.bind_parameter(i, leaves[i])
            if gradients[i] is None:
                tensor.settings = NULL
                continue
            tensor.settings = &self.settings[self.groups[i]]
            self.bind_gradient(i, gradients[i])
            if tensor.averaged_until != NULL:
                tracks_rows = True
            elif tensor.row_ids != NULL and tensor.view.arrays[core.FO_AVERAGE].data != NULL:
                self.track_rows(i, tensor.count)
        self.check_overlaps()

        cdef core.fo_result result = self.run(policy, scale)
        if result.outcome <= core.FO_DONE_EXCEPT_NONFINITE:
            self.step_count += 1
            for i in range(self.count if tracks_rows else 0):
                if self.tensors[i].settings != NULL and self.tensors[i].row_ids == NULL:
                    self.track_rows(i, None)  # A dense step has brought every row up to date.
        elif result.outcome == core.FO_NONFINITE and policy.c.nonfinite == core.FO_SKIP:
            self.skipped_steps += 1
        return 0 if result.outcome == core.FO_DONE else self.report(&result, policy)
