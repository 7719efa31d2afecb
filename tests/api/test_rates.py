"""What rate each group's next step uses, under schedules and assignments to `opt.lr`."""

import copy
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from observing import refused

import fastoptim as fo
from fastoptim.schedules import cosine, exponential, linear, warmup


class Probe:
    """SGD from weights of 0 with gradients of -1, so that each weight ends as its rate."""

    def __init__(self, lr, *overrides):
        self.weights = [np.zeros(()) for _ in range(1 + len(overrides))]
        groups = [fo.Group(str(i + 1), **group) for i, group in enumerate(overrides)]
        self.opt = fo.SGD(self.weights, lr, groups=groups)

    def step(self):
        for weight in self.weights:
            weight[...] = 0
        self.opt.step([-1] * len(self.weights))
        return [float(weight) for weight in self.weights]

    def rates(self, steps):
        return [self.step()[0] for _ in range(steps)]


def test_a_schedule_gets_the_number_of_completed_steps():
    probe = Probe(lambda k: np.float32(k + 1))
    assert probe.rates(3) == [1, 2, 3]
    assert (probe.opt.lr, probe.opt.step_count) == (4, 3)


def test_a_skipped_step_does_not_advance_the_schedule():
    opt = fo.SGD(np.zeros(1), lambda k: k + 1, nonfinite="skip")
    opt.step([math.nan])
    assert (opt.lr, opt.step_count, opt.skipped_steps) == (1, 0, 1)


@pytest.mark.parametrize(
    ("value", "kind"),
    [(-0.1, ValueError), (math.nan, ValueError), (math.inf, ValueError), (None, TypeError)],
)
@pytest.mark.parametrize("in_group", [False, True])
def test_nonsense_from_a_schedule_is_refused(value, kind, in_group):
    def schedule(k):
        return value if k else 0.1

    probe = Probe(0.1, {"lr": schedule}) if in_group else Probe(schedule)
    probe.step()
    with refused(kind, "the lr that the schedule gives at step 1", probe.weights, probe.opt):
        probe.opt.step([1] * len(probe.weights))


def test_a_schedules_own_error_reaches_the_caller():
    opt = fo.SGD(np.zeros(1), lambda k: k.missing)
    with pytest.raises(AttributeError, match="missing"):
        _ = opt.lr


def test_halving_reaches_every_kind_of_group():
    probe = Probe(1.0, {"lr": 4}, {"lr_scale": 8}, {"lr": lambda k: 16 * (k + 1)}, {"maximize": 0})
    assert probe.step() == [1, 4, 8, 16, 1]
    probe.opt.lr *= 0.5
    assert probe.step() == [0.5, 2, 4, 16, 0.5]
    probe.opt.lr *= 0.5
    assert probe.step() == [0.25, 1, 2, 12, 0.25]


def test_the_optimizers_schedule_moves_lr_scale_but_not_a_groups_own_rate():
    probe = Probe(exponential(1, 0.5), {"lr": 4}, {"lr_scale": 8})
    assert [probe.step(), probe.step()] == [[1, 4, 8], [0.5, 4, 4]]


@pytest.mark.parametrize("when", [0, 1, 4, 10, 25])
def test_lr_scale_scales_the_rest_of_the_schedule(when):
    schedule = warmup(cosine(0.3, 20), 10)
    probe = Probe(schedule)
    probe.rates(when)
    probe.opt.lr_scale *= 0.5
    assert probe.opt.lr == schedule(when) / 2
    assert probe.rates(30) == [schedule(when + k) / 2 for k in range(30)]


@pytest.mark.parametrize("lr", [0.0, 1.0, lambda k: 1.0])
def test_lr_scale_reaches_every_kind_of_group(lr):
    probe = Probe(lr, {"lr": 4}, {"lr_scale": 8}, {"lr": lambda k: 16})
    plain = probe.step()
    for scale in (0.5, 0, 3, 1):
        probe.opt.lr_scale = scale
        assert probe.step() == [scale * rate for rate in plain]


def test_lr_scale_and_an_assigned_number_combine():
    probe = Probe(1.0, {"lr": 4})
    probe.opt.lr_scale = 0.5
    probe.opt.lr *= 0.5
    assert (probe.step(), probe.opt.lr_scale) == ([0.25, 1], 0.5)
    probe.opt.lr_scale = 1
    assert probe.step() == [0.5, 2]
    probe.opt.lr_scale = 0
    with refused(ValueError, "the rate cannot be 0.1 while opt.lr_scale is 0", probe.opt):
        probe.opt.lr = 0.1


