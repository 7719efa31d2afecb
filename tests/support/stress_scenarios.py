"""Hard use of the thread pool and the binding. test_stress.py runs each in a process of its own."""

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import signal
import sys
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fastoptim as fo

SHAPE = (640, 640)  # enough work for several threads
GRADIENT = np.random.default_rng(0).standard_normal(SHAPE, np.float32)


def new_run(start=0, lr=0.01):
    p = np.full(SHAPE, start, np.float32)
    return p, fo.Adam(p, lr, clip_norm=1.0, ema=0.9)


def checksum(start=0, steps=2):
    p, opt = new_run(start)
    for step in range(steps):
        opt.step(GRADIENT.T if step % 2 else GRADIENT)
    return zlib.crc32(p)


def on_one_thread(function, *arguments):
    fo.set_num_threads(1)
    result = function(*arguments)
    fo.set_num_threads(4)
    return result


def thread_count():
    return len(os.listdir("/proc/self/task"))


def memory():
    """The bytes that are mapped, and those that are resident."""
    return [
        int(pages) * mmap.PAGESIZE for pages in Path("/proc/self/statm").read_text().split()[:2]
    ]


@contextlib.contextmanager
def steps_running(threads):
    """Other threads step, and check their bits, for as long as the block lasts."""
    expected = [on_one_thread(checksum, start) for start in range(threads)]
    stop = threading.Event()

    def keep_stepping(start):
        while True:
            assert checksum(start) == expected[start]
            if stop.is_set():
                return

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(keep_stepping, start) for start in range(threads)]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def forks(count):
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    p = np.zeros(SHAPE, np.float32)
    opt, expected = fo.SGD(p, lr=1.0), zlib.crc32(-GRADIENT)
    fo.set_num_threads(2)
    checksum()  # Starts the pool, so that every child inherits workers that it must forget.
    with steps_running(1):
        for i in range(count):
            fo.set_num_threads(threads := 1 + i % 5)
            if not (child := os.fork()):
                try:
                    signal.alarm(60)
                    opt.step(GRADIENT)
                    if zlib.crc32(p) != expected:
                        os._exit(1)
                    os._exit(0 if min(threads, 2) <= thread_count() <= threads else 2)
                finally:
                    os._exit(3)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status == 0, f"child {i} ended with {status} (1: wrong bits, 2: wrong threads)"


def thread_count_changes(count):
    with steps_running(3):
        for i in range(count):
            fo.set_num_threads((1, 8, 2, 1024, 3)[i % 5])
            time.sleep(2e-4)


def python_threads(rounds):
    """Small steps keep the GIL, so only a free-threaded Python lets those overlap."""
    threads = 32
    shared = {"W": GRADIENT[:8, :8].T, "rows": fo.Rows([1, 1, 0], GRADIENT[:3, :4]), "b": [1, 2]}

    def train(start):
        params = {"W": np.full((8, 8), start / 2), "rows": np.ones((5, 4)), "b": np.ones(2)}
        opt = fo.AdamW(params, fo.schedules.cosine(0.1, 100), state_dtype="bfloat16")
        for _ in range(200):
            opt.step(shared)
        return checksum(start), [p.tobytes() for p in params.values()]

    expected = [on_one_thread(train, start) for start in range(threads)]
    together = threading.Barrier(threads)

    def train_together(start):
        together.wait()
        return train(start)

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(rounds):
            assert list(pool.map(train_together, range(threads))) == expected


def one_shared_optimizer(steps):
    """Each step either happens whole or is refused."""
    p = np.zeros(100)
    opt = fo.SGD(p, lr=1.0)

    def count_steps(_):
        done = 0
        for _ in range(steps):
            with contextlib.suppress(RuntimeError):
                opt.step(np.ones(100))
                done += 1
        return done

    with ThreadPoolExecutor(4) as pool:
        done = sum(pool.map(count_steps, range(4)))
    assert opt.step_count == done >= 1
    assert (p == -done).all()


def set_default_stack_size(size):
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
    assert libc.pthread_attr_init(attributes) == 0
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0


