"""Real interrupts, at whatever point a loop has reached."""

import _thread
import gc
import signal
import sys
import threading
import time

import numpy as np


def interrupts(action, count=40):
    """Repeats `action` until a KeyboardInterrupt lands in it, and yields; `count` times over."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python discards an interrupt that lands in a finalizer of other tests' garbage.
    try:
        for i in range(count):
            looping = threading.Lock()
            looping.acquire()
            sender = threading.Thread(target=_interrupt, args=(looping, i * 7e-5))
            sender.start()
            try:
                # Undoes an inner errstate whose exit was interrupted.
                with np.errstate(**np.geterr()):
                    deadline = time.monotonic() + 30
                    looping.release()
                    while time.monotonic() < deadline:
                        action()
                raise AssertionError("the interrupt was lost")
            except KeyboardInterrupt:
                pass
            sender.join()
            yield
    finally:
        gc.enable()
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGINT, handler)


def _interrupt(looping, delay):
    looping.acquire()
    time.sleep(1e-3 + delay)
    _thread.interrupt_main()
