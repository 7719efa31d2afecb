"""Helpers that watch an optimizer, or a fresh interpreter, from outside."""

import contextlib
import io
import os
import re
import subprocess
import sys
import textwrap
import tracemalloc
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fastoptim as fo

ROOT = Path(__file__).parents[2]


def bits(value):
    """A copy that is equal only if every bit is. An optimizer stands for its `state_dict`."""
    if isinstance(value, fo.Optimizer):
        return bits(value.state_dict())
    if isinstance(value, Mapping):
        return {key: bits(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [bits(child) for child in value]
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.name, np.asarray(value).tobytes()
    return value


@contextlib.contextmanager
def refused(kind, message, *untouched):
    """The block must raise an error that contains `message`, and leave `untouched` as it was."""
    before = bits(untouched)
    with pytest.raises(kind, match=re.escape(message)):
        yield
    assert bits(untouched) == before


def saved(opt):
    """What `opt.save` writes, as a file that is ready to load."""
    opt.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def is_behind(table):
    """Whether some rows of a `Table` are waiting. Reading it brings them up to date."""
    stored = table._array.copy()
    return not np.array_equal(stored, table)


@contextlib.contextmanager
def traced_memory():
    """After the block, `peak` and `held` are the most bytes that it had, and those it still has."""
    memory = SimpleNamespace()
    tracemalloc.start()
    try:
        yield memory
        memory.held, memory.peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def run_python(code, *arguments, status=0, **variables):
    """Runs code in a new interpreter, whose only thread and ISA settings are `variables`."""
    ours = ("FASTOPTIM_NUM_THREADS", "FASTOPTIM_ISA", "OMP_NUM_THREADS")
    environment = {key: value for key, value in os.environ.items() if key not in ours}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT / "tests/support"), *filter(None, sys.path)]
    )
    environment["OPENBLAS_NUM_THREADS"] = "1"
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).strip()
