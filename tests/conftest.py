import os

# The tests' products are small, and BLAS threads that spin for them slow a busy machine down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

import fastoptim as fo
from fastoptim._core import runtime

# The fixtures below only choose a setting, so one may serve all of a test's examples.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs 9 GB of memory; runs only with `-m huge`")


def pytest_collection_modifyitems(config, items):
    if "huge" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("huge")])
        items[:] = [i for i in items if not i.get_closest_marker("huge")]


@pytest.fixture
def restore_runtime():
    """Lets a test change the instruction set and the number of threads."""
    isa, threads = runtime.get_isa(), fo.get_num_threads()
    yield
    runtime.set_isa(isa)
    fo.set_num_threads(threads)


@pytest.fixture(params=fo.info()["available_isas"])
def isa(request, restore_runtime):
    """Runs the test on each instruction set of this CPU."""
    runtime.set_isa(request.param)
    return request.param


@pytest.fixture(params=[1, 2, 5], ids="{}threads".format)
def threads(request, restore_runtime):
    """Runs the test on one thread, on two, and on a number that divides the work unevenly."""
    fo.set_num_threads(request.param)
    return request.param
