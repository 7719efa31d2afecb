"""The thread count and the instruction set."""

import os
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core import runtime
from fastoptim._runtime.cores import usable_cores


def set_num_threads(n: int) -> None:
    """Sets the most threads that a step may use, the caller's included. Small steps use fewer.

    Until it is set, the count follows the cores in the calling thread's affinity mask. The threads
    stay within that mask either way.
    """
    runtime.set_num_threads(_checks.integer("the thread count", n, 1, runtime.MAX_THREADS))


def get_num_threads() -> int:
    """The most threads that a step called from this thread may use."""
    return runtime.get_num_threads()


def info() -> dict[str, Any]:
    """The version, the instruction set in use, those that this CPU can run, and the threads."""
    return {
        "version": runtime.VERSION,
        "isa": runtime.get_isa(),
        "available_isas": list(runtime.ISAS),
        "threads": get_num_threads(),
        "numpy": np.__version__,
    }


def _openmp_pins_threads() -> bool:
    if bind := os.environ.get("OMP_PROC_BIND", "").strip():
        return bind.lower() != "false"
    return bool(os.environ.get("OMP_PLACES") or os.environ.get("GOMP_CPU_AFFINITY"))


def _configure_threads() -> None:
    ours = os.environ.get("FASTOPTIM_NUM_THREADS", "").strip()
    if ours and not (ours.isdecimal() and int(ours)):
        raise ValueError(f"FASTOPTIM_NUM_THREADS must be a positive integer, not {ours!r}")
    # OpenMP's variable lists a count for each level of nesting. It is not ours to refuse.
    asked = ours or os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    count = min(int(asked), runtime.MAX_THREADS) if asked.isdecimal() else 0
    # OpenMP may pin the caller to one core, and its count was meant for several.
    if count and (ours or not _openmp_pins_threads()):
        runtime.set_num_threads(count)
    else:
        runtime.set_auto_threads(count or usable_cores())


def configure_from_environment() -> None:
    isa = os.environ.get("FASTOPTIM_ISA") or runtime.ISAS[-1]
    runtime.set_isa(_checks.choice("FASTOPTIM_ISA", isa, runtime.ISAS))
    _configure_threads()
