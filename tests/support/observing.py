"""Helpers that watch an optimizer, or a fresh interpreter, from outside."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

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
