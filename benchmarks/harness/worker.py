"""A library's own process. It is stopped outside its turns, so its idle threads cannot spin."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import fastoptim
from benchmarks.contenders import Contender
from benchmarks.harness import memory
from benchmarks.harness.builder import build
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.workloads import Workload

_PATIENCE = 600  # Seconds to wait for a reply. DeepSpeed compiles itself within one request.
_THREAD_VARIABLES = (
    "FASTOPTIM_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PJRT_NPROC",  # XLA
)


class ContenderError(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


class Worker:
    """The parent's end of a worker. A contender's `threads` limit fastoptim alone, and not BLAS."""

    def __init__(self, threads: int, contender: Contender) -> None:
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads))
        environment["FASTOPTIM_NUM_THREADS"] = str(contender.threads or threads)
        if contender.install:
            environment["PYTHONPATH"] = contender.install
        environment |= contender.environment
        environment["DS_ACCELERATOR"] = "cpu"
        environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        self.connection, theirs = multiprocessing.Pipe()
        # In a process group of its own, a stopped worker is ended by the system if its parent dies.
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        theirs.close()

    def ask(self, *request: Any) -> Any:
        self.process.send_signal(signal.SIGCONT)
        try:
            self.connection.send(request)
            if not self.connection.poll(_PATIENCE):
                self.process.kill()
            reply = self.connection.recv()
        except (EOFError, OSError):
            raise ContenderError(
                "failed", f"its process ended with {self.process.wait()}"
            ) from None
        self.process.send_signal(signal.SIGSTOP)
        if isinstance(reply, tuple) and reply[0] == "error":
            raise ContenderError(*reply[1:])
        return reply

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Workers(contextlib.AbstractContextManager):
    """Starts a worker when it is first needed, and again if it has died."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.running: dict[object, Worker] = {}

    def of(self, contender: Contender) -> Worker:
        shared = contender.module, contender.install, *contender.environment.items()
        key = contender.name if contender.own_process else shared
        if key in self.running and self.running[key].process.poll() is not None:
            self.running.pop(key).close()
        if key not in self.running:
            self.running[key] = Worker(self.threads, contender)
        return self.running[key]

    def drop(self, contender: Contender) -> None:
        """Frees the contender's arrays."""
        if not contender.own_process:
            with contextlib.suppress(ContenderError):
                self.of(contender).ask("drop", contender.name)
        elif worker := self.running.pop(contender.name, None):
            worker.close()

    def __exit__(self, *exception: object) -> None:
        for worker in self.running.values():
            worker.close()


class _Server:
    def __init__(self) -> None:
        self.trials: dict[str, Trial] = {}

    def build(
        self, contender: Contender, workload: Workload, measures_memory: bool
    ) -> dict[str, Any]:
        if contender.install and not Path(fastoptim.__file__).is_relative_to(contender.install):
            raise RuntimeError(f"Python imported {fastoptim.__file__}, and not the baseline")
        contender.load()
        if not self.trials:
            gc.freeze()  # Otherwise the collection in each `drop` scans the whole library.
        if workload.kind != "training":
            # glibc maps fresh pages for each temporary until a larger block has been freed. Freeing
            # one now spares the peers that cost, whichever rows come first.
            np.empty(31 << 20, np.uint8)
        if measures_memory:  # What a library loads on first use is not the cost of these weights.
            build(contender, replace(workload, shapes=((100,) * len(workload.shapes[0]),)))
        before = memory.resident()
        trial = self.trials[contender.name] = build(contender, workload)
        details: dict[str, Any] = {"note": trial.note} if trial.note else {}
        if measures_memory and before:
            trial.step()  # JAX frees the check's arrays at its next call.
            memory.reset_peak()
            trial.step()
            details["bytes_per_weight"] = (memory.peak() - before) / workload.size
        return details

    def turn(self, name: str, seconds: float, statistic: str) -> dict[str, float]:
        if name not in self.trials:
            raise RuntimeError("its process ended in another contender's turn")
        return self.trials[name].turn(seconds, statistic)._asdict()

    def drop(self, name: str) -> None:
        self.trials.pop(name, None)
        gc.collect()


def _requests(connection: Connection) -> Iterator[tuple[Any, ...]]:
    with contextlib.suppress(EOFError):
        while True:
            yield connection.recv()


def _serve(connection: Connection) -> None:
    server = _Server()
    for method, *arguments in _requests(connection):
        try:
            reply = getattr(server, method)(*arguments)
        except ModuleNotFoundError as error:
            reply = "error", "missing", str(error)
        except WrongResultError as error:
            reply = "error", "wrong", str(error)
        except Exception as error:
            traceback.print_exc()
            reply = "error", "failed", f"{type(error).__name__}: {error}".splitlines()[0]
        connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
