# The engine for callers who own the state: everything is handed over, and checked, at each step.
cimport core
cimport cython
from libc.math cimport NAN
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

cdef enum:  # the fields of a job
    SETTINGS, KEY, WEIGHT, GRADIENT, COUNT, RUNNING, FIRST_SLOT


cdef double load_scalar(Scalar scalar) noexcept:
    cdef float narrow
    cdef double wide
    if scalar.format == core.FO_FLOAT32:
        memcpy(&narrow, scalar.data, 4)
        return narrow
    memcpy(&wide, scalar.data, 8)
    return wide


cdef void store_scalar(Scalar scalar, double wide) noexcept:
    cdef float narrow = <float>wide
    if scalar.format == core.FO_FLOAT32:
        memcpy(scalar.data, &narrow, 4)
    elif scalar.format == core.FO_FLOAT64:
        memcpy(scalar.data, &wide, 8)


@cython.final
cdef class ListEngine(Engine):
    """Steps jobs of the form (settings, key, weight, gradient, count, running, *slots).

    `count` is the number of updates so far, and `running` is the rule's running scalar or None.
    Either may be a 0-d float array, which the step then advances. `key` tells the weight's random
    bits from those of others. Arrays are NumPy's, or tensors if `tensors` is set.
    """

    cdef tuple jobs
    cdef object name_of
    cdef bint takes_tensors
    cdef readonly bint wrote  # whether the last step changed anything, even if it then raised

    def __cinit__(self, bint tensors=False):
        self.noun = "gradient"
        self.last_foreign_role = core.FO_STATE + core.FO_MAX_SLOTS - 1
        self.takes_tensors = tensors
        self.make_table(0)

    cdef str name(self, Py_ssize_t i):
        return self.name_of(self.jobs[i][KEY])

    cdef str slot_name(self, Py_ssize_t i, int slot):
        return self.jobs[i][SETTINGS].slots[slot]

    def step(self, jobs, name_of, Policy policy not None, grad_scale=1.0):
        """`name_of(key)` names a weight in messages."""
        self.wrote = False
        cdef double scale = checked_scale(grad_scale)
        self.take_turn()
        try:
            self.jobs, self.name_of = tuple(jobs), name_of
            self.update(scale, policy)
        finally:
            self.jobs = self.name_of = None
            self.end_turn()

    cdef int update(self, double scale, Policy policy) except -1:
        cdef Py_ssize_t i
        cdef tuple job
        if len(self.jobs) != self.count:
            self.make_table(len(self.jobs))
        cdef list gradients = [job[GRADIENT] for job in self.jobs]
        self.ready_gradients(gradients)
        for i in range(0 if self.takes_tensors else self.count):
            job = self.jobs[i]
            self.check_kind(i, core.FO_WEIGHT, job[WEIGHT])
            for slot, array in enumerate(job[FIRST_SLOT:]):
                if array is not None:
                    self.check_kind(i, core.FO_STATE + slot, array)
        for i in range(self.count):
            self.bind_job(i, self.jobs[i], gradients[i])
        self.check_overlaps()

        cdef core.fo_result result = self.run(policy, scale)
        self.wrote = result.outcome <= core.FO_DONE_EXCEPT_NONFINITE
        for i in range(self.count if self.wrote else 0):
            store_scalar(self.entries[i].count, self.tensors[i].count)
            store_scalar(self.entries[i].running, self.tensors[i].running)
        return self.report(&result, policy)

    cdef double read_scalar(self, Py_ssize_t i, value, Scalar *home) except? -1:
        cdef Source source
        cdef int d
        home.format = NO_FORMAT
        if value is None or isinstance(value, (int, float)):
            return NAN if value is None else value
        self.read(i, core.FO_WEIGHT, value, &source)
        cdef bint usable = (source.format <= core.FO_FLOAT64 and source.writable
                            and not source.swapped)
        for d in range(source.ndim):
            usable &= source.shape[d] == 1
        if not usable:
            raise self.refusal(TypeError, i, core.FO_WEIGHT,
                               "has a step count or scalar state that is not one float")
        if home.data != source.data:
            address = <uintptr_t>source.data
            self.check_tensor(i, core.FO_WEIGHT, value, Span(address, address + source.itemsize))
        home[0] = Scalar(source.data, source.format)
        return load_scalar(home[0])

    cdef int bind_job(self, Py_ssize_t i, tuple job, gradient) except -1:
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef Settings settings = <Settings?>job[SETTINGS]
        cdef Source source
        cdef double count
        cdef int slot
        self.read(i, core.FO_WEIGHT, job[WEIGHT], &source)
        self.check_weight_format(i, job[WEIGHT], &source)
        if self.entries[i].dims == NULL or not self.has_shape(i, &source):
            self.set_shape(i, &source)
        self.bind_written(i, core.FO_WEIGHT, job[WEIGHT], &source)
        for slot in range(core.FO_MAX_SLOTS):
            if slot < len(settings.slots) and settings.slots[slot] is not None:
                self.bind_slot(i, core.FO_STATE + slot, job[FIRST_SLOT + slot])
            elif tensor.view.arrays[core.FO_STATE + slot].data != NULL:
                tensor.view.arrays[core.FO_STATE + slot] = core.fo_array(NULL, NULL, 0, 0, False)
                self.written_moved = True
        self.bind_gradient(i, gradient)

        count = self.read_scalar(i, job[COUNT], &self.entries[i].count)
        if not 0 <= count <= 2.0 ** 53:
            raise self.refusal(ValueError, i, core.FO_WEIGHT, f"has a step count of {count}")
        tensor.count = <int64_t>count
        tensor.running = self.read_scalar(i, job[RUNNING], &self.entries[i].running)
        tensor.key = job[KEY]
        tensor.settings = &settings.c
        return 0

    cdef int bind_slot(self, Py_ssize_t i, int role, array) except -1:
        cdef const core.fo_array *bound = self.tensors[i].view.arrays
        cdef int wanted = arithmetic_format(bound[core.FO_WEIGHT].format)
        cdef Source source
        if array is None:
            raise self.refusal(TypeError, i, role, "is needed with these options but is missing")
        self.read(i, role, array, &source)
        # The first slot decides whether the state is narrow.
        if role != core.FO_STATE:
            if bound[core.FO_STATE].data != NULL:
                wanted = bound[core.FO_STATE].format
        elif source.format == core.FO_BFLOAT16 and self.takes_tensors:
            wanted = source.format
        if source.format != wanted:
            raise self.refusal(TypeError, i, role,
                               f"has dtype {array.dtype} but must have {FORMAT_NAMES[wanted]}")
        return self.bind_written(i, role, array, &source)
