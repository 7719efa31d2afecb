# Work that Ctrl-C must not cut in half. Needs no other file.
cimport cython
from cpython.pythread cimport (WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock,
                               PyThread_free_lock, PyThread_release_lock, PyThread_type_lock)

cdef extern from "pythread.h":
    unsigned long PYTHREAD_INVALID_THREAD_ID
    unsigned long PyThread_start_new_thread(void (*)(void *) noexcept nogil, void *)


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
    the caller waits on a native lock, which signals do not end.
    """
    cdef Call call = Call()
    cdef PyThread_type_lock running = PyThread_allocate_lock()
    if running == NULL:
        raise MemoryError()
    call.function, call.running = function, running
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
