"""The OpenMP runtime that torch runs on. Its workers spin between torch's operations, so a second
set of threads would fight them for the cores."""

import ctypes
import os
import sys
from typing import Any

import torch


def _find_entry_points() -> tuple[int, int] | None:
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    # Search as the loader did for torch: global symbols, which LD_PRELOAD may supply, then torch's
    # dependencies. Neither holds the private copies that other packages ship.
    for scope in (None, torch._C.__file__) if sys.platform == "linux" else (torch._C.__file__,):
        library = ctypes.CDLL(scope)
        if hasattr(library, "GOMP_parallel"):
            return _address(library.GOMP_parallel), _address(library.omp_get_thread_num)
    return None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _use_own_pool() -> None:
    global openmp
    openmp = None


openmp = _find_entry_points()

if sys.platform != "win32":
    # In a forked child, libgomp waits for workers that only the parent has.
    os.register_at_fork(after_in_child=_use_own_pool)
