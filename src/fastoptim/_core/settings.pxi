# Immutable hyperparameters in the core's form. The Python layer has checked their ranges.
from fastoptim._core cimport library as lib
cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t, uintptr_t

cdef dict RULES_BY_NAME = {
    lib.fo_rule_name(i).decode(): (i, lib.fo_rule_options(i).decode().split(", "))
    for i in range(lib.fo_rule_count())
}
cdef dict EXTENTS = {
    "element": lib.FO_PER_ELEMENT, "tensor": lib.FO_PER_TENSOR, "row": lib.FO_PER_ROW,
    "matrix_row": lib.FO_PER_MATRIX_ROW, "matrix_column": lib.FO_PER_MATRIX_COLUMN,
}
NONFINITE_MODES = ("raise", "skip", "propagate")

cdef enum:
    UNUSED = -1  # in place of a slot's extent


@cython.final
cdef class Settings:
    """What one group of parameters is updated with.

    `slots` has, in the rule's order, None or an object with a `name`, an `extent` and a `format`.
    """

    cdef lib.fo_settings c
    cdef int extents[lib.FO_MAX_SLOTS]
    cdef bint follows_state_dtype[lib.FO_MAX_SLOTS]
    cdef readonly tuple slots

    def __cinit__(self, rule, options, slots, double lr=0, double weight_decay=0,
                  bint decoupled=False, bint maximize=False, clip_value=None, ema=None,
                  bounds=(None, None)):
        cdef int k
        self.c.rule, names = RULES_BY_NAME[rule]
        self.slots = tuple(slots)
        if len(options) != len(names) or len(self.slots) > lib.FO_MAX_SLOTS:
            raise TypeError(f"{rule} takes {names}, and at most {lib.FO_MAX_SLOTS} slots")
        for k in range(len(names)):
            self.c.options[k] = options[names[k]]
        for k in range(lib.FO_MAX_SLOTS):
            slot = self.slots[k] if k < len(self.slots) else None
            self.extents[k] = UNUSED if slot is None else EXTENTS[slot.extent]
            self.follows_state_dtype[k] = slot is not None and slot.format == "state"
            if self.extents[k] == lib.FO_PER_ELEMENT and k >= lib.FO_MAX_ELEMENT_SLOTS:
                raise TypeError(f"slot {k} cannot be per element")
        self.c.lr = lr
        self.c.weight_decay = weight_decay
        self.c.decoupled = decoupled
        self.c.maximize = maximize
        self.c.clip_value = INFINITY if clip_value is None else clip_value
        self.c.ema = ema or 0
        self.c.low = -INFINITY if bounds[0] is None else bounds[0]
        self.c.high = INFINITY if bounds[1] is None else bounds[1]


@cython.final
cdef class StepOptions:
    """What applies to a step as a whole. `openmp` is (GOMP_parallel, omp_get_thread_num).

    `all_reduce(values)` sums a float64 array in place over the processes that share the model.
    """

    cdef lib.fo_step_options c
    cdef object all_reduce
    cdef int threads
    cdef uintptr_t gomp_parallel, omp_get_thread_num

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
