"""Ctrl-C at any point of a step or a load leaves all of it done, or none."""

import itertools
import signal
import sys
from pathlib import Path

import pytest
import torch
from adapter_pair import give_gradients, parameters, params_of, run, snapshot, versions
from interrupting import handling_sigint

import fastoptim.torch as ft

# Python runs a signal's handler only in Python code, and these files are the ones that act.
WATCHED = (str(Path(ft.__file__).parent), str(Path(torch.optim.__file__).parent))


def interrupted_at(line, action):
    """Sends SIGINT before the given line of those that `action` runs. False if it runs fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(WATCHED) else None

    tracer = sys.gettrace()
    try:
        # A tracer, unlike a signal, can come between the end of a `with` block and its exit.
        with handling_sigint(), torch.enable_grad():
            sys.settrace(trace)
            action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


def observed(optimizer):
    rates = [group["lr"] for group in optimizer.param_groups]
    return repr((snapshot(optimizer), versions(optimizer), rates, optimizer.skipped_steps))


def assert_all_or_nothing(make, act):
    finished = make()
    act(finished)
    seen = set()
    for line in itertools.count():
        optimizer = make()
        if not interrupted_at(line, lambda: act(optimizer)):  # noqa: B023
            break
        seen.add(observed(optimizer))
    assert seen == {observed(make()), observed(finished)}


@pytest.mark.parametrize(
    ("name", "earlier_steps", "change"),
    [
        ("NAdam", 0, lambda grad: grad),
        ("NAdam", 1, lambda grad: grad),
        ("SparseAdam", 1, lambda grad: grad.to_dense().to_sparse(2)),
        ("Adam", 1, lambda grad: grad * torch.nan),
    ],
    ids=["first", "later", "gathered", "skipped"],
)
def test_a_step(name, earlier_steps, change):
    def make():
        optimizer = getattr(ft, name)(parameters([(1, 2)] * 2), lr=0.5, nonfinite="skip")
        give_gradients(run(optimizer, earlier_steps), 7)
        for p in params_of(optimizer):
            p.grad = change(p.grad)
        return optimizer

    assert_all_or_nothing(make, lambda optimizer: optimizer.step())


def test_a_load():
    saved = run(ft.Adam(parameters([(2,)] * 2), lr=0.5), 2).state_dict()

    def load(optimizer):
        optimizer.load_state_dict(saved)

    assert_all_or_nothing(lambda: run(ft.Adam(parameters([(2,)] * 2)), 1), load)
