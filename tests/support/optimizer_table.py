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
        {"rowwise": True},
        {"rowwise": True, "lr_decay": 0.1, "initial_accumulator_value": 0.25, "weight_decay": 0.1},
        {"rowwise": True, "eps_mode": "inside", "eps": 1e-3},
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
    fo.FTRL: [{"l1": 0.5}, {"beta": 0.2, "l1": 0.1, "l2": 2.0}],
    fo.Adafactor: [{"beta2_decay": -0.5, "eps": (0.3, 2.0), "d": 1.5}, {"scale_parameter": False}],
    fo.LAMB: [{"betas": (0.5, 0.9), "eps": 1e-3}, {"adamw": True, "weight_decay": 0.1}],
    fo.Muon: [
        {"momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0},
        {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 3, "eps": 5.0},
        {"matrix_axes": (-1, 0), "adjust_lr_fn": "spectral_unclamped"},
        {"adamw": True, "adamw_betas": (0.5, 0.9), "adamw_eps": 1e-3},
    ],
    fo.ScheduleFreeAdamW: [
        {"betas": (0.5, 0.9), "eps": 1e-3, "warmup_steps": 3, "r": 1.0, "weight_lr_power": 1.0}
    ],
}

SCALARS = ("running", "lr_max", "weight_sum")
_NOT_SLOTS = ("count", "running", "average", "average_count", "averaged_until")
_NOT_SLOTS += ("accumulated", "accumulated_ids", "accumulated_rows", "last_ema", "shape")


def slots_of(entry):
    """The rule's own arrays in one parameter's entry of a `state_dict`."""
    return {key: np.asarray(value) for key, value in entry.items() if key not in _NOT_SLOTS}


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

    @property
    def takes_rows(self):
        moves_all = (fo.Adafactor, fo.LAMB, fo.Muon, fo.ScheduleFreeAdamW)
        return self.cls not in moves_all or bool(self.options.get("adamw"))

    @property
    def is_elementwise(self):
        """Whether any part of a parameter can be stepped alone, with that part of each slot."""
        return self.takes_rows and not self.options.get("rowwise")

    def ema(self, ema):
        """`ema`, or None for a rule that keeps an average itself."""
        return None if self.cls is fo.ScheduleFreeAdamW else ema

    def gradient(self, g, shape):
        """`g`, made dense if it is `Rows` that the rule takes as dense."""
        return np.zeros(shape) + g if isinstance(g, fo.Rows) and not self.takes_rows else g

    def fresh_slots(self, shape):
        """Named as in the functions, which keep schedule-free's `z` itself."""
        slots = slots_of(self.build(np.zeros(shape)).state_dict()["state"][""])
        return {name.removesuffix("_offset"): array for name, array in slots.items()}

    @cached_property
    def slots(self):
        """The names of the state that these options keep for a vector."""
        return tuple(self.fresh_slots(1))

    @cached_property
    def slot_arguments(self):
        """Their names in the functions, by rank. SGD's velocity is `b` in both of its forms."""
        arguments = list(inspect.signature(self.kernel).parameters)
        by_rank = (self.fresh_slots((1,) * ndim) for ndim in range(4))
        return [[slot if slot in arguments else arguments[2] for slot in s] for s in by_rank]

    def with_options(self, **options):
        return Variant(self.cls, self.options | options)

    def build(self, params, **options):
        """The optimizer, with `options` on top of the variant's own."""
        if "ema" in options:
            options["ema"] = self.ema(options["ema"])
        return self.cls(params, **self.options | options)

    def initial_state(self, p):
        start = self.options.get("initial_accumulator_value", 0)
        if self.is_elementwise:
            return [np.full_like(p, start) for _ in self.slots]
        slots = self.fresh_slots(p.shape)
        return [
            p.copy() if name == "z" else np.array(x, float if name in SCALARS else p.dtype)
            for name, x in slots.items()
        ]

    def apply(self, function, p, g, state, **options):
        """Calls `self.kernel` or `self.reference`."""
        options = {k: v for k, v in self.options.items() if not k.startswith("initial_")} | options
        names = self.slot_arguments[min(np.ndim(p), 3)]
        function(p, g, **dict(zip(names, state, strict=True)), **options)


VARIANTS = [
    Variant(cls, options)
    for cls, listed in OPTIONS.items()
    for options in [{}, {"weight_decay": 0.1}, *listed]
]

# For tests of the shared loop: each class once, with as much state as it can keep.
FULLEST = [
    max((v for v in VARIANTS if v.cls is cls), key=lambda v: len(v.slots)) for cls in OPTIONS
]
FULLEST.append(Variant(fo.Adagrad, {"rowwise": True}))


def each_of(variants, where=lambda v: True):
    return pytest.mark.parametrize("variant", list(filter(where, variants)), ids=repr)


each_elementwise_variant = each_of(VARIANTS, lambda v: v.is_elementwise)
each_elementwise_class = each_of(FULLEST, lambda v: v.is_elementwise)
each_variant = each_of(VARIANTS)
each_class = each_of(FULLEST)
each_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64])
