"""The thread count and the instruction set."""

import os
from typing import Any

import numpy as np

from fastoptim import _checks, _fastoptim
from fastoptim._runtime.cores import usable_cores


def set_num_threads(n: int) -> None:
    """Sets the most threads that a step may use, the caller's included. Small steps use fewer."""
    _fastoptim.set_num_threads(_checks.integer("the thread count", n, 1, _fastoptim.MAX_THREADS))


def get_num_threads() -> int:
    """The most threads that a step may use."""
    return _fastoptim.get_num_threads()


def info() -> dict[str, Any]:
    """The version, the instruction set in use, those that this CPU can run, and the threads."""
    return {
        "version": _fastoptim.VERSION,
        "isa": _fastoptim.get_isa(),
        "available_isas": list(_fastoptim.ISAS),
        "threads": get_num_threads(),
        "numpy": np.__version__,
    }


def _default_threads() -> int:
    if ours := os.environ.get("FASTOPTIM_NUM_THREADS", "").strip():
        if not ours.isdecimal() or not int(ours):
            raise ValueError(f"FASTOPTIM_NUM_THREADS must be a positive integer, not {ours!r}")
        return int(ours)
    # OpenMP's variable lists a count for each level of nesting. It is not ours to refuse.
    theirs = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (theirs.isdecimal() and int(theirs)) or usable_cores()


def configure_from_environment() -> None:
    isa = os.environ.get("FASTOPTIM_ISA") or _fastoptim.ISAS[-1]
    _fastoptim.set_isa(_checks.choice("FASTOPTIM_ISA", isa, _fastoptim.ISAS))
    set_num_threads(min(_default_threads(), _fastoptim.MAX_THREADS))
