import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """On a busy machine, each of torch's small operations waits long for its other threads. The
    tests of threads set their own number."""
    torch.set_num_threads(1)
