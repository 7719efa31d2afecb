"""The instruction set, the thread count, and work that Ctrl-C must not cut in half."""
cimport cython
from cpython.pythread cimport (WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock,
                               PyThread_free_lock, PyThread_release_lock, PyThread_type_lock)

from fastoptim._core cimport library as lib

import sys
from contextvars import copy_context
from functools import partial

cdef extern from "pythread.h":
    unsigned long PYTHREAD_INVALID_THREAD_ID
    unsigned long PyThread_start_new_thread(void (*)(void *) noexcept nogil, void *)

cdef extern from "fastoptim_threads.h":
    int fo_get_auto_threads()
    void fo_set_auto_threads(int limit)

cdef extern from *:
    const char *FASTOPTIM_VERSION

VERSION = FASTOPTIM_VERSION.decode()
MAX_THREADS = lib.FO_MAX_THREADS
ISAS = tuple([lib.fo_isa_name(i).decode() for i in range(lib.fo_isa_count())])


def get_isa():
    return ISAS[lib.fo_get_isa()]


def set_isa(name):
    lib.fo_set_isa(ISAS.index(name))


def get_num_threads():
    return lib.fastoptim_get_num_threads()


def set_num_threads(int threads):
    lib.fastoptim_set_num_threads(threads)


def get_auto_threads():
    return fo_get_auto_threads()


def set_auto_threads(int limit):
    fo_set_auto_threads(limit)


@cython.final
@cython.internal
cdef class Call:
    cdef object function, result, error
    cdef PyThread_type_lock running


cdef PyThread_type_lock call_with_gil(void *argument) noexcept with gil:
    try:
        (<Call>argument).result = (<Call>argument).function()
    except BaseException as error:
        (<Call>argument).error = error
    return (<Call>argument).running


# A `with gil` block here would make Cython take the GIL again on return, after the release.
cdef void run_call(void *argument) noexcept nogil:
    PyThread_release_lock(call_with_gil(argument))


def uninterrupted(function):
    """Returns `function()`. No signal handler runs until it has returned.

    Python runs handlers on the main thread alone. So the function gets a thread of its own, while
    the caller waits on a native lock, which signals do not end. The function sees the caller's
    context variables, such as NumPy's error state, but must not need its thread-local settings.
    """
    if sys.is_finalizing():  # A new thread would wait for the GIL for ever.
        return function()
    cdef Call call = Call()
    cdef PyThread_type_lock running = PyThread_allocate_lock()
    if running == NULL:
        raise MemoryError()
    call.function, call.running = partial(copy_context().run, function), running
    try:
        PyThread_acquire_lock(running, WAIT_LOCK)
        if PyThread_start_new_thread(run_call, <void *>call) == PYTHREAD_INVALID_THREAD_ID:
            raise RuntimeError("cannot start a thread; nothing was changed")
        with nogil:
            PyThread_acquire_lock(running, WAIT_LOCK)
    finally:
        PyThread_release_lock(running)
        PyThread_free_lock(running)
    if call.error is not None:
        raise call.error
    return call.result
