# One update of one NumPy array whose caller owns the state, for `fastoptim.kernels`.
from fastoptim._core cimport library as lib
cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t


@cython.final
@cython.internal
cdef class ArrayEngine(Engine):
    cdef Settings settings
    cdef lib.fo_settings with_rate

    def __cinit__(self):
        self.last_shared_operand = lib.FO_AVERAGE - 1
        self.make_table(1)

    cdef str name(self, Py_ssize_t i):
        return "p"

    cdef str slot_name(self, Py_ssize_t i, int slot):
        return self.settings.slots[slot].name

    cdef int update(self, StepOptions options, int64_t updates, double scale, p, g,
                    tuple slots) except -1:
        cdef Py_ssize_t slot
        g = self.convert_gradient(0, g)
        if not cnp.PyArray_CheckExact(p):
            self.check_ndarray(0, lib.FO_WEIGHT, p)
        for slot in range(min(len(slots), len(self.settings.slots))):
            if (self.settings.extents[slot] != UNUSED and slots[slot] is not None
                    and not cnp.PyArray_CheckExact(slots[slot])):
                self.check_ndarray(0, lib.FO_STATE + slot, slots[slot])
        self.bind_weight(0, p)
        if lib.fo_formats[self.tensors[0].view.arrays[lib.FO_WEIGHT].format].stochastic:
            raise self.refusal(TypeError, 0, lib.FO_WEIGHT,
                               f"has dtype {p.dtype} (bfloat16 weights need an optimizer class)")
        self.bind_slots(0, self.settings, slots, 0, -1)
        self.bind_gradient(0, g)
        self.tensors[0].updates = updates
        self.tensors[0].settings = &self.with_rate
        self.run(options, scale)
        return 0


# Making an engine takes longer than a small update.
cdef ArrayEngine spare_engine = ArrayEngine()


def update_array(Settings settings not None, StepOptions options not None, double lr,
                 int64_t updates, grad_scale, p, g, tuple slots not None):
    """`updates` is the number of earlier ones."""
    cdef double scale = checked_scale(grad_scale)
    if not 0 <= lr < INFINITY:
        raise ValueError(f"lr must be finite and at least 0, not {lr!r}")
    if not 0 <= updates <= 2LL ** 53:
        raise ValueError(f"step must be from 1 to 2**53, not {updates + 1}")
    if g is None:
        return
    cdef ArrayEngine engine = spare_engine if spare_engine.try_lock() else ArrayEngine()
    try:
        engine.settings, engine.with_rate = settings, settings.c
        engine.with_rate.lr = lr
        engine.update(options, updates, scale, p, g, slots)
    finally:
        engine.unlock()
