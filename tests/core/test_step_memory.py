"""A step needs the state and at most 1 MB a thread. Linux's count of resident pages sees C too."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from observing import run_python

import fastoptim as fo
from fastoptim import reference

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SHAPE, THREADS, MB = (2048, 2048), 2, 2**20


def peak_growth(action):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before


def growth_in_steps(p, g, **options):
    opt = fo.Adam(p, **options)
    opt.load_state_dict(opt.state_dict())  # Makes the state resident.
    return peak_growth(lambda: [opt.step(g) for _ in range(2)])


def measure():
    fo.set_num_threads(THREADS)
    p, g = np.ones(SHAPE, np.float32), np.ones(SHAPE, np.float32)
    growth_in_steps(p, g.T, clip_norm=1.0)  # Starts the threads, and pages the code in.
    rows = fo.Rows(np.arange(256) * 16001, np.ones(256))
    tall = np.ones((100_000, 4), np.float32)
    return {
        "plain": growth_in_steps(p, g),
        "every stage": growth_in_steps(p, g, clip_norm=1.0, clip_value=1.0, ema=0.9),
        "skip": growth_in_steps(p, g, nonfinite="skip"),
        "bfloat16 state": growth_in_steps(p, g, state_dtype="bfloat16"),
        "transposed gradient": growth_in_steps(p, g.T, clip_norm=1.0),
        "broadcast gradient": growth_in_steps(p, np.broadcast_to(1.0, SHAPE)),
        "sliced parameter": growth_in_steps(p[::-1, ::2], g[:, ::2]),
        **{f"{t} gradient": growth_in_steps(p, g.astype(t)) for t in ("f2", "f8", ">f4", "i1")},
        "outer": growth_in_steps(p, fo.Outer(g[:16], g[:16]), clip_norm=1.0),
        "outer of a long batch": growth_in_steps(p[:3, :1], fo.Outer(tall[:, :3], tall[:, 3:])),
        "rows of a tall table": growth_in_steps(p.ravel(), rows, clip_norm=1.0),
        "reference": peak_growth(lambda: reference.sgd(p, g)),
    }


def test_steps_allocate_nothing_in_proportion_to_the_parameters():
    # With this threshold glibc returns freed blocks, which could otherwise hide an allocation.
    code = "import json, test_step_memory; print(json.dumps(test_step_memory.measure()))"
    growth = json.loads(run_python(code, MALLOC_MMAP_THRESHOLD_="65536"))
    assert growth.pop("reference") > 12 * MB, "the measurement misses a temporary array"
    assert not {case: size for case, size in growth.items() if size > THREADS * MB}
