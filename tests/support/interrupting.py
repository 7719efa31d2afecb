"""Real interrupts, at whatever point a loop has reached."""

import _thread
import contextlib
import gc
import signal
import sys
import threading
import time

import numpy as np


@contextlib.contextmanager
def handling_sigint(handler=signal.default_int_handler):
    """Installs a handler of SIGINT, which a background job lacks, and pauses garbage collection.

    A collection runs other code at a moment that no test chooses: finalizers, and the callbacks of
    Hypothesis and JAX. Python discards an interrupt that lands in one of them.
    """
    before, collects = signal.signal(signal.SIGINT, handler), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
        signal.signal(signal.SIGINT, before)


def interrupts(action, count=40):
    """Repeats `action` until a KeyboardInterrupt lands in it, and yields; `count` times over."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for i in range(count):
            with handling_sigint():
                _repeat_until_interrupted(action, delay=1e-3 + i * 7e-5)
            yield
    finally:
        sys.setswitchinterval(interval)


def _repeat_until_interrupted(action, delay):
    # These are plain locks, because an interrupt can tear the Python code of an Event.
    starting, sending = threading.Lock(), threading.Lock()
    starting.acquire()
    sending.acquire()

    def send():
        starting.acquire()
        time.sleep(delay)
        _thread.interrupt_main()
        sending.release()

    sender = threading.Thread(target=send)
    sender.start()
    try:
        with np.errstate(**np.geterr()):  # Undoes an inner errstate whose exit was interrupted.
            starting.release()
            while sending.locked():
                action()
            action()  # The interrupt may still be pending.
        raise AssertionError("the interrupt was lost")
    except KeyboardInterrupt:
        pass
    finally:
        # If `action` failed, the interrupt is still to come, and would stop all of pytest.
        with contextlib.suppress(KeyboardInterrupt):
            sender.join()
