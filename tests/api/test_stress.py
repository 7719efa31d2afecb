"""No hang, no wrong bit and no leak under stress. `make stress` runs the long form."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

LONG = os.environ.get("FASTOPTIM_STRESS") == "long"

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def survives(scenario, short, long=None):
    argument = long if LONG and long else short
    result = subprocess.run(
        [sys.executable, "-c", f"from stress_scenarios import *; {scenario}({argument!r})"],
        cwd=Path(__file__).parents[1] / "support",
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # so that every other thread is ours
        capture_output=True,
        text=True,
        timeout=1800 if LONG else 180,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert not result.stderr


@needs_proc
def test_forks_beside_running_steps():
    survives("forks", 100, 10_000)


def test_thread_count_changes_beside_running_steps():
    survives("thread_count_changes", 300, 10_000)


def test_many_python_threads_with_an_optimizer_each():
    survives("python_threads", 2, 100)


def test_python_threads_that_share_an_optimizer():
    survives("one_shared_optimizer", 10_000, 500_000)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets glibc's stack size")
def test_thread_creation_failing():
    survives("thread_creation_failing", 10, 1_000)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_during_a_loop():
    survives("ctrl_c", 60, 2_000)


@pytest.mark.parametrize("activity", ["sleep", "spin", "work"])
def test_exit_while_workers(activity):
    for _ in range(50 if LONG else 1):
        survives("exit_while_workers", activity)


@needs_proc
def test_no_growth_in_memory_or_references():
    survives("growth", 40_000, 1_000_000)
