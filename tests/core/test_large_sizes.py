"""Counts, positions and offsets beyond 32 bits. Only the test marked `huge` needs much memory."""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest
from array_cases import bfloat16
from numpy.lib.stride_tricks import as_strided

import fastoptim as fo

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files and mmap()")

SIZE = 2**31 + 17
MARKS = [0, 2**31 - 1, 2**31, SIZE - 1]


@pytest.fixture
def sparse_zeros(tmp_path):
    """Makes arrays in which only the pages that are touched take memory or disk."""

    def make(shape, dtype):
        path = tmp_path / "sparse"
        array = np.memmap(path, dtype, "w+", shape=shape)
        path.unlink()
        return array

    return make


def fold(array, path, block=2**22):
    """Maps one block of memory over all of a memmap, except for its two ends."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    access, map_fixed = mmap.PROT_READ | mmap.PROT_WRITE, 0x10
    start = array.ctypes.data
    path.write_bytes(bytes(block))
    with path.open("r+b") as file:
        for at in range(start + block, start + array.nbytes - 2 * block, block):
            assert libc.mmap(at, block, access, mmap.MAP_SHARED | map_fixed, file.fileno(), 0) == at


def test_first_middle_and_last_elements_are_updated(sparse_zeros, tmp_path):
    p, g = sparse_zeros(SIZE, bfloat16), sparse_zeros(SIZE, np.float16)
    fold(p, tmp_path / "weights")
    fold(g, tmp_path / "gradient")
    g[MARKS] = [1, 2, 3, 4]
    opt = fo.SGD(p, lr=0.5, clip_norm=math.inf)
    opt.step(g)
    assert opt.grad_norm == math.sqrt(30)
    assert p[MARKS].tolist() == [-0.5, -1, -1.5, -2]
    assert np.count_nonzero(p[:1000]) + np.count_nonzero(p[-1000:]) == 4


def test_tiles_reach_the_last_element_of_a_strided_gradient(sparse_zeros):
    diagonals = np.zeros(2**15 + 2**16 + 1, np.float32)
    shape = (2**15 + 1, 2**16 + 1)
    diagonals[-1] = np.nan
    opt = fo.SGD(sparse_zeros(shape, np.float32), nonfinite="skip")
    opt.step(as_strided(diagonals, shape, (4, 4), writeable=False))
    assert opt.skipped_steps == 1


@pytest.mark.parametrize("shape", [(SIZE,), (2**32 + 17,), (2**26 + 1, 64)])
def test_rows_of_a_huge_table(sparse_zeros, shape):
    p = sparse_zeros(shape, np.float32)
    ids = [0, len(p) // 2, len(p) - 1]
    values = np.multiply.outer([1.0, 2.0, 3.0], np.ones(shape[1:]))
    fo.SGD(p, lr=1).step(fo.Rows(ids, values))
    np.testing.assert_array_equal(p[ids], -values)


@pytest.mark.parametrize("order", ["C", "F"])
def test_strides_of_more_than_four_gigabytes(sparse_zeros, order):
    p, g, v = (sparse_zeros((3, 2**30 + 7), np.float32)[::-1, :40] for _ in range(3))
    g[...] = values = np.arange(120).reshape(3, 40)
    fo.kernels.momentum(p, g if order == "C" else np.asfortranarray(g), v, lr=1, beta=0.5)
    np.testing.assert_array_equal(p, -values / 2)
    np.testing.assert_array_equal(v, values / 2)


@pytest.mark.huge
def test_every_element_of_a_real_array_is_updated_once():
    p = np.ones(SIZE, np.float32)
    opt = fo.SGD(p, lr=0.5, clip_norm=math.inf)
    opt.step(np.broadcast_to(np.float32(1), SIZE))
    assert opt.grad_norm == math.sqrt(SIZE)
    assert p.min() == p.max() == 0.5
