"""A lazy table keeps its memory while another thread may be reading it."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from lazy_twins import Run, check_runs


def repeat_until(is_done, action):
    """For what depends on when another thread gets to run."""
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline
        action()


def test_a_table_is_not_hidden_under_another_threads_operations():
    run, done = Run(True), threading.Event()

    def read(weight):
        with torch.no_grad():
            while not done.is_set():
                assert weight.topk(3, 0).values.isfinite().all()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read, run.model.weight)
        try:
            repeat_until(
                lambda: reader.done() or "another thread has read it" in repr(run.handle), run.train
            )
        finally:
            done.set()
        reader.result()
    run.train()
    assert not run.waits


@pytest.mark.parametrize("is_plainly_blocked", [False, True])
def test_rows_do_not_wait_while_a_thread_stays_in_an_unknown_call(is_plainly_blocked):
    def stay(started, gate):
        unknown_call = gate.acquire
        started.set()
        gate.acquire() if is_plainly_blocked else unknown_call()

    def is_staying():
        """Until it has left `started.set()`, the thread seems blocked in `threading`."""
        return any(frame.f_code is stay.__code__ for frame in sys._current_frames().values())

    def scenario(run):
        run.model.weight.detach()
        with ThreadPoolExecutor(1) as pool, (gate := threading.Lock()):
            pool.submit(stay, started := threading.Event(), gate)
            started.wait()
            repeat_until(is_staying, partial(time.sleep, 0.001))
            run.train(6)
            assert run.waits == (run.ours and is_plainly_blocked)

    assert check_runs(scenario).waited


def test_rows_wait_beside_an_idle_worker_and_one_that_waits_for_an_event():
    run, done = Run(True), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(done.wait)
            pool.submit(int).result()
            repeat_until(lambda: run.waits, run.train)
        finally:
            done.set()
