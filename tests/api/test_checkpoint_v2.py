"""Files and state dicts in format 2 keep opening. tests/data/README.md says how they were made."""

import runpy

import numpy as np
import pytest
from observing import ROOT, saved
from saved_runs import SAVED_AT, STEPS, assert_same_outcome, outcome, restore_weights

RECIPES = runpy.run_path(str(ROOT / "tests/data/format_2.py"))
RUNS, FOLDER = RECIPES["RUNS"], RECIPES["FOLDER"]
each_run = pytest.mark.parametrize("name", RUNS)

# The runs whose bits may differ from 0.2.0's. Schedule-free may keep its second sequence in another
# form, and a frozen parameter's average may take its steps one by one or all at once.
TOLERANCES = {
    "schedule_free": 2e-6,
    "schedule_free_not_started": 2e-6,
    "schedule_free_bfloat16": 0.03,
    "frozen_from_the_start_with_average": 5e-7,
    "frozen_after_training_with_average": 5e-7,
}


def snapshot_of(name):
    """The state dict, and the weights that go with it."""
    with (FOLDER / "state_dicts.pickle").open("rb") as file:
        return RECIPES["SnapshotReader"](file).load()[name]


def check(name, params, opt, until):
    RUNS[name].train(opt, until)
    with np.load(FOLDER / "outcomes.npz") as outcomes:
        expected = outcomes[f"{name} {until}"]
    is_narrow = "int8" in name or "bfloat16" in name
    assert_same_outcome(outcome(params, opt), expected, TOLERANCES.get(name, 0), is_narrow)


@each_run
@pytest.mark.parametrize("route", ["file", "weights first", "weights last"])
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("until", [SAVED_AT, STEPS])
def test_a_run_goes_on_as_it_did_in_0_2_0(name, route, saved_again, until):
    params, opt = RUNS[name].build(SAVED_AT)
    state_dict, weights = snapshot_of(name)
    if route == "file":
        assert opt.load(FOLDER / f"{name}.npz") == ([], [])
    elif route == "weights first":
        restore_weights(params, weights)
        opt.load_state_dict(state_dict)
    else:
        opt.load_state_dict(state_dict)
        restore_weights(params, weights)
    if saved_again:
        file = saved(opt)
        params, opt = RUNS[name].build(SAVED_AT)
        opt.load(file)
    assert opt.step_count == SAVED_AT
    check(name, params, opt, until)


@each_run
def test_a_state_dict_replaces_all_of_a_later_state(name):
    params, opt = RUNS[name].build(0)
    RUNS[name].train(opt, STEPS)
    state_dict, weights = snapshot_of(name)
    opt.groups = RUNS[name].groups(SAVED_AT)
    opt.load_state_dict(state_dict)
    restore_weights(params, weights)
    check(name, params, opt, STEPS)


@each_run
def test_the_weights_alone_would_not_pass(name):
    params, opt = RUNS[name].build(SAVED_AT)
    state_dict, weights = snapshot_of(name)
    opt.load_state_dict(opt.state_dict() | {"step_count": state_dict["step_count"]})
    restore_weights(params, weights)
    RUNS[name].train(opt, STEPS)
    with np.load(FOLDER / "outcomes.npz") as outcomes:
        difference = outcome(params, opt) - outcomes[f"{name} {STEPS}"]
    assert abs(difference).max() > max(0.01, 2 * TOLERANCES.get(name, 0))
