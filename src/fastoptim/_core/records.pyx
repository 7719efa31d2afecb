"""What a front end gives the engine: a record for each parameter, and the step's options.

All of it is plain data. The Python layer has checked the ranges of the hyperparameters.
"""
cimport cython
from libc.math cimport INFINITY, NAN
from libc.stdint cimport uint64_t

from fastoptim._core cimport library as lib

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void *op)

cdef dict RULES = {lib.fo_rule_name(i).decode(): i for i in range(lib.fo_rule_count())}
cdef list OPTIONS = [lib.fo_rule_options(i).decode().split(", ") for i in RULES.values()]
cdef dict EXTENTS = {
    "element": lib.FO_PER_ELEMENT, "tensor": lib.FO_PER_TENSOR, "row": lib.FO_PER_ROW,
    "matrix_row": lib.FO_PER_MATRIX_ROW, "matrix_column": lib.FO_PER_MATRIX_COLUMN,
}
cdef dict NARROW_FORMATS = {"bfloat16": lib.FO_BFLOAT16, "int8": lib.FO_INT8_BLOCKS}

NONFINITE_MODES = ("raise", "skip", "propagate")
AVERAGE_KEY, CLOCK_KEY = "average", "average_until"


def needs_whole_tensors(rule):
    """Whether the rule sums over a tensor or its rows, and so cannot step a shard of it."""
    return lib.fo_rule_needs_whole_tensors(RULES[rule])


@cython.final
cdef class Settings:
    """The hyperparameters of some parameters, and the layout of their state.

    `slots` has, in the rule's order, None or an object with a `name`, an `extent` and a `format`.
    With a `count_key`, a parameter's number of updates is that entry of its state, and not its
    record's `count`. Unless `needs_count`, the entry may be absent, and counts as 1.
    """

    def __init__(self, rule, options, slots, double lr=0, double weight_decay=0,
                 bint decoupled=False, bint maximize=False, clip_value=None, ema=None,
                 bounds=(None, None), count_key=None, bint needs_count=True):
        self.c.rule = RULES[rule]
        names, slots = OPTIONS[self.c.rule], tuple(slots)
        if len(options) != len(names) or len(slots) > lib.FO_MAX_SLOTS:
            raise TypeError(f"{rule} takes {names}, and at most {lib.FO_MAX_SLOTS} slots")
        for k, name in enumerate(names):
            self.c.options[k] = options[name]
        slots += (None,) * (lib.FO_MAX_SLOTS - len(slots))
        self.keys = tuple([slot and slot.name for slot in slots])
        for k, slot in enumerate(slots):
            self.slots[k].extent = EXTENTS[slot.extent] if slot else UNUSED
            self.slots[k].format = NARROW_FORMATS.get(slot and slot.format, FULL_PRECISION)
            if self.slots[k].extent == lib.FO_PER_ELEMENT and k >= lib.FO_MAX_ELEMENT_SLOTS:
                raise TypeError(f"slot {k} cannot be per element")
        self.count_key, self.needs_count = count_key, needs_count
        self.has_average = ema is not None
        self.c.lr = lr
        self.c.weight_decay = weight_decay
        self.c.decoupled = decoupled
        self.c.maximize = maximize
        self.c.clip_value = INFINITY if clip_value is None else clip_value
        self.c.ema = ema or 0
        self.c.low = -INFINITY if bounds[0] is None else bounds[0]
        self.c.high = INFINITY if bounds[1] is None else bounds[1]

    cpdef Settings with_rate(self, double lr):
        cdef Settings copy = Settings.__new__(Settings)
        copy.c, copy.slots, copy.keys = self.c, self.slots, self.keys
        copy.count_key, copy.needs_count = self.count_key, self.needs_count
        copy.has_average = self.has_average
        copy.c.lr = lr
        return copy

    def with_coefficient(self, str name, value):
        """A copy with another `weight_decay`, `ema` or `betas`, or option if the rule has it."""
        cdef Settings copy = self.with_rate(self.c.lr)
        cdef list names = OPTIONS[self.c.rule]
        if name == "weight_decay":
            copy.c.weight_decay = value
        elif name == "ema":
            copy.c.ema = value
        elif name == "betas":
            copy.c.options[names.index("beta1")], copy.c.options[names.index("beta2")] = value
        elif name in names:
            copy.c.options[names.index(name)] = value
        return copy


@cython.final
cdef class StepOptions:
    """What applies to a step as a whole. `openmp` is (GOMP_parallel, omp_get_thread_num).

    `all_reduce(values)` sums a float64 array in place over the processes that share the model.
    """

    def __cinit__(self, clip_norm=None, nonfinite="raise", uint64_t seed=0, int threads=0,
                  openmp=None, all_reduce=None):
        self.c.clip_norm = clip_norm or 0
        self.c.nonfinite = NONFINITE_MODES.index(nonfinite)
        self.c.seed = seed
        if self.c.clip_norm or self.c.nonfinite != lib.FO_PROPAGATE:
            self.all_reduce = all_reduce
        self.threads = min(threads, lib.FO_MAX_THREADS)
        if openmp is not None:
            self.gomp_parallel, self.omp_get_thread_num = openmp

    cdef lib.fo_executor executor(self) noexcept:
        cdef lib.fo_executor pool = lib.fo_pool_executor()
        if self.threads > 0:
            pool.size = self.threads
        if self.gomp_parallel:
            return lib.fo_openmp_executor(self.gomp_parallel, self.omp_get_thread_num, pool.size)
        return pool


cdef class Record:
    """One parameter, with all that a step reads and writes for it.

    Attributes:
        name: What messages call it, or its position. A position is also its `rounding_key`.
        weight: An array or tensor of reals. None leaves the parameter out of the step.
        gradient: None if the parameter is idle in this step.
        state: A dict with the slots that `settings` names. With `ema` it has the "average", and,
            while that is behind the weights, "average_until": the value of `average_steps` at
            which it was last current, as an int or as an int64 vector with one for each row.
        arrays: None, or a dict with stand-ins for the slots, the average and a count that is an
            array. A step then writes these, and reads only the clock and an int count from `state`.
        waiting: None, or the `WaitingRows` of a table. Its `Rows` are then a dense gradient.
        count: The number of updates so far.
        average_steps: The number of steps that the average covers, with or without a gradient.
        last_ema: The `ema` of the steps that the average is behind by. NaN means the present one.
        rounding_key: Gives the parameter other random bits than the rest.
        replicas: How many processes hold a copy of it.
        has_new_state: Whether its state was made for this step, so that the storage is whole.
    """

    def __cinit__(self, name, weight, gradient, state, Settings settings):
        self.name, self.weight, self.gradient = name, weight, gradient
        self.state, self.settings, self.last_ema = state, settings, NAN
        if type(name) is int:
            self.rounding_key = name
            # Such a record lasts for one step. Thousands of them would set off full collections.
            PyObject_GC_UnTrack(<void *>self)