def thread_creation_failing(steps):
    import resource

    expected = on_one_thread(checksum, 0, 3 * steps)
    p, opt = new_run()
    gradients = itertools.cycle([GRADIENT, GRADIENT.T])
    limits = resource.getrlimit(resource.RLIMIT_AS)

    def workers_after_steps(spare_bytes=None):
        if spare_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (memory()[0] + spare_bytes, limits[1]))
        for _ in range(steps):
            opt.step(next(gradients))
        resource.setrlimit(resource.RLIMIT_AS, limits)
        return thread_count() - 1

    # glibc maps a thread's stack whole. One this large leaves the step's scratch space room in
    # the spare bytes, whatever `ulimit -s` says.
    set_default_stack_size(stack := 32 << 20)
    assert workers_after_steps(stack * 3 // 4) == 0
    assert workers_after_steps(stack * 7 // 4) == 1
    assert workers_after_steps() > 1
    assert zlib.crc32(p) == expected


def ctrl_c(count):
    """Wherever the interrupt lands, the run is left at a whole step and can go on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fo.set_num_threads(4)
    schedule = fo.schedules.inverse_sqrt(0.01)
    p, opt = new_run(lr=schedule)
    looping = threading.Semaphore(0)

    def interrupt():
        for i in range(count):
            looping.acquire()
            time.sleep(i % 20 * 1e-4)
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    for _ in range(count):
        try:
            looping.release()
            while True:
                opt.step(GRADIENT)
        except KeyboardInterrupt:
            pass

    fo.set_num_threads(1)
    expected, unbroken = new_run(lr=schedule)
    assert opt.step_count > 0
    for _ in range(opt.step_count):
        unbroken.step(GRADIENT)
    assert p.tobytes() == expected.tobytes()


def exit_while_workers(activity):
    fo.set_num_threads(8)
    _, opt = new_run()
    opt.step(GRADIENT)

    def step_forever():
        while True:
            opt.step(GRADIENT)

    if activity == "work":
        threading.Thread(target=step_forever, daemon=True).start()
    if activity != "spin":
        time.sleep(0.02)


def growth(steps):
    """Every path of a step that allocates, with refusals and short-lived optimizers mixed in."""
    fo.set_num_threads(2)
    params = {"W": np.ones((4, 4), np.float32), "more": [np.ones((9, 2)), np.ones(2), np.ones(1)]}
    rows = fo.Rows(np.array([1, 1, 5], np.int32), np.ones((3, 2), np.float32))
    good = {"W": np.ones((4, 4)).T, "more": [rows, [1.0, 2.0], None]}
    bad = [
        {"W": good["W"]},
        good | {"W": np.ones(3)},
        good | {"W": params["W"]},
        good | {"W": np.full((4, 4), np.nan)},
        good | {"more": [fo.Rows([9], np.ones((1, 2))), None, None]},
    ]
    schedule = fo.schedules.inverse_time(0.01, 0.1)
    opt = fo.Adam(params, schedule, clip_norm=1.0, ema=0.9)
    large = new_run()[1]
    watched = [params, params["W"], *params["more"], good, good["W"], rows, rows.ids, rows.values]
    watched += [*bad, schedule, opt, GRADIENT, params["W"].dtype, rows.values.dtype]

    def measure_after(count):
        for i in range(count):
            opt.step(good)
            with contextlib.suppress(ValueError, IndexError, FloatingPointError):
                if i % 10 == 0:
                    opt.step(bad[i // 10 % len(bad)])
                    raise AssertionError("not refused")
            if i % 100 == 0:
                fo.SGD(params, momentum=0.9).step(good)
                fo.kernels.sgd(params["W"], good["W"])
                opt.load_state_dict(opt.state_dict())
            if i % 1000 == 0:
                large.step(GRADIENT.T)
        gc.collect()
        return [sys.getrefcount(x) for x in watched], sys.getallocatedblocks(), memory()[1]

    references, blocks, resident = zip(
        *[measure_after(count) for count in (10_000, steps // 2, steps // 2)], strict=True
    )
    print(f"objects: {blocks}, resident bytes: {resident}")
    assert references[2] == references[0]
    assert blocks[2] - blocks[0] < 200
    # The heap may settle once, but a leak shows in both halves.
    assert min(np.diff(resident)) < 256 << 10
