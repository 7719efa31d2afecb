import threading
import warnings

import pytest
import torch

from fastoptim.torch.defer import _other_threads


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """On a busy machine, each of torch's small operations waits long for its other threads. The
    tests of threads set their own number."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """torch seeds itself at random, and earlier tests draw from the same generator."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def without_daemon_threads(monkeypatch):
    """A thread that is running delays the hiding of a lazy table by a step. The tests count those
    steps, and the daemon threads of tqdm and multiprocessing may run at any moment."""
    still_in_calls = _other_threads.still_in_calls

    def without_daemons(earlier):
        daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
        return {place for place in still_in_calls(earlier) if place[0] not in daemons}

    monkeypatch.setattr(_other_threads, "still_in_calls", without_daemons)


# What some releases of torch say of their own code, or of their own classes in our comparisons.
WARNINGS_OF_TORCH = [
    "TypedStorage is deprecated",  # 2.10
    "Warning. Profiler clears events",  # 2.10
    "Optimizer.load_state_dict currently casts",  # 2.16
    "Validating sparse tensor invariants",  # 2.16
]


@pytest.fixture(autouse=True)
def without_the_warnings_of_torch():
    for message in WARNINGS_OF_TORCH:
        warnings.filterwarnings("ignore", message)  # pytest restores the filters after each test.
