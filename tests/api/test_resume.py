"""A run that is saved and loaded goes on with the same bits."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from observing import bits, refused, run_python
from optimizer_table import FULLEST, Variant, each_class

import fastoptim as fo

SHAPES = {"W": (5, 7), "wide": (9,), "narrow": (40,), "table": (11, 3), "late": (), "empty": (0, 2)}


def start(variant, state_dtype=None, fill=1.0):
    dtypes = {"wide": np.float64, "narrow": ml_dtypes.bfloat16}
    params = {k: np.full(shape, fill, dtypes.get(k, np.float32)) for k, shape in SHAPES.items()}
    params["W"] = np.asfortranarray(params["W"])
    opt = variant.build(
        params,
        lr=fo.schedules.warmup(fo.schedules.cosine(0.03, 60), 20),
        groups=[fo.Group("wide", lr=fo.schedules.exponential(0.02)), fo.Group("W", lr_scale=0.3)],
        ema=0.9,
        clip_norm=9,
        nonfinite="skip",
        state_dtype=state_dtype,
        seed=5,
    )
    return params, opt


def train(opt, steps):
    for k in steps:
        rng = np.random.default_rng(k)
        grads = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
        rows = fo.Rows(rng.integers(0, 11, 3), grads["table"][:3])
        grads["table"] = Variant(type(opt), {}).gradient(rows, SHAPES["table"])
        grads["late"] = {7: np.nan, 40: np.inf}.get(k, grads["late"] if k % 3 else None)
        if k in (10, 45):
            opt.lr_scale *= 0.7
        opt.step(grads)


def outcome(params, opt):
    with opt.averaged():
        average = bits(params)
    return bits([params, opt]), average


RUNS = [(variant, state_dtype) for variant in FULLEST for state_dtype in (None, "bfloat16")]


def resume_all(folder):
    outcomes = []
    for i, run in enumerate(RUNS):
        params, opt = start(*run, fill=99.0)
        opt.load(f"{folder}/{i}")
        train(opt, range(30, 60))
        outcomes.append(outcome(params, opt))
    with open(f"{folder}/outcomes", "wb") as file:
        pickle.dump(outcomes, file)


def test_every_optimizer_resumes_in_a_new_process(tmp_path):
    unbroken = []
    for i, run in enumerate(RUNS):
        params, opt = start(*run)
        train(opt, range(30))
        opt.save(tmp_path / str(i))
        params, opt = start(*run)
        train(opt, range(60))
        assert (opt.step_count, opt.skipped_steps) == (58, 2)
        unbroken.append(outcome(params, opt))
    run_python("import sys, test_resume; test_resume.resume_all(sys.argv[1])", tmp_path)
    assert pickle.loads((tmp_path / "outcomes").read_bytes()) == unbroken


@each_class
def test_a_snapshot_shares_nothing_with_either_optimizer(variant):
    (params, a), (other, b) = start(variant), start(variant)
    train(a, range(12))
    snapshot = a.state_dict()
    before = bits(snapshot)
    b.load_state_dict(snapshot)
    for name in params:
        other[name][...] = params[name]
    train(b, range(12, 16))
    assert bits(a) == bits(snapshot) == before
    train(a, range(12, 16))
    assert bits(snapshot) == before
    assert outcome(params, a) == outcome(other, b)


def adam(order="ab"):
    params = {name: np.ones(3) for name in order}
    return params, fo.Adam(params, ema=0.5)


def stepped():
    params, opt = adam()
    opt.step({"a": [1, 2, 3], "b": fo.Rows([1], [4])})
    return params, opt


def test_state_is_matched_by_name(tmp_path):
    params, opt = stepped()
    opt.save(tmp_path / "run")
    (other, from_file), (_, from_dict) = adam("ba"), adam("ba")
    from_file.load(tmp_path / "run")
    from_dict.load_state_dict(opt.state_dict())
    assert bits([other, from_file, from_dict]) == bits([params, opt, opt])


MISSING = object()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("optimizer", "AdamW", "it was saved by AdamW but this optimizer is Adam"),
        ("step_count", MISSING, "it lacks entry 'step_count'"),
        ("step_count", -1, "step_count must be at least 0"),
        ("skipped_steps", 2**63, "skipped_steps must be at most"),
        ("param_groups", [], "it has an unexpected entry 'param_groups'"),
        ("lr", np.nan, "lr must be finite"),
        ("lr_anchor", -1, "lr_anchor must be finite"),
        ("state", [], "the state should be a dict, not list"),
        ("state/b", MISSING, "the state lacks parameter 'b'"),
        ("state/c", {}, "the state has an unexpected parameter 'c'"),
        ("state/b", None, "the state of parameter 'b' should be a dict"),
        ("state/b/average", MISSING, "the state of parameter 'b' lacks entry 'average'"),
        ("state/b/v_max", np.ones(3), "has an unexpected entry 'v_max'"),
        ("state/b/v", np.ones(1), "'v' of parameter 'b' has shape (1,) but the optimizer's has"),
        ("state/b/v", np.ones(3, "f"), "has dtype float32 but the optimizer's has float64"),
        ("state/b/v", np.ones(3, np.float16), "has dtype float16 but"),
        ("state/b/count", 1.5, "the count of parameter 'b' must be an integer"),
        ("state/b/average_count", -1, "'average_count' of parameter 'b' must be at least 0"),
        ("lr_scale", np.inf, "lr_scale must be finite"),
        ("state/b/averaged_until", np.array([0, 2, 0]), "lies outside 0 to its count"),
        ("state/b/averaged_until", np.array([0]), "'averaged_until' of parameter 'b' has shape"),
    ],
)
def test_a_snapshot_that_does_not_fit_changes_nothing(path, value, message):
    holder = snapshot = stepped()[1].state_dict()
    *parents, key = path.split("/")
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    if value is MISSING:
        del holder[key]
    _, opt = adam()
    with refused(ValueError, message, opt):
        opt.load_state_dict(snapshot)
