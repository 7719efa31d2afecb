"""The pool's threads, fork, the GIL, and Python threads that share an optimizer."""

import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from observing import refused, run_python

import fastoptim as fo

LARGE = 2**19


def test_threads_start_only_for_a_large_step_and_then_sleep():
    code = f"""
        import os, time, numpy as np
        before = set(os.listdir("/proc/self/task"))
        def workers():
            return set(os.listdir("/proc/self/task")) - before
        import fastoptim as fo
        print(len(workers()))
        for size, limit in [(100, 3), ({LARGE}, 1), ({LARGE}, 3), ({LARGE}, 3)]:
            fo.set_num_threads(limit)
            fo.Adam(np.ones(size)).step(np.ones(size))
            print(len(workers()))
        time.sleep(0.1)
        start = time.process_time()
        time.sleep(0.4)
        print(time.process_time() - start)
    """
    *counts, idle_cpu_seconds = run_python(code, FASTOPTIM_NUM_THREADS="3").split()
    assert counts == ["0", "0", "0", "2", "2"]
    assert float(idle_cpu_seconds) < 0.02


def test_a_forked_child_steps_on_threads_of_its_own():
    code = f"""
        import os, signal, zlib, numpy as np, fastoptim as fo
        p, g = np.ones({LARGE}), np.linspace(-1, 1, {LARGE})
        opt = fo.Adam(p, clip_norm=1)
        opt.step(g)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        signal.alarm(60)
        opt.step(g)
        print(zlib.crc32(p), opt.step_count, len(os.listdir("/proc/self/task")) >= 3, flush=True)
    """
    in_child, in_parent = run_python(code, FASTOPTIM_NUM_THREADS="3").splitlines()
    assert in_child == in_parent
    assert in_child.endswith(" 2 True")


def test_a_thread_with_the_smallest_stack_can_step():
    code = """
        import contextlib, itertools, threading, numpy as np, fastoptim as fo
        from optimizer_table import FULLEST
        g = np.ones((300, 400), np.float32).T
        outer, rows = fo.Outer(g.T[:4], g[:4]), fo.Rows([1, 2], g[:2])
        for size in (32768, 131072):  # The least that Python takes, and that glibc does on Arm.
            with contextlib.suppress(ValueError):
                threading.stack_size(size)
                break
        for variant, state_dtype in itertools.product(FULLEST, [None, "int8"]):
            opt = variant.build(g.copy(), state_dtype=state_dtype, clip_value=1e20, ema=0.9)
            gradients = [g, outer + g, variant.gradient(rows, g.shape)]
            gradients += [(outer + 1e16 * g)] * variant.is_elementwise  # It gets a dry run.
            for gradient in gradients:
                thread = threading.Thread(target=opt.step, args=(gradient, 1.0, True))
                thread.start()
                thread.join()
            assert opt.step_count == len(gradients)
    """
    run_python(code, FASTOPTIM_NUM_THREADS="2")


@pytest.mark.parametrize(
    "action",
    [
        lambda opt, path: opt.step(np.ones(2)),
        lambda opt, path: opt.state_dict(),
        lambda opt, path: opt.save(path),
        lambda opt, path: opt.averaged().__enter__(),
    ],
    ids=["step", "state_dict", "save", "averaged"],
)
def test_a_second_thread_is_refused_during_a_save(action, tmp_path):
    inside, proceed = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def write(self, data):
            inside.set()
            assert proceed.wait(60)
            return super().write(data)

    p = np.ones(2)
    opt = fo.SGD(p, ema=0.5)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(opt.save, Slow())
        try:
            assert inside.wait(60)
            with refused(RuntimeError, "this optimizer is in use, by another thread", p):
                action(opt, tmp_path / "run")
        finally:
            proceed.set()
        first.result()
    assert opt.step_count == 0


def test_threads_that_share_an_optimizer_never_race():
    p, g = np.zeros(LARGE, np.float32), np.full(LARGE, -1, np.float32)
    opt = fo.SGD(p, lr=1)

    def try_to_step(_):
        try:
            opt.step(g)
        except RuntimeError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        done = sum(pool.map(try_to_step, range(300)))
    assert 0 < done == opt.step_count == p.min() == p.max()


def test_python_runs_during_a_large_step():
    """With no forced switches, this thread runs only when the stepping one frees the GIL."""
    opt, g = fo.Adam(np.ones(4 * LARGE, np.float32)), np.ones(4 * LARGE, np.float32)
    seen = threading.Event()

    def keep_stepping():
        while opt.step_count < 2000 and not seen.is_set():
            opt.step(g)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        stepper = threading.Thread(target=keep_stepping)
        stepper.start()
        steps_before_we_ran = opt.step_count
        seen.set()
        stepper.join()
    finally:
        sys.setswitchinterval(interval)
    assert steps_before_we_ran < 2000
