"""Importing, the settings in the environment, and the default thread count."""

import importlib.metadata
import os
import textwrap

import pytest
from observing import refused, run_python

import fastoptim as fo
from fastoptim import _runtime
from fastoptim._runtime.cores import usable_cores


def test_info(restore_runtime):
    fo.set_num_threads(3)
    info = fo.info()
    assert info["threads"] == fo.get_num_threads() == 3
    assert info["isa"] in info["available_isas"]
    assert info["version"] == fo.__version__ == importlib.metadata.version("fastoptim")


def test_the_module_prints_info():
    isas = fo.info()["available_isas"]
    code = "import runpy; runpy.run_module('fastoptim', run_name='__main__')"
    output = run_python(code, FASTOPTIM_ISA=isas[0], FASTOPTIM_NUM_THREADS="7")
    expected = {f"isa: {isas[0]}", "threads: 7", f"available_isas: {', '.join(isas)}"}
    assert expected <= set(output.splitlines())


def test_import_needs_numpy_alone():
    code = """
        import sys
        sys.modules["threadpoolctl"] = None
        import numpy as np
        before = set(sys.modules)
        import fastoptim as fo
        from fastoptim import *
        fo.Adam(np.ones(3), state_dtype="bfloat16").step(np.ones(3))
        new = {name.partition(".")[0] for name in sys.modules.keys() - before}
        print(*(n for n in new - sys.stdlib_module_names - {"numpy"} if "cython" not in n))
    """
    assert run_python(code) == "fastoptim"


def test_every_public_name_is_there():
    assert {"reference", "training", "curvature", "constrained"} <= set(fo.__all__) <= set(dir(fo))
    assert all(getattr(fo, name) for name in fo.__all__)
    assert not hasattr(fo, "Adamm")


@pytest.mark.parametrize(
    ("n", "kind"), [(0, ValueError), (-1, ValueError), (2**40, ValueError), (2.0, TypeError)]
)
def test_a_bad_thread_count_is_refused(n, kind):
    before = fo.get_num_threads()
    with refused(kind, "the thread count must be"):
        fo.set_num_threads(n)
    assert fo.get_num_threads() == before


