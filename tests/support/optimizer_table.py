"""The one table of optimizers and their options, which the shared tests run over.

A new class needs a row here; test_optimizer_table.py fails until it has one.
"""

import inspect
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest

import fastoptim as fo
from fastoptim import reference

_ADAM = [
    {"betas": (0.5, 0.9), "eps": 1e-3},
    {"betas": (0.8, 0.6), "amsgrad": True},
    {"bias_correction": False},
    {"eps_mode": "inside", "eps": 1e-3},
    {"eps_mode": "uncorrected", "eps": 1e-3},
    {"eps_mode": "inside", "eps": 1e-3, "amsgrad": True, "bias_correction": False},
]

# Every class also runs with its defaults, and with weight decay.
OPTIONS = {
    fo.SGD: [
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.3},
        {"dampening": 0.3},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"lr_in_velocity": True},
        {"momentum": 0.9, "lr_in_velocity": True},
        {"momentum": 0.9, "lr_in_velocity": True, "nesterov": True},
    ],
    fo.Momentum: [{"beta": 0.5}, {"nesterov": True}],
    fo.Adagrad: [
        {"lr_decay": 0.1, "eps": 1e-3},
        {"initial_accumulator_value": 0.25},
        {"eps_mode": "inside", "eps": 1e-3},
    ],
    fo.RMSprop: [
        {"alpha": 0.9, "eps": 1e-3},
        {"momentum": 0.9},
        {"centered": True},
        {"eps_mode": "inside", "eps": 1e-3},
        {"alpha": 0.9, "momentum": 0.5, "centered": True},
        {"momentum": 0.5, "centered": True, "eps_mode": "inside", "eps": 1e-3},
    ],
    fo.Adam: _ADAM,
    fo.AdamW: _ADAM,
    fo.Adamax: [{"betas": (0.5, 0.9), "eps": 1e-3}],
    fo.NAdam: [
        {"betas": (0.99, 0.9), "eps": 1e-3, "momentum_decay": 0.5},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    fo.RAdam: [
        {"betas": (0.5, 0.9), "eps": 1e-3},
        {"betas": (0.9, 0.5)},  # never becomes adaptive
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    fo.Adadelta: [{"rho": 0.5, "eps": 1e-3}],
    fo.Lion: [{"betas": (0.5, 0.8)}],
}

_NOT_SLOTS = ("count", "running", "average", "average_count", "averaged_until")


def slots_of(entry):
    """The rule's own arrays in one parameter's entry of a `state_dict`."""
    return {key: value for key, value in entry.items() if key not in _NOT_SLOTS}


@dataclass(frozen=True)
class Variant:
    cls: type
    options: dict

    def __repr__(self):
        return "-".join([self.cls.__name__, *(f"{k}={v}" for k, v in self.options.items())])

    @property
    def kernel(self):
        return getattr(fo.kernels, self.cls.__name__.lower())

    @property
    def reference(self):
        return getattr(reference, self.cls.__name__.lower())

    @cached_property
    def slots(self):
        """The names of the state that these options keep."""
        return tuple(slots_of(self.build({"p": np.zeros(1)}).state_dict()["state"]["p"]))

    @cached_property
    def slot_arguments(self):
        """Their names in the functions, where SGD's velocity is `b` in both of its forms."""
        arguments = list(inspect.signature(self.kernel).parameters)
        return tuple(slot if slot in arguments else arguments[2] for slot in self.slots)

    def with_options(self, **options):
        return Variant(self.cls, self.options | options)

    def build(self, params, **options):
        return self.cls(params, **self.options | options)

    def initial_state(self, p):
        start = self.options.get("initial_accumulator_value", 0)
        return [np.full_like(p, start) for _ in self.slots]

    def apply(self, function, p, g, state, **options):
        """Calls `self.kernel` or `self.reference`."""
        options = {k: v for k, v in self.options.items() if not k.startswith("initial_")} | options
        function(p, g, **dict(zip(self.slot_arguments, state, strict=True)), **options)


VARIANTS = [
    Variant(cls, options)
    for cls, listed in OPTIONS.items()
    for options in [{}, {"weight_decay": 0.1}, *listed]
]

# For tests of the shared loop: each class once, with as much state as it can keep.
FULLEST = [
    max((v for v in VARIANTS if v.cls is cls), key=lambda v: len(v.slots)) for cls in OPTIONS
]

each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=repr)
each_class = pytest.mark.parametrize("variant", FULLEST, ids=lambda v: v.cls.__name__)
each_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64])
