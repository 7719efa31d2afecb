"""The block in which the parameters hold their averages."""
cimport cython
cimport numpy as cnp
from libc.math cimport isnan

from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport Binder
from fastoptim._core.engine cimport Engine, unlock
from fastoptim._core.overlap_search cimport check_overlaps
from fastoptim._core.records cimport Record, StepOptions

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_New(type, int, const cnp.npy_intp *, int, const cnp.npy_intp *, void *, int, int,
                       void *)

cdef dict UNSIGNED = {2: cnp.NPY_UINT16, 4: cnp.NPY_UINT32, 8: cnp.NPY_UINT64}


@cython.final
cdef class Averaged:
    """Entry and exit run no Python code while they write, so an interrupt finds all of the weights
    or all of the averages. The front end supplies:

    - `read()`, which returns new records for the parameters that have an average. A record without
      a gradient has a moving average. One with a gradient is stepped, with `options`, by a rule
      that moves the weights to an average of its own.
    - `on_write()`, a built-in function, or None. It is called after each change of the weights.
    - `on_exit()`, which is called once the weights are back. The block may have given a
      parameter other memory, which still holds the average, so this copies the weights there. It
      returns None, or what to call a parameter that cannot take them.
    """

    cdef Engine engine, mover
    cdef StepOptions options
    cdef object read, on_write, on_exit
    cdef list records, saved  # None outside the block

    def __cinit__(self, Engine engine not None, StepOptions options not None, read, on_write,
                  on_exit):
        self.engine, self.mover, self.options = engine, Engine(engine.binder.reader), options
        self.read, self.on_write, self.on_exit = read, on_write, on_exit

    def __enter__(self):
        cdef Binder binder = self.mover.binder
        cdef Py_ssize_t i
        self.engine.lock()
        try:
            self.engine.refuse_while_averaged("use averaged() again")
            records = self.read()
            self.mover.bind_all(records)
            check_overlaps(binder)
            saved = [cnp.PyArray_NewCopy(bits_of(&binder.tensors[i].view), cnp.NPY_KEEPORDER)
                     for i in range(binder.size)]
            self.write_averages()
            self.records, self.saved, self.engine.in_averaged = records, saved, True
            if self.on_write is not None:
                self.on_write()
        finally:
            unlock(self.engine)

    cdef int write_averages(self) except -1:
        cdef Binder binder = self.mover.binder
        cdef Py_ssize_t i
        cdef Record record
        cdef bint written
        if binder.size and binder.tensors[0].settings != NULL:
            return self.mover.run(self.options, 1, NULL, None)
        for i, record in enumerate(binder.records):
            record.settings = record.settings.with_rate(0)  # a copy
            if not isnan(record.last_ema):
                record.settings.c.ema = record.last_ema
            binder.tensors[i].settings = &record.settings.c
        with nogil:
            written = lib.fo_copy_averages_to_weights(binder.tensors, binder.size)
        if not written:
            raise MemoryError()
        return 0

    def __exit__(self, *_):
        self.restore()

    def __del__(self):
        """An interrupt can fall between a `with` statement's entry and its block."""
        self.restore()

    cdef int restore(self) except -1:
        cdef Binder binder = self.mover.binder
        cdef Py_ssize_t i
        cdef Record record
        cdef list records, saved
        records, saved, self.records, self.saved = self.records, self.saved, None, None
        if records is None:
            return 0
        lost = None
        try:
            for i, record in enumerate(records):
                if record.waiting is not None:  # Another optimizer may have stepped the table.
                    record.waiting.catch_up()
                if not put_back(binder, i, record.weight, saved[i]) and lost is None:
                    lost = binder.describe(i, lib.FO_WEIGHT)
            if self.on_write is not None:
                self.on_write()
            lost = self.on_exit() or lost
        finally:
            binder.release()
            self.engine.in_averaged = False
        if lost:
            raise ValueError(f"{lost} was changed inside `with optimizer.averaged():` to something "
                             "that cannot take its weights back")
        return 0


cdef cnp.ndarray bits_of(const lib.fo_view *view):
    """A NumPy array of unsigned integers over the memory of the bound weights."""
    cdef const lib.fo_array *weight = &view.arrays[lib.FO_WEIGHT]
    return PyArray_New(cnp.ndarray, view.ndim, <const cnp.npy_intp *>view.shape,
                       UNSIGNED[lib.fo_formats[weight.format].size],
                       <const cnp.npy_intp *>weight.strides, weight.data, 0,
                       cnp.NPY_ARRAY_WRITEABLE, NULL)


cdef bint put_back(Binder binder, Py_ssize_t i, weight, cnp.ndarray saved) except -1:
    """Binds the weight again, since the block may have reshaped it or freed its memory."""
    cdef lib.fo_view *view = &binder.tensors[i].view
    cdef int format = view.arrays[lib.FO_WEIGHT].format
    if cnp.PyArray_Check(weight):
        cnp.PyArray_ENABLEFLAGS(weight, cnp.NPY_ARRAY_WRITEABLE)  # as it was on entry
    try:
        binder.bind_weight(i, weight)
    except (TypeError, ValueError):
        return False
    if view.arrays[lib.FO_WEIGHT].format != format or view.size != cnp.PyArray_SIZE(saved):
        return False
    cdef cnp.ndarray target = bits_of(view)
    if not cnp.PyArray_SAMESHAPE(target, saved):
        saved = saved.reshape((<object>target).shape)
    cnp.PyArray_CopyInto(target, saved)
    return True