@pytest.fixture
def info_under(monkeypatch, restore_runtime):
    def configure(**variables):
        for name in ("FASTOPTIM_NUM_THREADS", "FASTOPTIM_ISA", "OMP_NUM_THREADS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        _runtime.configure_from_environment()
        return fo.info()

    return configure


@pytest.mark.parametrize(
    ("ours", "openmp", "threads"),
    [("13", "17", 13), ("", "17", 17), ("", " 17,2", 17), ("99999", "", 1024)]
    + [("", unusable, None) for unusable in ("", "0", "-1", "auto")],
)
def test_thread_variables(info_under, ours, openmp, threads):
    info = info_under(FASTOPTIM_NUM_THREADS=ours, OMP_NUM_THREADS=openmp)
    assert info["threads"] == (threads or min(usable_cores(), len(os.sched_getaffinity(0))))


@pytest.mark.parametrize("value", ["0", "-2", "two", "1.5"])
def test_our_own_thread_variable_is_checked(info_under, value):
    with refused(ValueError, f"FASTOPTIM_NUM_THREADS must be a positive integer, not {value!r}"):
        info_under(FASTOPTIM_NUM_THREADS=value)


def test_the_best_instruction_set_is_the_default_and_any_can_be_forced(info_under):
    isas = fo.info()["available_isas"]
    assert [info_under(FASTOPTIM_ISA=isa)["isa"] for isa in isas] == isas
    assert info_under()["isa"] == isas[-1]


def test_an_unknown_instruction_set_stops_the_import():
    error = run_python("import fastoptim", status=1, FASTOPTIM_ISA="mmx")
    assert f"FASTOPTIM_ISA must be one of {fo.info()['available_isas'][0]!r}" in error


LARGE_STEP = """
import os, signal, threading, numpy as np, fastoptim as fo
others = set(os.listdir("/proc/self/task"))
cpus = os.sched_getaffinity(0)
default = fo.get_num_threads()

def step(mask=None):
    "Returns the workers' thread ids after a step by a caller with this mask."
    if mask:
        os.sched_setaffinity(0, mask)
    fo.SGD(np.ones(2**20), lr=1.0).step(np.ones(2**20))
    others.add(str(threading.get_native_id()))
    return [int(task) for task in set(os.listdir("/proc/self/task")) - others]

def cpus_of(workers):
    return set().union(*map(os.sched_getaffinity, workers))
"""


def run_after_setup(code, before="", **variables):
    run_python(before + LARGE_STEP + textwrap.dedent(code), **variables)


def test_the_default_count_follows_the_callers_mask_as_it_changes():
    run_after_setup("""
        import threadpoolctl
        with threadpoolctl.threadpool_limits(1):
            pass
        assert not step({max(cpus)}) and fo.get_num_threads() == 1
        assert bool(step(cpus)) == (default > 1) and fo.get_num_threads() == default
    """)


def test_the_mask_at_import_is_not_kept():
    before = """
import os
cpus = os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(cpus)])
import fastoptim
assert fastoptim.get_num_threads() == 1
os.sched_setaffinity(0, cpus)
"""
    cores = min(usable_cores(), len(os.sched_getaffinity(0)))
    run_after_setup(f"assert default == {cores} and bool(step()) == (default > 1)", before)


@pytest.mark.parametrize("threads", ["", "3"])
def test_workers_stay_within_the_callers_mask(threads):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        step()
        with ThreadPoolExecutor(1) as another:
            for cpu in (max(cpus), min(cpus)):
                assert cpus_of(another.submit(step, {cpu}).result()) <= {cpu}
            for cpu in (max(cpus), min(cpus)):
                assert cpus_of(step({cpu})) <= {cpu}
    """
    run_after_setup(code, FASTOPTIM_NUM_THREADS=threads)


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({"FASTOPTIM_NUM_THREADS": "3", "OMP_PROC_BIND": "true"}, 2),
        ({"OMP_NUM_THREADS": "3", "OMP_PROC_BIND": "false"}, 2),
        ({"OMP_NUM_THREADS": "3", "OMP_PROC_BIND": "close"}, 0),
        ({"OMP_NUM_THREADS": "3", "OMP_PLACES": "cores"}, 0),
    ],
)
def test_threads_share_a_cpu_only_when_told_to(variables, workers):
    run_after_setup(f"assert len(step({{max(cpus)}})) == {workers}", **variables)


def test_workers_block_interrupts_and_not_faults():
    code = """
        import time
        (worker,) = step()
        # A thread starts with every signal blocked, until it first runs.
        while "State:\\tS" not in (status := open(f"/proc/self/task/{worker}/status").read()):
            time.sleep(0.001)
        bits = int(status.partition("SigBlk:")[2].split()[0], 16)
        blocked = {number for number in signal.Signals if bits >> number - 1 & 1}
        assert signal.SIGINT in blocked
        assert not blocked & {signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL}
    """
    run_after_setup(code, FASTOPTIM_NUM_THREADS="2")


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/", {"cpu.max": "100000 0"}, 16),
        ("0::/", {"cpu.max": "nonsense"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/pod/job", {"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "4000 1000"}, 4),
        ("0::/pod/job", {"other/cpu.max": "100000 100000"}, 16),
        ("0::/my job:1", {"my job:1/cpu.max": "300000 100000"}, 3),
        ("0::/host/path", {"cpu.max": "300000 100000"}, 3),
        ("4:cpu,cpuacct:/job\n0::/", v1("cpu,cpuacct/job", "300000"), 3),
        ("4:cpuacct,cpu:/docker/abc", v1("cpu", "500000"), 5),
        ("4:cpu:/job", v1("cpu/job", "-1"), 16),
        ("5:cpuset:/job\n4:cpu:/", v1("cpu/job", "100000"), 16),
        (None, {}, 16),
    ],
)
def test_the_default_obeys_cgroup_quotas(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership} if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("imports", ["fastoptim, threadpoolctl", "threadpoolctl, fastoptim"])
def test_threadpoolctl_lists_and_limits_the_pool(imports):
    code = f"""
        import {imports}
        (pool,) = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "fastoptim"]
        print(pool["num_threads"], pool["version"])
        for user_api in (None, "fastoptim", "blas"):
            with threadpoolctl.threadpool_limits(2, user_api):
                print(fastoptim.get_num_threads())
        print(fastoptim.get_num_threads())
    """
    output = run_python(code, FASTOPTIM_NUM_THREADS="5")
    assert output.split() == ["5", fo.__version__, "2", "2", "5", "5"]


def test_a_step_without_memory_can_be_tried_again():
    code = """
        import resource, numpy as np, fastoptim as fo
        opt = fo.SGD(np.zeros(2**24, np.float32), lr=1)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        opt.accumulate(fo.Rows(np.arange(2**21), np.ones(2**21, np.float32)))
        resource.setrlimit(resource.RLIMIT_AS, (1, limits[1]))
        try:
            opt.step(None)
        except MemoryError:
            resource.setrlimit(resource.RLIMIT_AS, limits)
            opt.step(None)
            print(opt.params.sum() / 2**21)
    """
    assert run_python(code) == "-1.0"
