"""Threads, fork and imports."""

from concurrent.futures import ThreadPoolExecutor

import deferred_twins
import pytest
import torch
from adapter_pair import assert_same_bits, give_gradients, parameters, run, snapshot
from observing import run_python

import fastoptim.torch as ft


def dense_steps():
    return run(ft.Adam(parameters([(300, 701), (5,)], torch.bfloat16), clip_norm=1.0), 2)


def steps_with_reductions():
    return run(ft.Adafactor(parameters([(300, 701), (5,)], torch.float32), ema=0.9), 2)


def deferred_step():
    layer = deferred_twins.network()[0]
    ft.defer_gradients(layer)
    # The factors are given, since torch's own products may depend on its threads.
    layer(deferred_twins.batch()).backward(deferred_twins.batch(1)[:, : deferred_twins.OUTPUTS])
    optimizer = ft.Adam([layer.weight], clip_norm=1.0)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("train", [dense_steps, steps_with_reductions, deferred_step])
def test_any_number_of_threads_gives_the_same_bits(train):
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(snapshot(train()))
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


TEAM = """
import os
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
subnormal = torch.full_like(p, 1e-40)
assert threads_after_a_step(1) == 0

# The step starts the workers that torch's next operation would have, so that starts none.
assert threads_after_a_step(3) == 2
before = set(os.listdir("/proc/self/task"))
product = subnormal * 1.0
assert set(os.listdir("/proc/self/task")) == before
print(int((product.view(torch.int32) == 0).sum()))
"""


def test_runs_on_torchs_threads_and_leaves_them_their_subnormals():
    assert run_python(TEAM) == "0"


FORK = """
import os, signal, threading
import torch

torch.set_num_threads(2)
p = torch.nn.Parameter(torch.zeros(1 << 10, 1 << 8))
dense = torch.ones_like(p)  # starts torch's threads
sparse = dense.to_sparse()
torch.optim.SGD([p])  # imports the rest of torch once, and not in each child

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(240)  # ends a child that hangs
        work()
        assert torch.get_num_threads() == 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def first_steps():
    import fastoptim.torch as ft

    for name in (name for name in ft.__all__ if hasattr(getattr(ft, name), "_spec")):
        p.grad = sparse if name in ("SparseAdam", "Adagrad") else dense
        optimizer, p.data[-1, -1] = getattr(ft, name)([p]), 0
        getattr(optimizer, "train", int)()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        assert p[-1, -1].item() < 0

in_a_child(first_steps)
import fastoptim.torch as ft
in_a_child(first_steps)

# Another thread is inside a step at the fork.
inside, done = threading.Event(), threading.Event()

class SlowRate:
    def __float__(self):
        inside.set()
        done.wait()
        return 1.0

def step_at_a_plain_rate():
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()

optimizer, p.grad = ft.Adam([p]), dense
optimizer.step()
optimizer.param_groups[0]["lr"] = SlowRate()
threading.Thread(target=optimizer.step, daemon=True).start()
inside.wait()
in_a_child(step_at_a_plain_rate)
print("done")
"""


def test_a_forked_child_finishes_whenever_it_imports_and_first_steps():
    assert run_python(FORK) == "done"


@pytest.mark.parametrize(
    ("torch_module", "message"),
    [
        ("None", "which is not installed"),
        ("types.SimpleNamespace(Tensor=object, __version__='2.9.1')", "2.9.1 (run `pip install"),
    ],
)
def test_a_missing_or_old_torch_is_named(torch_module, message):
    said = run_python(
        f"import sys, types; sys.modules['torch'] = {torch_module}\n"
        "import fastoptim\n"
        "try: import fastoptim.torch\n"
        "except ImportError as error: print(error)"
    )
    assert "needs torch 2.10 or later" in said
    assert message in said


def test_a_plain_step_imports_neither_deferral_nor_the_private_names_of_sharding():
    code = """
        import sys, torch, fastoptim.torch as ft
        p = torch.ones(1, requires_grad=True)
        p.sum().backward()
        ft.AdamW([p], clip_norm=1, ema=0.9).step()
        print([name for name in sys.modules if name.startswith("fastoptim") and "_private" in name])
        assert "fastoptim.torch.defer" not in sys.modules
        assert ft.defer_gradients is sys.modules["fastoptim.torch.defer"].defer_gradients
    """
    assert run_python(code) == "['fastoptim.torch._private']"
