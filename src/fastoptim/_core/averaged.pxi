# The block in which the parameters hold their averages. Entry and exit run no Python code while
# they write, so an interrupt finds all of the weights or all of the averages.
from fastoptim._core cimport library as lib
cimport cython
cimport numpy as cnp
from libc.float cimport DBL_MAX, FLT_MAX

import numpy as np


cdef int clamp(array, const lib.fo_settings *settings) except -1:
    plain = np.asarray(array)
    cdef double largest = DBL_MAX if plain.itemsize == 8 else FLT_MAX
    if settings.low > -largest:
        np.maximum(plain, plain.dtype.type(settings.low), out=plain)
    if settings.high < largest:
        np.minimum(plain, plain.dtype.type(settings.high), out=plain)
    return 0


@cython.final
@cython.internal
cdef class Averaged:
    cdef TreeEngine engine
    cdef object params
    cdef tuple settings
    cdef list arrays  # the parameters on entry; None outside the block
    cdef dict weights  # a copy of each that has an average, by index

    def __cinit__(self, TreeEngine engine not None, params, tuple settings not None):
        self.engine, self.params, self.settings = engine, params, settings

    def __enter__(self):
        cdef TreeEngine engine = self.engine
        cdef list arrays = engine.read_parameters(self.params)
        cdef Py_ssize_t i
        cdef bint written
        engine.lock_unless_replaced()
        try:
            if engine.in_averaged:
                raise RuntimeError("cannot use averaged() again inside `with opt.averaged():`")
            engine.load_settings(self.settings, None)
            engine.bind_parameters(arrays)
            self.weights = {i: np.array(arrays[i]) for i in range(engine.tensor_count)
                            if engine.averages[i] is not None
                            or (lib.fo_rule_averages(engine.settings[engine.groups[i]].rule)
                                and engine.tensors[i].updates)}
            for i in range(engine.tensor_count):
                engine.tensors[i].settings = &engine.settings[engine.groups[i]]
            with nogil:
                written = lib.fo_copy_averages_to_weights(engine.tensors, engine.tensor_count)
            if not written:
                raise MemoryError()
            for i in self.weights:
                if engine.averages[i] is None:  # It was extrapolated from two iterates.
                    clamp(arrays[i], engine.tensors[i].settings)
            self.arrays, engine.in_averaged = arrays, True
        finally:
            engine.unlock()

    def __exit__(self, *_):
        self.restore()

    def __del__(self):
        """An interrupt can fall between a `with` statement's entry and its block."""
        self.restore()

    cdef int restore(self) except -1:
        cdef list arrays = self.arrays, problems = []
        if arrays is None:
            return 0
        weights, self.weights, self.arrays = self.weights, None, None
        try:
            for i, copy in weights.items():
                cnp.PyArray_ENABLEFLAGS(arrays[i], cnp.NPY_ARRAY_WRITEABLE)  # as it was on entry
                self.put_back(i, arrays[i], copy, problems)
            # The block may have put other arrays in the container, which then hold the average.
            present = self.engine.tree.leaves(self.params, "parameter")
            for i, copy in weights.items():
                if present[i] is not arrays[i]:
                    self.put_back(i, self.engine.as_reals(i, present[i]), copy, problems)
        finally:
            self.engine.in_averaged = False
        if problems:
            raise ValueError(f"{problems[0]} was changed inside `with opt.averaged():` to "
                             "something that cannot take its weights back")
        return 0

    cdef int put_back(self, Py_ssize_t i, array, cnp.ndarray weights, list problems) except -1:
        if (cnp.PyArray_Check(array) and cnp.PyArray_ISWRITEABLE(array)
                and cnp.PyArray_SIZE(array) == cnp.PyArray_SIZE(weights)
                and cnp.PyArray_EquivArrTypes(array, weights)):
            target = np.asarray(array)
            target[...] = weights.reshape(target.shape)
        else:
            problems.append(subject("parameter", self.engine.name(i)))
        return 0
