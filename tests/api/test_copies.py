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
    if clone is through_joblib:
        twin[1].params = twin[0]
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


class Foreign:
    def __init__(self):
        self.memory = np.ones(1)
        self.__array_interface__ = self.memory.__array_interface__


CONTAINERS = {
    "array": lambda w: w,
    "list": lambda w: [w],
    "nested": lambda w: {"layers": ({"w": w},)},
    "dataclass": Layer,
}


@each_clone
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("length", [2, 3], ids=["whole", "part of a buffer"])
def test_a_copy_trains_the_models_array_or_points_to_params(clone, container, length):
    model = SimpleNamespace(w=np.ones(length)[:2])
    model.params = container(model.w)  # A second holder must not pass for the model's use of it.
    model.opt = fo.SGD(model.params, lr=1, momentum=0.5)
    model.opt.step(container(np.ones(2)))
    model = clone(model)
    if length == 3 or clone is through_joblib:
        model = clone(model)  # A copy of such a copy is no better.
        with refused(RuntimeError, "Assign your model's arrays to `opt.params`", model.opt):
            model.opt.step(container(np.ones(2)))
        model.opt.params = container(model.w)
    model.opt.step(container(np.ones(2)))
    assert model.w.tolist() == [-1.5, -1.5]


@pytest.mark.parametrize("clone", ["deepcopy", "pickle 2", "pickle 5"])
@pytest.mark.parametrize("view", [np.transpose, np.ravel, lambda w: w[:]])
def test_a_whole_view_works_only_if_the_model_holds_it(clone, view):
    w = np.ones((2, 3))
    model, opt = CLONES[clone]((v := view(w), fo.SGD(v, lr=1)))
    opt.step(np.ones(v.shape))
    assert not model.any()
    model, opt = CLONES[clone]((w, fo.SGD(v, lr=1)))
    with refused(RuntimeError, "was a view of another array", opt):
        opt.step(np.ones(v.shape))


def test_a_view_of_another_librarys_array_is_refused():
    opt = copy.deepcopy(fo.SGD(np.asarray(Foreign())))
    with refused(RuntimeError, "was a view of a", opt):
        opt.step([1])


@pytest.mark.parametrize("clone", ["deepcopy", "pickle 5"])
def test_a_lone_copy_works_at_once(clone):
    opt = CLONES[clone](fo.SGD([np.ones(1)], lr=1))
    opt.step([[2]])
    assert opt.params[0] == -1


def test_a_shallow_copy_keeps_the_parts_of_a_buffer():
    buffer = np.ones(3)
    copy.copy(fo.SGD(buffer[1:], lr=1)).step([1, 2])
    assert buffer.tolist() == [1, 0, -1]
