"""Owns the history of the steps that a table's rows have missed, and lets one thread use it at a
time. fastoptim_waiting.h says what the C library does with it."""
cimport cython
cimport numpy as cnp
from cpython.pythread cimport (NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock,
                               PyThread_allocate_lock, PyThread_free_lock,
                               PyThread_get_thread_ident, PyThread_release_lock)
from libc.stdint cimport int64_t

from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport Binder
from fastoptim._core.records cimport ELEMENTS_TO_RELEASE_GIL, Record, StepOptions

cdef extern from "<unistd.h>":
    long getpid()

cnp.import_array()

cdef StepOptions ON_THE_POOL = StepOptions()


@cython.final
@cython.no_gc_clear
cdef class WaitingRows:
    """A record that has this object as its `waiting` may be stepped by the gradient's rows alone.

    The other rows of its weight and state are then stale, so whoever reads or writes them must
    catch them up first. This object keeps those arrays alive, and nothing else may resize them.
    """

    def __cinit__(self):
        self.history, self.mutex = lib.fo_new_history(), PyThread_allocate_lock()
        if self.history == NULL or self.mutex == NULL:
            raise MemoryError()

    def __dealloc__(self):
        lib.fo_free_history(self.history)
        if self.mutex != NULL:
            PyThread_free_lock(self.mutex)

    cdef int lock(self) except -1:
        """A thread may lock again, since a step's `all_reduce` may read the table."""
        if not PyThread_acquire_lock(self.mutex, NOWAIT_LOCK):
            if self.process and self.process != getpid():
                raise RuntimeError("another thread was using this table when the process forked")
            if self.thread != PyThread_get_thread_ident():
                with nogil:
                    PyThread_acquire_lock(self.mutex, WAIT_LOCK)
        self.thread, self.process = PyThread_get_thread_ident(), getpid()
        self.depth += 1
        return 0

    cdef void unlock(self) noexcept:
        self.depth -= 1
        if not self.depth:
            self.thread = self.process = 0
            PyThread_release_lock(self.mutex)

    cdef int catch_up_locked(self, ids, StepOptions options) except -1:
        cdef lib.fo_executor executor = options.executor()
        cdef const int64_t *data = NULL
        cdef ptrdiff_t count = 0
        if not lib.fo_has_waiting_rows(self.history):
            return 0
        if ids is not None:
            ids = cnp.PyArray_FROM_OTF(ids, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
            data, count = <const int64_t *>cnp.PyArray_DATA(ids), cnp.PyArray_SIZE(ids)
        if ids is not None and <double>count * self.row_size < ELEMENTS_TO_RELEASE_GIL:
            lib.fo_catch_up_rows(self.history, data, count, &executor)
        else:
            with nogil:
                lib.fo_catch_up_rows(self.history, data, count, &executor)
        if ids is None:
            self.arrays = None
        return 0

    def catch_up(self, ids=None, StepOptions options not None=ON_THE_POOL, then=None):
        """Brings these rows up to date, or all rows. Ids that are out of range are ignored.

        Returns `then()`, which it calls before any step can make those rows stale again.
        """
        self.lock()
        try:
            self.catch_up_locked(ids, options)
            return None if then is None else then()
        finally:
            self.unlock()

    def close(self, StepOptions options not None):
        """Brings all rows up to date for good, even if a step is about to use this object."""
        self.lock()
        try:
            self.is_closed = True
            self.catch_up_locked(None, options)
        finally:
            self.unlock()


cdef list begin_waiting(Binder binder, StepOptions options):
    """Gives the bound tensors their histories. Returns what it has locked, for `end_waiting`."""
    cdef Py_ssize_t i
    cdef Record record
    cdef WaitingRows rows
    cdef lib.fo_tensor *tensor
    cdef list locked = []
    # Every step locks in the order of addresses, so that no two can wait for each other.
    order = sorted([(id(record.waiting), i) for i, record in enumerate(binder.records)
                    if record.waiting is not None and record.weight is not None])
    try:
        for _, i in order:
            record, tensor = <Record>binder.records[i], &binder.tensors[i]
            rows = <WaitingRows?>record.waiting
            rows.lock()
            locked.append(rows)
            if rows.depth > 1:
                raise binder.refusal(RuntimeError, i, lib.FO_WEIGHT,
                                     "is in use by a call that has not returned")
            if tensor.view.arrays[lib.FO_AVERAGE].data:  # It reads the weights, even if idle.
                rows.catch_up_locked(None, options)
            elif tensor.settings != NULL and tensor.view.size and not rows.is_closed:
                state = record.state if record.arrays is None else record.arrays
                rows.next_arrays = record.weight, tuple(state.values())
                rows.row_size = tensor.view.size // tensor.view.shape[0]
                tensor.history = rows.history
    except BaseException:
        end_waiting(locked, False)
        raise
    return locked


cdef int end_waiting(list locked, bint has_written) except -1:
    """After a step that has not written, any rows that wait are still those of the old arrays."""
    cdef WaitingRows rows
    for rows in locked:
        if not lib.fo_has_waiting_rows(rows.history):
            rows.arrays = None
        elif has_written and rows.next_arrays is not None:
            rows.arrays = rows.next_arrays
        if rows.depth == 1:
            rows.next_arrays = None
        rows.unlock()
    return 0
