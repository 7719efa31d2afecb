"""A run that is split, saved or copied equals an unbroken one, bit for bit."""

import copy
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from objectives import rosenbrock
from observing import saved

import fastoptim as fo

both = pytest.mark.parametrize("cls", [fo.LBFGS, fo.BFGS])


def start(dtype=float):
    return {"a": np.full(5, -1, dtype), "b": np.zeros((2, 3), dtype)}


def closure_of(params):
    def closure():
        loss, g = rosenbrock(np.concatenate([params["a"], params["b"].ravel()]))
        return loss, {"a": g[:5], "b": g[5:].reshape(2, 3)}

    return closure


def through_a_file(opt):
    reordered = {name: np.ones_like(opt.params[name]) for name in reversed(opt.params)}
    new = type(opt)(reordered, bounds=opt.bounds)
    assert new.load(saved(opt)) == ([], [])
    return new


def through_a_state_dict(opt):
    new, snapshot = type(opt)(copy.deepcopy(opt.params), bounds=opt.bounds), opt.state_dict()
    opt.step(closure_of(opt.params))
    new.load_state_dict(snapshot)
    return new


def with_new_arrays(opt):
    opt.params = copy.deepcopy(opt.params)
    return opt


def through_pickle(opt):
    return pickle.loads(pickle.dumps(opt))


@both
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bounds", [None, (-1, 0.6)])
@pytest.mark.parametrize(
    "resumed",
    [
        lambda o: o,
        through_a_file,
        through_a_state_dict,
        with_new_arrays,
        copy.deepcopy,
        through_pickle,
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(cls, dtype, bounds, resumed):
    expected = cls(unbroken := start(dtype), bounds=bounds).minimize(closure_of(unbroken))
    opt = cls(start(dtype), bounds=bounds)
    for steps in 0, 1, 1, 3, 7, 1000:
        opt = resumed(opt)
        result = opt.minimize(closure_of(opt.params), steps)
    assert (result.loss, opt.step_count) == (expected.loss, expected.steps)
    assert result.reason == expected.reason
    for name, array in unbroken.items():
        assert_array_equal(opt.params[name], array)


@both
def test_steps_one_by_one_and_saves_in_the_callback_change_nothing(cls):
    opt, stepped, files = cls(start()), cls(start()), []
    opt.minimize(closure_of(opt.params), 15, callback=lambda _: files.append(saved(opt)))
    stepped.load(files[3])
    for _ in range(11):
        stepped.step(closure_of(stepped.params))
    assert_array_equal(stepped.params["b"], opt.params["b"])


def test_a_trial_point_is_never_saved():
    opt = fo.LBFGS(start())
    with pytest.raises(RuntimeError, match="save in the callback"):
        opt.step(lambda: (saved(opt), closure_of(opt.params)())[1])


def trained(cls=fo.LBFGS, **options):
    opt = cls(start(), **options)
    opt.minimize(closure_of(opt.params), 12)
    return opt


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: trained(fo.BFGS), "saved by BFGS"),
        (lambda: trained(history=3), "'history' was 3 and is 10"),
        (lambda: trained(bounds=(-2, 2)), "'bounds' differs"),
        (lambda: fo.LBFGS({"a": np.ones(5)}), "lacks parameter 'b'"),
        (lambda: fo.LBFGS({"a": np.ones(5), "b": np.ones((3, 2))}), "shape of parameter 'b'"),
        (lambda: fo.LBFGS(start(np.float32)), "dtype float32"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(other, words):
    opt, twin = trained(), trained()
    with pytest.raises(ValueError, match=words):
        opt.load(saved(other()))
    assert opt.step(closure_of(opt.params)) == twin.step(closure_of(twin.params))


@both
def test_a_damaged_file_changes_nothing(cls):
    whole, opt = saved(trained(cls)).getvalue(), cls(start())
    for end in 100, len(whole) // 2, len(whole) - 5:
        with pytest.raises(ValueError, match="damaged"):
            opt.load(io.BytesIO(whole[:end]))
    position = whole.index(trained(cls).params["b"].tobytes())
    with pytest.raises(ValueError, match="damaged"):
        opt.load(io.BytesIO(whole[:position] + b"x" + whole[position + 1 :]))
    assert (opt.params["a"] == -1).all()


def test_without_strict_it_takes_adams_weights_and_a_longer_historys_newest_steps():
    adam, opt = fo.Adam({"a": np.arange(5.0), "c": np.ones(1)}), fo.LBFGS(start(), history=3)
    assert opt.load(saved(adam), strict=False) == (["b"], ["c"])
    assert_array_equal(opt.params["a"], np.arange(5))
    longer = trained()
    opt.load(saved(longer), strict=False)
    kept, given = (o.state_dict()["state"]["a"] for o in (opt, longer))
    assert_array_equal(kept["step_2"], given["step_9"])
    assert "step_3" not in kept
