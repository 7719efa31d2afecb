"""How `fastoptim.kernels` takes its arguments."""

import inspect
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from observing import bits, refused
from optimizer_table import each_class

import fastoptim as fo


def arrays():
    return {"p": np.ones(4), "g": np.arange(4.0), "m": np.zeros(4), "v": np.zeros(4)}


def test_arrays_go_by_position_or_by_name():
    a, b, c = arrays(), arrays(), arrays()
    fo.kernels.adam(*a.values(), step=1)
    fo.kernels.adam(**b, step=np.int32(1), betas=[0.9, 0.999])
    fo.kernels.adam(c["p"], c["g"], v=c["v"], m=c["m"], v_max=None, step=1, lr=np.array(1e-3))
    assert bits(a) == bits(b) == bits(c) != bits(arrays())


def test_an_unused_slot_may_be_left_out_before_a_used_one():
    p, s, mean = np.ones(1), np.zeros(1), np.zeros(1)
    fo.kernels.rmsprop(p, [2], s, mean=mean, centered=True, alpha=0.5)
    assert (s[0], mean[0]) == (2, 1)


def test_a_rate_that_changes_in_place_is_read_again():
    p, lr = np.zeros(1), np.array(1.0)
    fo.kernels.sgd(p, [1], lr=lr)
    lr[...] = 2
    fo.kernels.sgd(p, [1], lr=lr)
    assert_array_equal(p, -3)


def test_a_value_is_not_let_through_because_an_equal_one_was():
    fo.kernels.sgd(np.zeros(1), [1], lr=1)
    with refused(TypeError, "lr must be a real number, not True"):
        fo.kernels.sgd(np.zeros(1), [1], lr=True)


def test_none_and_rows_are_gradients_here_too():
    p, v = np.ones((3, 2)), np.zeros((3, 2))
    fo.kernels.momentum(p, None, v)
    fo.kernels.momentum(p, fo.Rows([1, 1], np.ones((2, 2))), v, lr=1, beta=0.5)
    assert_array_equal([p[:, 0], v[:, 0]], [[1, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"step": None}, TypeError, "adam() needs step=, the number of this update, from 1"),
        ({"step": 0}, ValueError, "step must be at least 1"),
        ({"step": 1.0}, TypeError, "step must be an integer"),
        ({"step": 2**63}, ValueError, "step must be at most"),
        ({"lr": math.nan}, ValueError, "lr must be finite"),
        ({"lr": lambda k: 0.1}, TypeError, "lr must be a real number"),
        ({"eps": 0}, ValueError, "eps must be finite and positive"),
        ({"clip_norm": -1}, ValueError, "clip_norm must be positive"),
        ({"grad_scale": math.inf}, ValueError, "grad_scale must be a finite number"),
        ({"ema": 0.9}, TypeError, "adam() got an unexpected keyword argument 'ema'"),
        ({"amsgrad": True}, TypeError, "state 'v_max' of parameter 'p' is needed with these"),
        ({"v_max": np.zeros(4)}, ValueError, "was given v_max, which these options do not use"),
        ({"v": np.zeros(5)}, ValueError, "state 'v' of parameter 'p' has shape (5,)"),
        ({"v": np.zeros(4, "f")}, TypeError, "has dtype float32 but must have float64"),
        ({"v": [0.0] * 4}, TypeError, "state 'v' of parameter 'p' is a list"),
        ({"v": 0}, TypeError, "state 'v' of parameter 'p' is a"),
        ({"v": np.broadcast_to(0.0, 4)}, ValueError, "state 'v' of parameter 'p' is read-only"),
        ({"p": np.ones(4, int)}, TypeError, "parameter 'p' has dtype int64"),
        (
            {"p": np.ones(4, ml_dtypes.bfloat16)},
            TypeError,
            "bfloat16 weights need an optimizer class",
        ),
        ({"g": np.ones(3)}, ValueError, "gradient 'p' has shape (3,)"),
    ],
)
def test_bad_arguments_are_refused(change, kind, message):
    given = arrays() | {"step": 1} | change
    with refused(kind, message, [a for a in given.values() if isinstance(a, np.ndarray)]):
        fo.kernels.adam(**given)


@pytest.mark.parametrize("pair", ["mv", "pv", "gm", "gp"])
def test_one_array_in_two_roles_is_refused(pair):
    given = arrays()
    given[pair[0]] = given[pair[1]]
    with refused(ValueError, "share memory", given):
        fo.kernels.adam(**given, step=1)


def test_a_wrong_number_of_arrays_is_refused():
    p, g, m, v = arrays().values()
    with refused(TypeError, "adam() missing a required argument: 'v'", p):
        fo.kernels.adam(p, g, m, step=1)
    with refused(TypeError, "momentum() too many positional arguments", p):
        fo.kernels.momentum(p, g, v, 0.01)


@each_class
def test_a_kernel_has_the_defaults_of_its_class_and_pickles(variant):
    of_class = inspect.signature(variant.cls).parameters
    of_kernel = inspect.signature(variant.kernel).parameters
    for name in of_class.keys() - {"params", "shared", "initial_accumulator_value"}:
        assert of_kernel[name].default == of_class[name].default
    assert pickle.loads(pickle.dumps(variant.kernel)) is variant.kernel
