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


def pytest_addoption(parser):
    parser.addoption(
        "--one-runtime", action="store_true", help="only the widest instruction set, on 5 threads"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs 9 GB of memory; runs only with `-m huge`")


def pytest_collection_modifyitems(config, items):
    runtime_kept = {"isa": fo.info()["available_isas"][-1], "threads": 5}

    def is_wanted(item):
        if item.get_closest_marker("huge"):
            return "huge" in config.option.markexpr
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_other = any(given.get(name, kept) != kept for name, kept in runtime_kept.items())
        return not (config.option.one_runtime and is_other)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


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