@pytest.mark.parametrize("scale", [-1, math.nan, math.inf, None, True])
def test_a_bad_lr_scale_is_refused(scale):
    opt = Probe(1.0).opt
    with refused((TypeError, ValueError), "lr_scale must be", opt):
        opt.lr_scale = scale


def test_reduce_on_plateau_does_not_end_a_warm_up():
    schedule = warmup(cosine(0.3, 20), 10)
    probe = Probe(schedule)
    plateau = fo.training.ReduceOnPlateau(probe.opt, factor=0.5, patience=1)
    while probe.opt.lr == schedule(probe.opt.step_count):
        probe.step()
        plateau.update(1.0)
        assert probe.opt.step_count < 10
    k = probe.opt.step_count
    assert probe.rates(30) == pytest.approx([schedule(k + i) / 2 for i in range(30)], rel=1e-15)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_a_number_is_refused_under_a_schedule(steps):
    probe = Probe(warmup(linear(1, 0, 2), 2))
    probe.rates(steps)
    offer = "`opt.lr_scale *= 0.5`, or leave it with `opt.lr = lambda k: x`"
    with refused(ValueError, offer, probe.opt):
        probe.opt.lr *= 0.5


def test_a_pause_at_zero_keeps_the_proportions():
    probe = Probe(1.0, {"lr": 4})
    probe.opt.lr = 0
    assert probe.step() == [0, 0]
    probe.opt.lr = 0.5
    assert probe.step() == [0.5, 2]


def test_an_assignment_that_would_miss_a_group_is_refused():
    probe = Probe(0.0, {"lr": 4})
    with refused(ValueError, "cannot be scaled in proportion to it; give them lr_scale", probe.opt):
        probe.opt.lr *= 0.5


def test_assigning_a_schedule_starts_afresh():
    probe = Probe(exponential(1, 0.5), {"lr": 4})
    probe.opt.lr_scale *= 0.5
    probe.step()
    probe.opt.lr = lambda k: 3
    assert [probe.step(), probe.step()] == [[3, 4]] * 2


@given(
    st.sampled_from([0.0, 0.3]),
    st.floats(1e-3, 10),
    st.lists(st.none() | st.just(0.0) | st.floats(1e-9, 10), max_size=10),
)
def test_an_assigned_number_reads_back_is_used_and_survives_a_resume(lr, factor, assignments):
    probe = Probe(lr, {"lr_scale": 0.1})
    for number in assignments:
        probe.opt.lr_scale *= factor
        if number is not None:
            probe.opt.lr = number
            assert probe.opt.lr == number
        expected = probe.opt.lr
        resumed, twin = Probe(lr, {"lr_scale": 0.1}), copy.deepcopy(probe)
        resumed.opt.load_state_dict(probe.opt.state_dict())
        assert [resumed.step() for _ in range(4)] == [twin.step() for _ in range(4)]
        assert probe.step() == [expected, 0.1 * expected]


def test_a_numeric_rate_is_restored_whatever_the_optimizer_was_built_with():
    probe, other = Probe(1.0, {"lr": 4}), Probe(7.0, {"lr": 4})
    other.opt.load_state_dict(probe.opt.state_dict())
    assert other.step() == [1, 4]
    probe.opt.lr *= 0.5
    other = Probe(7.0, {"lr": 4})
    other.opt.load_state_dict(probe.opt.state_dict())
    other.opt.lr *= 0.5
    assert other.step() == [0.25, 1]


def test_loading_undoes_a_later_assignment():
    probe = Probe(exponential(1, 0.5))
    snapshot = probe.opt.state_dict()
    probe.opt.lr_scale = 9
    probe.opt.load_state_dict(snapshot)
    assert probe.rates(2) == [1, 0.5]


@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_group_has_the_rate_written_in_it_whatever_lr_was_assigned_before(scale):
    def moves(opt):
        before = np.concatenate(opt.params)
        opt.step([[1]] * 3)
        return before - np.concatenate(opt.params)

    opt = fo.SGD(list(np.zeros((3, 1))), lr=8)
    opt.lr_scale = scale
    opt.lr = 2
    opt.groups = [fo.Group("1", lr=3)]
    assert moves(opt).tolist() == [2, 3 * scale, 2]

    opt.lr = 1
    opt.groups = [*opt.groups, fo.Group("2", lr_scale=5)]
    with pytest.raises(ValueError, match=r"has scaled the groups' own rates by 0\.5"):
        opt.groups = [*opt.groups, fo.Group("0", lr=7)]
    resumed = fo.SGD(list(np.zeros((3, 1))), groups=opt.groups)
    resumed.load_state_dict(opt.state_dict())
    assert moves(opt).tolist() == moves(resumed).tolist() == [1, 1.5 * scale, 5]
