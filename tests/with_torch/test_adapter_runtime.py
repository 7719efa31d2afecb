"""Threads, fork and imports."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from adapter_pair import assert_same_bits, give_gradients, parameters, params_of, run, snapshot

import fastoptim.torch as ft


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_any_number_of_threads_gives_the_same_bits():
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            params = parameters([(300, 701), (5,)], torch.bfloat16)
            results.append(snapshot(run(ft.Adam(params, clip_norm=1.0), 2)))
    finally:
        torch.set_num_threads(usual)
    assert_same_bits(results[1:], results[:-1])


def test_python_threads_take_turns():
    shared, alone = (ft.Adam(parameters([(40_000,)])) for _ in range(2))
    for optimizer in (shared, alone):
        give_gradients(optimizer, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.step(), range(20)))
    for _ in range(20):
        alone.step()
    assert_same_bits(snapshot(shared), snapshot(alone))


def test_ctrl_c_during_the_native_call_keeps_the_new_state():
    optimizer, unbroken = (ft.Adam(parameters()) for _ in range(2))

    watched, start = params_of(optimizer)[0], parameters()[0]

    def interrupt(frame, event, _):
        """Stands in for a signal, which Python handles once the native call has returned."""
        if event == "line" and not torch.equal(watched, start):
            raise KeyboardInterrupt
        return interrupt

    give_gradients(optimizer, 0)
    tracer = sys.gettrace()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    finally:
        sys.settrace(tracer)
    assert_same_bits(snapshot(optimizer), snapshot(run(unbroken, 1)))


TEAM = """
import os, signal
import sklearn.utils  # loads another OpenMP runtime first
import torch
import fastoptim.torch as ft

def threads_after_a_step(count):
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))
    optimizer.step()
    return len(set(os.listdir("/proc/self/task")) - before)

torch.set_num_threads(1)
p = torch.nn.Parameter(torch.zeros(1 << 20))
optimizer, p.grad = ft.SGD([p], lr=1.0), torch.ones_like(p)
assert threads_after_a_step(1) == 0

# The step starts the workers that torch's next operation would have, so that starts none.
assert threads_after_a_step(3) == 2
before = set(os.listdir("/proc/self/task"))
assert p.sin().numel() and set(os.listdir("/proc/self/task")) == before

if not (child := os.fork()):
    signal.alarm(60)
    optimizer.step()
    os._exit(0 if (p.detach().numpy() == -3).all() else 1)
assert os.waitpid(child, 0)[1] == 0
print("done")
"""


def test_runs_on_torchs_team_but_not_in_a_forked_child():
    assert python(TEAM) == "done\n"


@pytest.mark.parametrize(
    ("torch_module", "message"),
    [
        ("None", "which is not installed"),
        ("types.SimpleNamespace(Tensor=object, __version__='2.9.1')", "this is torch 2.9.1"),
    ],
)
def test_a_missing_or_old_torch_is_named(torch_module, message):
    said = python(
        f"import sys, types; sys.modules['torch'] = {torch_module}\n"
        "import fastoptim\n"
        "try: import fastoptim.torch\n"
        "except ImportError as error: print(error)"
    )
    assert "needs torch 2.10 or later" in said
    assert message in said
