"""Steps flush subnormal numbers to zero, and leave the caller's floating-point mode alone."""

import contextlib

import numpy as np
import pytest
from array_cases import widened
from observing import run_python
from optimizer_table import each_class, each_precision, slots_of

import fastoptim as fo


def count_subnormals(array):
    tiny = np.finfo(np.float64 if array.dtype == np.float64 else np.float32).tiny
    values = widened(array)
    return np.count_nonzero((values != 0) & (abs(values) < tiny))


def assert_subnormals_work():
    product = np.float32(1e-38) * np.float32(0.01)
    assert product.view(np.uint32) != 0
    assert (product * np.float32(1e10)).view(np.uint32) != 0


@each_class
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_state_never_turns_subnormal_under_zero_gradients(variant, state_dtype):
    g = np.geomspace(1e-30, 1, 67, dtype=np.float32)
    opt = variant.build({"p": np.ones_like(g)}, state_dtype=state_dtype)
    opt.step({"p": g})
    zero = {"p": np.zeros_like(g)}
    for t in range(2000):
        opt.step(zero)
        if t % 111 == 1:
            assert not any(map(count_subnormals, slots_of(opt.state_dict()["state"]["p"]).values()))


@each_precision
def test_every_thread_flushes(isa, threads, dtype):
    p, g = np.zeros((2, 2**19), dtype)
    for _ in range(5):  # By now the workers are awake.
        v = np.full_like(p, np.finfo(dtype).tiny)
        fo.kernels.momentum(p, g, v)
        assert not v.any()


@each_class
@each_precision
def test_epsilon_too_small_for_the_dtype_still_guards_the_division(variant, dtype):
    if "eps" in variant.kernel.__signature__.parameters:
        variant = variant.with_options(
            eps=(1e-320, 1e-3) if variant.cls is fo.Adafactor else 1e-320
        )
    p = np.ones(3, dtype)
    opt = variant.build(p, weight_decay=0.0)
    for _ in range(7):
        opt.step(np.zeros(3))
    assert (p == 1).all()


def test_import_leaves_the_mode_alone():
    code = "import fastoptim, numpy as np; print((np.float32(1e-38) * np.float32(0.01)).view('u4'))"
    assert int(run_python(code)) != 0


@pytest.mark.parametrize("size", [3, 2**18])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}, {"nonfinite": "skip"}])
def test_steps_leave_the_mode_alone_even_when_they_fail(threads, size, options):
    opt = fo.Adam(np.ones(size, np.float32), **options)
    for g in (np.ones(size), np.full(size, np.nan), np.ones(size + 1), fo.Rows([size], [1.0])):
        with contextlib.suppress(FloatingPointError, ValueError, IndexError):
            opt.step(g)
        assert_subnormals_work()
    assert opt.step_count >= 1


@pytest.mark.parametrize("cls", [fo.Adam, fo.NAdam, fo.RMSprop, fo.Adagrad])
def test_a_flushed_square_does_not_blow_up_under_a_tiny_eps(cls):
    p = np.ones(3, np.float32)
    cls(p, lr=1e-3, eps=1e-30).step(np.float32([1e-18, 1e-19, 1e-21]))
    assert np.abs(p - 1).max() < 0.011
