"""A copied or pickled optimizer trains the copied arrays, or says that it cannot."""

import copy
import dataclasses
import io
import pickle
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from observing import bits, refused
from optimizer_table import each_class
from test_resume import outcome, start, train

import fastoptim as fo


def through_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    file.seek(0)
    return joblib.load(file)


CLONES = {
    "deepcopy": copy.deepcopy,
    "pickle 2": lambda value: pickle.loads(pickle.dumps(value, 2)),
    "pickle 5": lambda value: pickle.loads(pickle.dumps(value, 5)),
    "joblib": through_joblib,
}
each_clone = pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)


@each_class
@each_clone
def test_a_copy_is_a_working_pair(variant, clone):
    pair = start(variant, "bfloat16")
    train(pair[1], range(12))
    pair[1].weight_decay = 0.2
    twin, before = clone(pair[::-1])[::-1], bits(pair)
    train(twin[1], range(12, 16))
    assert bits(pair) == before
    train(pair[1], range(12, 16))
    assert outcome(*twin) == outcome(*pair)
    assert twin[1].weight_decay == 0.2


def test_a_group_that_selects_with_a_lambda_pickles():
    p = np.ones(1)
    p, opt = pickle.loads(pickle.dumps((p, fo.SGD(p, groups=[fo.Group(lambda *_: True, lr=1)]))))
    opt.step([1])
    assert p[0] == 0


@dataclasses.dataclass
class Layer:
    w: np.ndarray


CONTAINERS = {
    "array": lambda w: w,
    "list": lambda w: [w],
    "nested": lambda w: {"layers": ({"w": w},)},
    "dataclass": Layer,
}


@each_clone
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("as_view", [False, True])
def test_a_copy_trains_the_models_array_or_points_to_params(clone, container, as_view):
    def held(model):
        return container(model.w[:] if as_view else model.w)

    model = SimpleNamespace(w=np.ones(2))
    model.opt = fo.SGD(held(model), lr=1, momentum=0.5)
    model.opt.step(container(np.ones(2)))
    model = clone(model)
    if as_view or clone is through_joblib:
        with refused(RuntimeError, "Assign your model's arrays to `opt.params`", model.opt):
            model.opt.step(container(np.ones(2)))
        model.opt.params = held(model)
    model.opt.step(container(np.ones(2)))
    assert model.w.tolist() == [-1.5, -1.5]


@each_clone
def test_holding_an_inner_container_is_enough(clone):
    layers = [{"w": np.ones(1)}, {"w": np.ones(1)}]
    layers, opt = clone((layers, fo.SGD(tuple(layers), lr=1)))
    opt.step([{"w": [1]}, {"w": [2]}])
    assert [layer["w"][0] for layer in layers] == [0, -1]


@each_clone
def test_a_lone_copy_gives_its_arrays_as_params(clone):
    opt = clone(fo.SGD([np.ones(1)], lr=1))
    opt.step([2 * opt.params[0]])
    assert opt.params[0] == -1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"a": np.ones(1)}, "parameter 'a' has shape (1,)"),
        ({"a": np.ones((2, 1))}, "parameter 'a' has shape (2, 1)"),
        ({"a": np.ones(2, np.float32)}, "parameter 'a' has dtype float32"),
    ],
)
def test_params_that_do_not_fit_are_refused(params, message):
    old = {"a": np.ones(2)}
    opt = fo.SGD(old, lr=1)
    with refused((TypeError, ValueError), message, opt):
        opt.params = params
    opt.step({"a": [1, 1]})
    assert opt.params is old
    assert not old["a"].any()
