"""What the tests of earlier releases' files share with the scripts in tests/data that wrote them.

The stored outcomes depend on `weights` and `gradient`, so those two must never change.
"""

import math
import platform
import sys

import numpy as np
from numpy.testing import assert_allclose

import fastoptim as fo

SAVED_AT, STEPS = 6, 14


def weights(shape):
    """Values from -1 to 1 that every dtype holds exactly."""
    return (np.arange(math.prod(shape)) * 7 % 33 / 16 - 1).reshape(shape)


def gradient(p, k):
    """Pulls the weights toward a moving target, with the same bits on every platform."""
    return p.astype(float) - (np.arange(p.size).reshape(p.shape) * 5 + 3 * k) % 13 / 8


def outcome(params, opt):
    """The weights, the next rate and any averages of a NumPy run, as one vector."""
    found = [p.astype(float) for p in params] + [np.array(opt.lr)]
    if opt.ema or type(opt).__name__ == "ScheduleFreeAdamW":
        with opt.averaged():
            found += [p.astype(float) for p in params]
    return np.concatenate(found, axis=None)


def restore_weights(params, saved):
    """bfloat16 weights are saved as their bits."""
    for p, array in zip(params, saved, strict=True):
        p[...] = array.view(p.dtype)


def assert_same_outcome(found, expected, tolerance, is_narrow):
    """A tolerance of 0 asks for the same bits, on the kind of machine that wrote the files.

    Elsewhere `pow` or a matrix product may round otherwise, and one other bit in a weight changes
    all the random bits of narrow storage.
    """
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or fo.info()["isa"] == "sse2":
        tolerance = max(tolerance, 0.05 if is_narrow else 1e-5)
    assert_allclose(found, expected, rtol=0, atol=tolerance)
