"""Files in format 1 keep opening. tests/data/README.md says how they were made."""

import json
import runpy

import ml_dtypes
import numpy as np
import pytest
from array_cases import widened
from numpy.testing import assert_allclose, assert_array_equal
from observing import ROOT, bits, refused
from saved_runs import outcome, restore_weights

import fastoptim as fo

FILE = ROOT / "tests/data/checkpoint_v1.npz"
STEPS, EMA, HALVED_AT = 4, 0.5, 2
ROWS = "埋め込み/0"
# Each parameter's dtype, and how close to a float64 run its weights and state stay.
KINDS = {
    "layer.1/W": (np.float32, 1e-5),
    "7": (np.float64, 1e-13),
    ROWS: (np.float32, 1e-5),
    "narrow state": (np.float32, 0.03),
    "../narrow weights": (ml_dtypes.bfloat16, 0.03),
}


def build():
    leaves = {name: np.ones((3, 2), dtype) for name, (dtype, _) in KINDS.items()}
    params = dict(leaves)
    params[7], params["埋め込み"] = params.pop("7"), [params.pop(ROWS)]
    groups = [fo.Group("narrow state", state_dtype="bfloat16")]
    return leaves, fo.NAdam(params, lr=0.125, ema=EMA, groups=groups)


def gradient(name, k):
    """The rows that step k touches, and their gradient."""
    rows = [k % 2] if name == ROWS else [0, 1, 2]
    return rows, (np.arange(1.0, 7).reshape(3, 2) / 8 + k + len(name) / 16)[rows]


def train(opt, steps):
    for k in steps:
        grads = {name: gradient(name, k)[1] for name in KINDS if name != ROWS}
        grads[7], grads["埋め込み"] = grads.pop("7"), [fo.Rows(*gradient(ROWS, k))]
        if k == HALVED_AT:
            opt.lr *= 0.5
        opt.step(grads)


def by_reference(name, steps):
    p, m, v, average = np.ones((3, 2)), *np.zeros((3, 3, 2))
    for k in range(steps):
        rows, g = gradient(name, k)
        touched = p[rows], m[rows], v[rows]
        lr = 0.125 if k < HALVED_AT else 0.0625
        fo.reference.nadam(touched[0], g, *touched[1:], step=k + 1, lr=lr)
        p[rows], m[rows], v[rows] = touched
        average = EMA * average + (1 - EMA) * p
    return p, m, v, average / (1 - EMA**steps)


@pytest.mark.parametrize("more_steps", [0, 3])
def test_the_file_gives_the_values_of_the_reference(more_steps):
    leaves, opt = build()
    opt.load(FILE)
    train(opt, range(STEPS, STEPS + more_steps))
    assert (opt.step_count, opt.lr) == (STEPS + more_steps, 0.0625)
    state = opt.state_dict()["state"]
    with opt.averaged():
        averages = {name: leaf.copy() for name, leaf in leaves.items()}
    for name, (_, tolerance) in KINDS.items():
        found = leaves[name], state[name]["m"], state[name]["v"], averages[name]
        expected = by_reference(name, STEPS + more_steps)
        assert_allclose([*map(widened, found)], expected, rtol=tolerance, err_msg=name)


def test_numpy_alone_reads_the_same_bits():
    leaves, opt = build()
    opt.load(FILE)
    state = opt.state_dict()["state"]
    assert state["narrow state"]["v"].dtype == np.uint16
    assert_array_equal(state[ROWS]["averaged_until"], [3, 4, 0])
    with np.load(FILE, allow_pickle=False) as file:
        manifest = json.loads(file["manifest"].tobytes())
        assert (manifest["format"], manifest["version"]) == ("fastoptim checkpoint", 1)
        for name, entry in manifest["state"].items():
            read = {k: file[v] if isinstance(v, str) else v for k, v in entry.items()}
            assert read.pop("weights").tobytes() == leaves[name].tobytes()
            assert bits(read) == bits(state[name])


RECIPES = runpy.run_path(str(ROOT / "tests/data/format_1.py"))
RUNS = {run.__name__: run for run in RECIPES["RUNS"]}


def file_of(name):
    return RECIPES["FOLDER"] / f"{name}.npz"


def state_dict_in(path):
    """What `state_dict` returned when the file was saved."""
    with np.load(path) as file:
        saved = json.loads(file["manifest"].tobytes())
        del saved["format"], saved["version"]
        for entry in saved["state"].values():
            entry.update({k: file[v] for k, v in entry.items() if isinstance(v, str)})
    return saved, [entry.pop("weights") for entry in saved["state"].values()]


@pytest.mark.parametrize("route", ["file", "state dict", "saved again"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_did_in_0_1_0(name, route, tmp_path):
    params, opt = RUNS[name]()
    if route == "state dict":
        saved, weights = state_dict_in(file_of(name))
        opt.load_state_dict(saved)
        restore_weights(params, weights)
    else:
        opt.load(file_of(name))
    if route == "saved again":
        opt.save(tmp_path / "run")
        params, opt = RUNS[name]()
        opt.load(tmp_path / "run")
    RECIPES["train"](RUNS[name], params, opt, RECIPES["STEPS"])
    found = outcome(params, opt)
    with np.load(file_of("outcomes")) as outcomes:
        expected = outcomes[name]
    if name == "bfloat16":  # The draws differ. A step moves the mean by about 0.01.
        assert found[:-1].mean() == pytest.approx(expected[:-1].mean(), abs=1e-3)
        assert found[:-1].std() == pytest.approx(expected[:-1].std(), rel=0.25)
    else:
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_what_a_file_shows_to_differ_is_refused():
    params = RECIPES["pair"]()
    opt = fo.Adam({"layer": RECIPES["Layer"](*params)})
    with refused(ValueError, "lr was a schedule and is 0.001 here", params, opt):
        opt.load(file_of("namedtuples"))
    opt = fo.Adagrad(params, lambda k: 0.1, ema=0.8)
    with refused(ValueError, "lr was 0.1 and is a schedule here", params, opt):
        opt.load(file_of("rows_with_average"))
    opt = fo.Adagrad(params)
    with refused(ValueError, "has an unexpected entry 'average'", params, opt):
        opt.load(file_of("rows_with_average"))
