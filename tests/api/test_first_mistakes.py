"""The mistakes that a newcomer makes get a message that names the remedy."""

import dataclasses

import numpy as np
import pytest
from observing import refused

import fastoptim as fo


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    activation: str


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([{"params": [np.ones(1)], "lr": 0.1}], "groups=[fastoptim.Group(select, lr=...)]"),
        ((p for p in [np.ones(1)]), "use fastoptim.torch"),
        (Layer(np.ones(1), "relu"), "leave out what is not a parameter"),
    ],
)
def test_what_is_not_a_container_of_arrays(params, message):
    with refused(TypeError, message):
        fo.Adam(params)


@pytest.mark.parametrize("container", [np.array, list, lambda a: {"w": np.array(a)}])
def test_the_parameters_passed_to_step(container):
    opt = fo.SGD(params := container([np.full(3, 1234.0)]))
    with pytest.raises(TypeError, match=r"write opt\.step\(grads\)") as error:
        opt.step(params, params)
    assert "1234" not in str(error.value)


@pytest.mark.parametrize("cls", [fo.Adafactor, fo.LAMB])
def test_a_gradient_past_a_rules_own_limit(cls):
    opt = cls(np.ones((2, 2), np.float32))
    with refused(FloatingPointError, "past this rule's limit", opt):
        opt.step(np.full((2, 2), 1e15))
