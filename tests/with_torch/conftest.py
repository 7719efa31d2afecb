import warnings

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """On a busy machine, each of torch's small operations waits long for its other threads. The
    tests of threads set their own number."""
    torch.set_num_threads(1)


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
