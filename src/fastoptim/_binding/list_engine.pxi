# The engine of the torch adapter: tensors and their state are handed over, and checked, each step.
# Needs settings.pxi, table.pxi and engine.pxi.
cimport core
cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

cdef enum:  # the fields of a job
    SETTINGS, KEY, WEIGHT, GRADIENT, UPDATES, FIRST_SLOT


@cython.final
cdef class ListEngine(Engine):
    """Steps jobs of the form (settings, key, weight, gradient, updates, *slots).

    `updates` is the number so far: an int, or a 0-d float tensor that the step advances. `key`
    tells the weight's random bits from those of others.
    """

    cdef tuple jobs
    cdef object name_of
    cdef core.fo_reduced_slot *counters  # by tensor: where the caller keeps `updates`, if it does

    def __cinit__(self):
        self.last_shared_operand = core.FO_AVERAGE - 1
        self.make_table(0)

    def __dealloc__(self):
        free(self.counters)

    cdef str name(self, Py_ssize_t i):
        return self.name_of(self.jobs[i][KEY])

    cdef str slot_name(self, Py_ssize_t i, int slot):
        return self.jobs[i][SETTINGS].slots[slot].name

    def step(self, jobs, name_of, StepOptions options not None, grad_scale=1.0):
        """Returns False if the step was skipped. `name_of(key)` names a weight in messages."""
        cdef double scale = checked_scale(grad_scale)
        self.lock()
        try:
            self.jobs, self.name_of = tuple(jobs), name_of
            return self.update(scale, options)
        finally:
            self.jobs = self.name_of = None
            self.unlock()

    cdef bint update(self, double scale, StepOptions options) except -1:
        cdef Py_ssize_t i
        if len(self.jobs) != self.tensor_count or self.counters == NULL:
            free(self.counters)
            self.counters = <core.fo_reduced_slot *>calloc(len(self.jobs) + 1,
                                                           sizeof(core.fo_reduced_slot))
            self.make_table(len(self.jobs))
            if self.counters == NULL:
                raise MemoryError()
        cdef list gradients = [self.convert_gradient(i, self.jobs[i][GRADIENT])
                               for i in range(self.tensor_count)]
        for i in range(self.tensor_count):
            self.bind_job(i, self.jobs[i], gradients[i])
        if not self.run(options, scale):
            return False
        for i in range(self.tensor_count):
            store_count(self.counters[i], self.tensors[i].updates)
        return True

    cdef int bind_job(self, Py_ssize_t i, tuple job, gradient) except -1:
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef Settings settings = <Settings?>job[SETTINGS]
        cdef double updates
        self.bind_weight(i, job[WEIGHT])
        self.bind_slots(i, settings, job, FIRST_SLOT, core.FO_BFLOAT16)
        self.bind_gradient(i, gradient)
        if isinstance(job[UPDATES], (int, float)):
            self.counters[i].data = NULL
            updates = job[UPDATES]
        else:
            self.bind_scalar(i, core.FO_WEIGHT, job[UPDATES], &self.counters[i])
            updates = load_count(self.counters[i])
        if not 0 <= updates <= 2.0 ** 53:
            raise self.refusal(ValueError, i, core.FO_WEIGHT, f"has a step count of {updates}")
        tensor.updates = <int64_t>updates
        tensor.key = job[KEY]
        tensor.settings = &settings.c
        return 0


cdef inline double load_count(core.fo_reduced_slot counter) noexcept:
    if counter.format == core.FO_FLOAT64:
        return (<double *>counter.data)[0]
    return (<float *>counter.data)[0]


cdef inline void store_count(core.fo_reduced_slot counter, int64_t updates) noexcept:
    if counter.data and counter.format == core.FO_FLOAT64:
        (<double *>counter.data)[0] = updates
    elif counter.data:
        (<float *>counter.data)[0] = updates
