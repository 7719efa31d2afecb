# The engine of the NumPy classes: fixed shapes, state of its own, and leaves read at each step.
from fastoptim._core cimport library as lib
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, realloc

import numpy as np

from fastoptim._types import Norms


@cython.final
cdef class TreeEngine(Engine):
    cdef readonly Tree tree
    cdef public int64_t step_count, skipped_steps
    cdef readonly bint in_averaged
    cdef lib.fo_settings *settings  # by group
    cdef Py_ssize_t group_count
    cdef Py_ssize_t *groups  # by tensor
    cdef list frozen  # by group
    cdef list slots, averages, row_until  # keep the arrays that the table points to alive
    cdef tuple bound_settings  # those that the slots were last bound for
    cdef Node gradient_root  # the tree, less the frozen parameters
    cdef set complex_indices  # None without any
    cdef Accumulator accumulator  # None until it is needed
    cdef bint replaced

    def __cinit__(self, params):
        cdef Py_ssize_t i
        self.tree = Tree(params)
        self.last_shared_operand = lib.FO_WEIGHT
        self.make_table(len(self.tree.names))
        self.slots = [None] * self.tensor_count
        self.averages = [None] * self.tensor_count
        self.row_until = [None] * self.tensor_count
        self.groups = <Py_ssize_t *>calloc(self.tensor_count + 1, sizeof(Py_ssize_t))
        if self.groups == NULL:
            raise MemoryError()
        self.make_room_for(0)
        self.gradient_root = self.tree.root
        leaves = self.tree.leaves(params, "parameter")
        self.complex_indices = {i for i in range(len(leaves))
                                if is_complex_parameter(leaves[i])} or None
        leaves = self.read_parameters(params)
        for i in range(self.tensor_count):
            self.bind_weight(i, leaves[i])
        self.check_overlaps()

    def __dealloc__(self):
        free(self.groups)
        free(self.settings)

    cdef str name(self, Py_ssize_t i):
        return self.tree.names[i]

    cdef lib.fo_tensor *tensor(self, Py_ssize_t i) except NULL:
        if not 0 <= i < self.tensor_count:
            raise IndexError(i)
        return &self.tensors[i]

    def __enter__(self):
        self.lock_unless_replaced()

    cdef inline int lock_unless_replaced(self) except -1:
        self.lock()
        if self.replaced:
            self.unlock()
            raise RuntimeError("the optimizer's params or groups were assigned after this call "
                               "began; nothing was updated")
        return 0

    def replace(self, TreeEngine earlier not None):
        """Takes over the counts of another engine, which then refuses every call."""
        self.step_count, self.skipped_steps = earlier.step_count, earlier.skipped_steps
        self.norm, self.has_norm = earlier.norm, earlier.has_norm
        earlier.replaced = True

    # Parameters

    cdef as_reals(self, Py_ssize_t i, array):
        paired = i in (self.complex_indices or ()) and is_complex_parameter(array)
        return as_pairs(array) if paired else array

    cdef list read_parameters(self, params):
        cdef list leaves = self.tree.leaves(params, "parameter")
        cdef Py_ssize_t i
        for i in range(self.tensor_count):
            if not cnp.PyArray_CheckExact(leaves[i]):
                self.check_ndarray(i, lib.FO_WEIGHT, leaves[i])
        if self.complex_indices is not None:
            for i in self.complex_indices:
                if not is_complex_parameter(leaves[i]):
                    raise self.refusal(TypeError, i, lib.FO_WEIGHT,
                                       f"has dtype {leaves[i].dtype} but was complex")
                leaves[i] = as_pairs(leaves[i])
        return leaves

    cdef inline int bind_parameter(self, Py_ssize_t i, array) except -1:
        cdef ArrayInfo info
        cdef int built_for = self.tensors[i].view.arrays[lib.FO_WEIGHT].format
        read_ndarray(<cnp.ndarray>array, &info)
        if info.format != built_for:
            raise self.refusal(TypeError, i, lib.FO_WEIGHT,
                               f"has dtype {array.dtype} but the optimizer was built for "
                               f"{format_name(built_for)} (convert it back)")
        return self.bind_written(i, lib.FO_WEIGHT, array, &info)

    cdef int bind_parameters(self, list leaves) except -1:
        cdef Py_ssize_t i
        for i in range(self.tensor_count):
            self.tensors[i].settings = NULL
            self.bind_parameter(i, leaves[i])
        return self.check_overlaps()

    def parameters(self, params):
        """The leaves as reals, checked as a step checks them. Call it within `with engine:`."""
        cdef list leaves = self.read_parameters(params)
        self.bind_parameters(leaves)
        return leaves

    # State

    def bind_state(self, Py_ssize_t i, key, slots, average):
        """Gives tensor i its state, where uint16 holds bfloat16.

        The arrays are bound at the next step, whose settings say what each slot is.
        """
        cdef lib.fo_tensor *tensor = self.tensor(i)
        cdef ArrayInfo info
        if self.slots[i] is not None:
            raise ValueError("the tensor has its state already")
        self.slots[i], self.averages[i] = tuple(slots), average
        self.bound_settings = None
        if average is not None:
            read_ndarray(average, &info)
            if info.format != lib.fo_arithmetic_format(tensor.view.arrays[lib.FO_WEIGHT].format):
                raise TypeError(f"the average cannot have dtype {average.dtype}")
            self.bind_written(i, lib.FO_AVERAGE, average, &info)
        tensor.key = key

    def progress(self, Py_ssize_t i):
        """Tensor i's updates, the steps of its average, and the step up to which that is current:
        one number, or one for each row."""
        cdef lib.fo_tensor *tensor = self.tensor(i)
        until = tensor.average.until if self.row_until[i] is None else self.row_until[i]
        return tensor.updates, tensor.average.steps, until

    def set_progress(self, Py_ssize_t i, int64_t updates, int64_t average_steps, until):
        cdef lib.fo_tensor *tensor = self.tensor(i)
        if isinstance(until, np.ndarray) and until.ndim:
            self.track_rows(i)
            self.row_until[i][...] = until
        else:
            tensor.average.until = until
            self.forget_rows(i)
        tensor.updates = updates
        tensor.average.steps = average_steps

    cdef int track_rows(self, Py_ssize_t i) except -1:
        cdef lib.fo_tensor *tensor = &self.tensors[i]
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

    def set_groups(self, list groups not None, list frozen not None, list replicas not None):
        """Takes each tensor's group, and each group's flag and number of replicas."""
        cdef Py_ssize_t i
        cdef unsigned int group
        for i in range(self.tensor_count):
            group = groups[i]
            self.make_room_for(group)
            self.groups[i] = group
            self.tensors[i].replicas = replicas[group]
        self.frozen = frozen
        self.gradient_root = self.tree.ignoring([frozen[group] for group in groups])
        self.bound_settings = None

    cdef int make_room_for(self, Py_ssize_t group) except -1:
        cdef void *grown
        if group >= self.group_count:
            grown = realloc(self.settings, (group + 1) * sizeof(lib.fo_settings))
            if grown == NULL:
                raise MemoryError()
            self.settings = <lib.fo_settings *>grown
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
        if settings is not self.bound_settings:
            self.bound_settings = None
            for i in range(self.tensor_count):
                if self.slots[i] is not None:
                    self.bind_slots(i, settings[self.groups[i]], self.slots[i], 0, lib.FO_UINT16)
            self.bound_settings = settings
        return 0

    # The step

    cdef list read_gradients(self, grads, bint to_keep):
        """May run any Python code. `to_keep` copies what the accumulator would hold on to."""
        cdef list gradients = []
        cdef Py_ssize_t i
        collect(self.gradient_root, grads, "gradient", gradients)
        if self.complex_indices is not None:
            for i in self.complex_indices:
                if gradients[i] is not None:
                    gradients[i] = self.paired(i, gradients[i])
        for i in range(self.tensor_count):
            gradients[i] = self.convert_gradient(i, gradients[i])
            if to_keep and type(gradients[i]) is RowTerms:
                gradients[i] = (<RowTerms>gradients[i]).copied(sum_type(&self.tensors[i]))
        return gradients

    cdef paired(self, Py_ssize_t i, gradient):
        cdef const lib.fo_view *view = &self.tensors[i].view
        try:
            return gradient_as_pairs(gradient, as_tuple(view.shape, view.ndim - 1))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise self.refusal(kind, i, lib.FO_GRADIENT, error) from None

    def step(self, params, grads, grad_scale, report, tuple settings not None, rates,
             StepOptions options not None):
        """`rates` has one rate for each group, or is a function of the step count that does."""
        cdef size_t reductions = self.reductions
        try:
            return self.take_step(params, grads, grad_scale, report, settings, rates, options)
        except Exception:
            # The other processes have added this step's gradients to their sums, and drop them.
            if options.all_reduce is not None and self.try_lock():
                self.accumulator = None
                self.unlock()
            self.share_refusal(options, reductions)
            raise

    cdef inline take_step(self, params, grads, grad_scale, report, tuple settings, rates,
                          StepOptions options):
        cdef double scale = checked_scale(grad_scale)
        cdef int64_t step_count = self.step_count
        cdef bint pending = self.has_sums(), reporting = report

        # All that may run Python code comes before the lock, which a signal handler may want.
        cdef bint scheduled = type(rates) is not tuple
        if scheduled:
            rates = rates(step_count)
        cdef list gradients = ([None] * self.tensor_count if pending and grads is None
                               else self.read_gradients(grads, pending))
        cdef list leaves = self.read_parameters(params)

        self.lock_unless_replaced()
        try:
            if self.in_averaged:
                raise RuntimeError("cannot step inside `with opt.averaged():`; nothing was updated")
            if (scheduled and self.step_count != step_count) or self.has_sums() != pending:
                raise in_use()
            self.load_settings(settings, rates)
            if pending:
                self.add(leaves, gradients)
                gradients = self.accumulator.take()
            if reporting:
                return self.update_and_report(leaves, gradients, scale, options)
            self.update(leaves, gradients, scale, options)
        finally:
            self.unlock()

    cdef dict update_and_report(self, list leaves, list gradients, double scale,
                                StepOptions options):
        cdef Py_ssize_t i
        cdef int64_t step_count = self.step_count
        cdef lib.fo_report *reports = <lib.fo_report *>calloc(self.tensor_count + 1,
                                                                sizeof(lib.fo_report))
        if reports == NULL:
            raise MemoryError()
        self.reports = reports
        try:
            self.update(leaves, gradients, scale, options)
            return {
                self.tree.names[i]: tuple.__new__(
                    Norms, (reports[i].gradient, reports[i].update, reports[i].weight))
                for i in range(self.tensor_count)
                if gradients[i] is not None and self.step_count != step_count
            }
        finally:
            self.reports = NULL
            free(reports)

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int update(self, list leaves, list gradients, double scale, StepOptions options) except -1:
        cdef Py_ssize_t i
        cdef lib.fo_tensor *tensor
        cdef bint tracks_rows = False, has_idle_average = False
        for i in range(self.tensor_count):
            tensor = &self.tensors[i]
            self.bind_parameter(i, leaves[i])
            if gradients[i] is None:
                tensor.settings = NULL
                has_idle_average |= tensor.view.arrays[lib.FO_AVERAGE].data != NULL
                continue
            self.bind_with_settings(i, gradients[i])
            if tensor.average.row_until:
                tracks_rows = True
            elif tensor.gradient.kind == lib.FO_ROWS and tensor.view.arrays[lib.FO_AVERAGE].data:
                self.track_rows(i)

        if not self.run(options, scale):
            self.skipped_steps += 1
            return 0
        self.step_count += 1
        for i in range(self.tensor_count if tracks_rows else 0):
            if self.tensors[i].settings != NULL and self.tensors[i].gradient.kind != lib.FO_ROWS:
                self.forget_rows(i)  # The step has brought every row up to date.
        if has_idle_average:
            self.advance_idle_averages()
        return 0

    cdef int advance_idle_averages(self) except -1:
        """The user may edit a parameter that has no gradient, so its average cannot wait. That of
        a frozen one or a table of rows does, since the step must not cost their size."""
        cdef Py_ssize_t i
        cdef lib.fo_tensor *tensor
        for i in range(self.tensor_count):
            tensor = &self.tensors[i]
            if (tensor.settings == NULL and tensor.view.arrays[lib.FO_AVERAGE].data
                    and not tensor.average.row_until and not self.frozen[self.groups[i]]):
                self.catch_up_average(i)  # Without memory it waits too.
        return 0

    cdef bint catch_up_average(self, Py_ssize_t i) except -1:
        cdef lib.fo_tensor *tensor = &self.tensors[i]
        cdef bint done
        tensor.settings = &self.settings[self.groups[i]]
        if tensor.view.size < ELEMENTS_TO_RELEASE_GIL:
            done = lib.fo_catch_up_average(tensor)
        else:
            with nogil:
                done = lib.fo_catch_up_average(tensor)
        tensor.settings = NULL
        if done:
            self.forget_rows(i)
        return done

    def catch_up_averages(self, params, tuple settings not None, indices):
        """Takes the steps that these averages have put off. Call it within `with engine:`."""
        self.parameters(params)
        self.load_settings(settings, None)
        for i in indices:
            if self.tensor(i).view.arrays[lib.FO_AVERAGE].data and not self.catch_up_average(i):
                raise MemoryError()

    cdef inline int bind_with_settings(self, Py_ssize_t i, gradient) except -1:
        if self.slots[i] is None:
            raise self.refusal(ValueError, i, lib.FO_WEIGHT, "has no state")
        self.tensors[i].settings = &self.settings[self.groups[i]]
        return self.bind_gradient(i, gradient)

    # Micro-batches

    def accumulate(self, params, grads, tuple settings not None):
        cdef list gradients = self.read_gradients(grads, True)
        cdef list leaves = self.read_parameters(params)
        self.lock_unless_replaced()
        try:
            self.load_settings(settings, None)
            self.add(leaves, gradients)
        finally:
            self.unlock()

    cdef int add(self, list leaves, list gradients) except -1:
        """Refuses now what the step would refuse later."""
        cdef const char *problem
        cdef Py_ssize_t i
        self.bind_parameters(leaves)
        for i in range(self.tensor_count):
            if gradients[i] is not None:
                self.bind_with_settings(i, gradients[i])
                problem = lib.fo_why_unfit(&self.tensors[i])
                if problem:
                    raise self.refusal(ValueError, i, lib.FO_WEIGHT, problem.decode())
        self.check_overlaps()
        self.factors = None
        self.sums().add(self, gradients)
        return 0

    cdef inline bint has_sums(self) noexcept:
        return self.accumulator is not None and self.accumulator.holds_any()

    cdef Accumulator sums(self):
        if self.accumulator is None:
            self.accumulator = Accumulator(self.tree.names)
        return self.accumulator

    def accumulated(self, Py_ssize_t i):
        """Tensor i's pending dense sum, row ids and rows. Each may be None."""
        if self.accumulator is None:
            return None, None, None
        cdef RowTerms rows = self.accumulator.joined_rows(i)
        dense = self.accumulator.dense[i]
        return (dense, None, None) if rows is None else (dense, *rows.plain())

    def set_accumulated(self, Py_ssize_t i, dense, ids, values):
        """Takes what `accumulated` gives. It may keep the arrays."""
        if dense is None and ids is None and self.accumulator is None:
            return
        cdef Accumulator sums = self.sums()
        sums.rows[i] = None if ids is None else [readable_gradient(Rows(ids, values, copy=False))]
        if dense is not None:
            buffer = new_sum(self.tensor(i))
            if buffer.strides != dense.strides:
                buffer[...] = dense
                dense = buffer
            sums.buffers[i] = dense
        sums.dense[i] = dense

    def averaged(self, params, tuple settings not None):
        return Averaged(self, params, settings)  # defined in averaged.pxi
