"""The OpenMP runtime that torch runs on. Its workers spin between torch's operations, so a second
set of threads would fight them for the cores.

In a forked child, GNU OpenMP waits for ever for workers that only the parent has. There the step
uses our own pool, and torch's operations within it use one thread.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from fastoptim.torch import _private

_PF_FORKNOEXEC = 0x40  # Linux's flag for a process that has forked and not called exec


def _find_runtime() -> ctypes.CDLL | None:
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    # Search as the loader did for torch: global symbols, which LD_PRELOAD may supply, then torch's
    # dependencies. Neither holds the private copies that other packages ship.
    for scope in (None, _private.LIBRARY) if sys.platform == "linux" else (_private.LIBRARY,):
        library = ctypes.CDLL(scope)
        if hasattr(library, "GOMP_parallel"):
            return library
    return None


def _was_forked_before_import() -> bool:
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _PF_FORKNOEXEC)
    return False


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_runtime = _find_runtime()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_NO_LIMIT = nullcontext()

# The entry points that the step calls, or None if it must use our own pool.
openmp: tuple[int, int] | None = None
if _runtime and not _was_forked_before_import():
    openmp = _address(_runtime.GOMP_parallel), _address(_runtime.omp_get_thread_num)


def fork_safe() -> AbstractContextManager[None]:
    """A block in which torch's operations finish even in a forked child."""
    return _one_thread(_runtime) if _runtime and not openmp else _NO_LIMIT


@contextmanager
def _one_thread(runtime: ctypes.CDLL) -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        # For this thread only. torch.set_num_threads would also rebuild torch's other pool.
        runtime.omp_set_num_threads(1)
        yield
    finally:
        runtime.omp_set_num_threads(threads)


def new_lock() -> AbstractContextManager[Any]:
    """A reentrant lock that a forked child finds free, whichever thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _after_fork() -> None:
    global openmp
    openmp = None
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
