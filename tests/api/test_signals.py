"""Signal handlers that save, and interrupts that arrive during a load."""

import contextlib
import gc
import inspect
import io
import itertools
import signal
import sys
from functools import partial

import numpy as np
import pytest
from interrupting import handling_sigint
from observing import bits, run_python, saved

import fastoptim as fo


def build(steps=0):
    params = [np.ones(300, np.float32) for _ in range(3)]
    opt = fo.NAdam(params, fo.schedules.cosine(0.1, 50), ema=0.9)
    for _ in range(steps):
        step(opt)
    return params, opt


def step(opt):
    opt.step([np.ones(300), fo.Rows([1], [1.0]), [1] * 300])


def with_a_handler_at(moment, handler, action):
    """Runs `action`, with a signal at its n-th Python call. Returns whether it got that far."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        # Python ignores an error in a generator that is being discarded.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            calls += 1
            if calls == moment:
                signal.raise_signal(signal.SIGINT)

    with handling_sigint(lambda *_: handler()):
        sys.setprofile(count)
        try:
            action()
        finally:
            sys.setprofile(None)
    return calls >= moment


ACTIONS = {
    "step": step,
    "save": saved,
    "state_dict": fo.Optimizer.state_dict,
    "load": lambda opt: opt.load(io.BytesIO(LATER)),
    "load_state_dict": lambda opt: opt.load_state_dict(LATER_STATE),
}
LATER, LATER_STATE = saved(build(3)[1]).getvalue(), build(3)[1].state_dict()


def before_and_after(action):
    params, opt = build(1)
    before = bits([params, opt])
    action(opt)
    return before, bits([params, opt])


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
def test_a_handler_saves_a_whole_run_at_any_moment(action):
    outcomes, files = before_and_after(action), []
    for moment in range(1, 10_000, 1 if action is step else 23):
        _, opt = build(1)
        if not with_a_handler_at(
            moment, lambda o=opt: files.append(saved(o)), lambda o=opt: action(o)
        ):
            break
    assert len(files) > 3
    for file in files:
        params, opt = build()
        opt.load(file)
        assert bits([params, opt]) in outcomes


def interrupt():
    raise KeyboardInterrupt


def test_an_interrupted_assignment_reads_as_it_steps():
    for moment in itertools.count(1):
        opt = fo.SGD(np.ones(1), lr=1)
        with contextlib.suppress(KeyboardInterrupt):
            with_a_handler_at(moment, interrupt, partial(setattr, opt, "weight_decay", 0.25))
            break
        opt.step([0])
        assert opt.params == 1 - opt.weight_decay
    assert moment > 10


def test_a_load_at_shutdown_ends():
    code = """
        import os, numpy as np, fastoptim as fo
        class Trainer:
            def __del__(self, write=os.write):
                self.opt.load_state_dict(self.saved)
                write(1, b"loaded")
        trainer = Trainer()
        trainer.opt = fo.Adam(np.ones(1))
        trainer.saved = trainer.opt.state_dict()
    """
    assert run_python(code) == "loaded"


# An interrupt just after `open` leaves the file for the collector to close. One inside zipfile's
# constructors leaves a half-built member, and from Python 3.13 its finalizer complains.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore:.*<zipfile:pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("to_path", [True, False])
@pytest.mark.parametrize("name", ["save", "load"])
def test_an_interrupt_at_any_moment_stays_an_interrupt(name, to_path, tmp_path):
    opt, path = fo.SGD(np.ones(2)), tmp_path / "run"
    opt.save(path)
    whole = path.read_bytes()
    for moment in itertools.count(1):
        action = partial(getattr(opt, name), path if to_path else io.BytesIO(whole))
        with contextlib.suppress(KeyboardInterrupt):
            assert not with_a_handler_at(moment, interrupt, action), "the interrupt was lost"
            break
        assert path.read_bytes() == whole
    gc.collect()  # Otherwise a later test would get those warnings.
    assert moment > 50
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["load", "load_state_dict"])
def test_an_interrupted_load_is_all_or_nothing(name):
    outcomes, interrupts = before_and_after(ACTIONS[name]), 0
    for moment in range(1, 10_000, 7):
        params, opt = build(1)
        try:
            with_a_handler_at(moment, interrupt, lambda o=opt: ACTIONS[name](o))
            break
        except KeyboardInterrupt:
            interrupts += 1
        assert bits([params, opt]) in outcomes
    assert interrupts > 10


def test_an_interrupt_while_the_file_is_copied_in_waits_for_the_end():
    params, opt = build(1)
    before = params[0].copy()

    class Interrupting(io.BytesIO):
        def read(self, size=-1):
            if (params[0] != before).any():
                signal.raise_signal(signal.SIGINT)
            return super().read(size)

    with handling_sigint(), pytest.raises(KeyboardInterrupt):
        opt.load(Interrupting(LATER))
    assert bits([params, opt]) == bits(build(3))
