import inspect
import math
import pickle

import numpy as np
import pytest
from observing import refused

from fastoptim import schedules as s

VALUES = [
    (s.inverse_time(0.2, 1), {0: 0.2, 1: 0.1, 3: 0.05}),
    (s.inverse_time(0.2, 0.5, steps_per_epoch=10), {9: 0.2, 20: 0.1, 29: 0.1}),
    (s.exponential(2), {0: 2, 1: 1.9, 2: 1.805, 10**9: 0}),
    (s.exponential(2, rate=0.5, steps_per_epoch=3), {2: 2, 3: 1, 6: 0.5}),
    (s.inverse_sqrt(1), {0: 1, 3: 0.5, 99: 0.1}),
    (s.inverse_sqrt(1, scale=3, steps_per_epoch=2), {1: 3, 6: 1.5, 7: 1.5}),
    (s.piecewise([2, 5], [3, 2, 1]), {0: 3, 1: 3, 2: 2, 4: 2, 5: 1, 10**9: 1}),
    (s.piecewise(np.array([0]), np.array([3.0, 2.0])), {0: 2}),
    (s.linear(1, 3, 4), {0: 1, 1: 1.5, 4: 3, 99: 3}),
    (s.cosine(2, 6), {0: 2, 2: 1.5, 3: 1, 4: 0.5, 6: 0, 7: 0, 12: 0}),
    (s.cosine(3, 6, end=1), {0: 3, 3: 2, 6: 1, 99: 1}),
    (s.one_cycle(25, 10), {0: 1, 1: 13, 2: 25, 9: 1e-4, 99: 1e-4}),
    (s.one_cycle(25, 5, warmup_fraction=1), {0: 1, 2: 13, 4: 25, 99: 25}),
    (s.warmup(s.linear(2, 0, 2), 4), {0: 0, 1: 0.5, 3: 1.5, 4: 2, 5: 1, 6: 0}),
    (s.warmup(2, 2), {0: 0, 1: 1, 2: 2, 99: 2}),
    (s.warmup(s.linear(2, 0, 2), 0), {0: 2, 1: 1}),
]


@pytest.mark.parametrize(("schedule", "values"), VALUES, ids=lambda v: str(v)[:40])
def test_closed_forms_in_any_order_and_after_a_round_trip(schedule, values):
    for twin in (schedule, pickle.loads(pickle.dumps(schedule)), eval(repr(schedule), vars(s))):
        for k in [*values, *reversed(values)]:
            assert twin(k) == twin(np.int64(k)) == pytest.approx(values[k], rel=1e-14, abs=0)
            assert type(twin(k)) is float


def test_a_schedule_has_the_signature_of_a_function():
    assert list(inspect.signature(s.cosine(0.1, 5)).parameters) == ["k"]


def test_every_schedule_has_values_above():
    assert {repr(schedule).partition("(")[0] for schedule, _ in VALUES} == set(s.__all__)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 10])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 1])
def test_a_very_short_cycle_stays_in_range(steps, fraction):
    assert all(0 < s.one_cycle(1, steps, fraction)(k) <= 1 for k in range(steps + 2))


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: s.inverse_time(-1, 1), ValueError, "lr must be finite and at least 0"),
        (lambda: s.inverse_time(1, -1), ValueError, "decay_rate must be"),
        (lambda: s.inverse_sqrt(1, steps_per_epoch=0), ValueError, "steps_per_epoch must be at"),
        (lambda: s.exponential(1, 0), ValueError, "rate must be finite and positive"),
        (lambda: s.exponential(1, 2)(5000), ValueError, "overflows at step 5000"),
        (lambda: s.piecewise([1], [1]), ValueError, "1 boundaries need 2 values, not 1"),
        (lambda: s.piecewise([2, 2], [3, 2, 1]), ValueError, "boundaries must increase"),
        (lambda: s.piecewise([2], [1, math.nan]), ValueError, "a value must be finite"),
        (lambda: s.linear(1, -1, 5), ValueError, "end must be"),
        (lambda: s.cosine(1, 0), ValueError, "steps must be at least 1"),
        (lambda: s.cosine(1, 2.5), TypeError, "steps must be an integer, not 2.5"),
        (lambda: s.cosine(1, 5)(-1), ValueError, "the step number must be at least 0"),
        (lambda: s.one_cycle(1, 5, 30), ValueError, "warmup_fraction must be between 0 and 1"),
        (lambda: s.warmup(-1, 5), ValueError, "lr must be finite and at least 0"),
        (lambda: s.warmup(5, s.cosine(1, 5)), TypeError, "steps must be an integer"),
    ],
)
def test_bad_arguments_are_refused(make, kind, message):
    with refused(kind, message):
        make()


def test_warm_ups_nest_only_so_deep():
    schedule = s.cosine(1, 5)
    for _ in range(64):
        schedule = s.warmup(schedule, 1)
    assert schedule(64) == 1
    with refused(ValueError, "warm-ups are nested more than 64 deep"):
        s.warmup(schedule, 1)
