"""From a parameter group, as torch keeps it, to the binding's settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fastoptim import _checks
from fastoptim._core.records import AVERAGE_KEY, Settings, StepOptions
from fastoptim.optimizers.spec import Config, Spec, step_options
from fastoptim.torch import _threads

Group = dict[str, Any]
State = dict[str, Any]  # of one parameter

# Our keywords. A group holds only those that were given, so that it otherwise has torch's keys.
STEP_EXTRAS: Group = {"clip_norm": None, "nonfinite": "propagate", "seed": 0}
EXTRAS: Group = STEP_EXTRAS | {"state_dtype": None, "clip_value": None, "ema": None}

_EXTRA_CHECKS: dict[str, Callable[[Any], Any]] = {
    "clip_norm": lambda x: _checks.bound("clip_norm", x),
    "nonfinite": lambda x: as_python(x),
    "seed": lambda x: _checks.integer("seed", x, 0),
    "state_dtype": _checks.state_dtype,
    "clip_value": lambda x: _checks.bound("clip_value", x),
    "ema": lambda x: None if x is None else _checks.decay("ema", x),
}

# Our keywords for one rule each, which a group likewise holds only if they were given.
RULE_EXTRAS: Group = {
    "rowwise": False,
    "matrix_axes": None,
    "adamw": False,
    "scale_parameter": True,
}

# Options that only some of torch's classes have, with the value that stands for their absence.
_COMMON: Group = {"weight_decay": 0.0, "maximize": False}
_IMPLIED: Group = _COMMON | EXTRAS | RULE_EXTRAS

ALL_SPECS: list["TorchSpec"] = []
_CONFIGS_KEPT = 256
_step_extras_of = itemgetter(*STEP_EXTRAS)


class GroupConfig(NamedTuple):
    """What follows from a group's hyperparameters, other than its rate.

    Attributes:
        config: Its slots have torch's keys as their names.
        settings: With a rate of 0.
    """

    config: Config
    settings: Settings


class TorchSpec:
    """An optimizer's spec, and what is particular to torch's class.

    Args:
        spec: Its options are read from the group.
        count: How torch keeps `state["step"]`. With "group", the count and the slots of one number
            are not a parameter's, and come from `Adapter._group_states`.
        gradients: The kinds that torch takes.
        optional: Slots that a state may lack, beside those that an option switches on.
        first_step: The options that differ at a parameter's first step.
        rests_at_zero: Whether a gradient of zero changes nothing, without momentum or decay.
        fixed: Values for the options that torch's class does not have. A group's key of such a name
            is the user's own.
    """

    def __init__(
        self,
        spec: Spec,
        count: Literal["tensor", "int", "none", "group"] = "tensor",
        gradients: tuple[Literal["dense", "sparse"], ...] = ("dense",),
        optional: tuple[str, ...] = (),
        first_step: Group | None = None,
        rests_at_zero: bool = False,
        **fixed: Any,
    ) -> None:
        slots = [slot._replace(name=slot.long_name) for slot in spec.slots if slot]
        self.slots = {s.name: s for s in slots if (count != "group" or s.extent != "tensor")}
        self.elementwise = {k for k, s in self.slots.items() if s.extent == "element"}
        self.elementwise.add(AVERAGE_KEY)
        self.count, self.gradients, self.optional = count, gradients, optional
        self.by_rank, self.takes_complex = spec.by_rank, spec.takes_complex
        self.rests_at_zero = rests_at_zero
        self.averages = spec.to_average is not None
        self.options = [name for name in spec.options if name not in fixed]
        self.rule_extras = {name: x for name, x in RULE_EXTRAS.items() if name in self.options}
        self.flags = {name for name, check in spec.options.items() if check is _checks.flag}
        self._spec, self.fixed, self.first_step = spec, fixed, first_step or {}
        self.keys = (*self.options, *_COMMON, "state_dtype", "clip_value", "ema")
        self._values_of = itemgetter(*self.keys)
        self._configs: dict[tuple[Any, ...], GroupConfig] = {}
        ALL_SPECS.append(self)

    def configure(self, hyperparameters: Group, ndim: int = 2) -> GroupConfig:
        """Checking a group takes as long as updating a layer, so the result is cached. A tensor may
        change in place, so the key has its value."""
        values, rank = self._values_of(hyperparameters), self._spec.rank(ndim)
        try:
            return self._configs[values, rank]
        except (KeyError, TypeError):
            values = as_python(values)
        if len(self._configs) >= _CONFIGS_KEPT:
            self._configs.clear()
        given = dict(zip(self.keys, values, strict=True))
        config = self._configs[values, rank] = self._check(given, rank)
        return config

    def rule_of(self, hyperparameters: Group) -> str:
        """The C rule that the group's matrices get."""
        return str(self.configure(hyperparameters).config.arguments["rule"])

    def _check(self, given: Group, rank: int) -> GroupConfig:
        if given.get("eps") == 0:
            given["eps"] = math.ulp(0.0)
        given.update(weight_decay=given["weight_decay"] or 0.0, maximize=bool(given["maximize"]))
        given |= self.fixed
        config = self._spec.configure(given, rank)
        slots = tuple(slot and slot._replace(name=slot.long_name) for slot in config.slots)
        # Stochastic rounding needs the count, even where torch keeps none.
        count = {
            "count_key": "step",
            "needs_count": self.count != "none" or bool(config.state_dtype),
        }
        config = config._replace(slots=slots, arguments={**config.arguments, "slots": slots})
        return GroupConfig(config, config.settings(**count))


def with_defaults(group: Group, defaults: Group) -> Group:
    """A copy with every hyperparameter. Wrappers assign groups that other optimizers made."""
    return {**_IMPLIED, **defaults, **group}


def checked_extras(group: Group) -> Group:
    """The group's extra keywords in Python's own types, which `weights_only` and JSON take."""
    return {name: check(group[name]) for name, check in _EXTRA_CHECKS.items() if name in group}


def given_extras(group: Group) -> Group:
    """The extra keywords that differ from their defaults."""
    return {name: value for name, value in checked_extras(group).items() if value != EXTRAS[name]}


def options_of(groups: list[Group], all_reduce: Callable[[Any], None] | None = None) -> StepOptions:
    """What applies to the whole step, from groups with their defaults."""
    values = _step_extras_of(groups[0])
    for group in groups[1:]:
        for name, first in zip(STEP_EXTRAS, values, strict=True):
            if group[name] != first:
                raise ValueError(
                    f"{name} applies to the whole step, so every group must have the same, "
                    f"but they have {first!r} and {group[name]!r}"
                )
    values, threads = tuple(map(as_python, values)), torch.get_num_threads()
    checked = _options(values, threads, _threads.openmp)
    if all_reduce is None:
        return checked
    clip_norm, nonfinite, seed = values
    return StepOptions(clip_norm, nonfinite, seed, threads, _threads.openmp, all_reduce)


def unchecked_options() -> StepOptions:
    return _options(tuple(STEP_EXTRAS.values()), torch.get_num_threads(), _threads.openmp)


@lru_cache
def _options(values: tuple[Any, ...], threads: int, openmp: tuple[int, int] | None) -> StepOptions:
    return step_options(dict(zip(STEP_EXTRAS, values, strict=True)), threads, openmp)


def rate_of(group: Mapping[str, Any]) -> float:
    lr = group["lr"]
    if type(lr) is float and 0 <= lr < math.inf:
        return lr
    lr = _checks.number("lr", as_python(lr))
    # Schedulers that work by recurrence, such as LinearLR, can end a rounding error below zero.
    if lr < 0 and -lr <= 1e-7 * as_python(group.get("initial_lr", 0.0)):
        return 0.0
    return _checks.non_negative("lr", lr)


def name_of(groups: list[Group], position: int) -> str:
    """`position` counts parameters through all groups, as `state_dict` does."""
    for g, group in enumerate(groups):
        if position < len(group["params"]):
            names = group.get("param_names", ())
            return (
                str(names[position]) if position < len(names) else f"param_groups[{g}][{position}]"
            )
        position -= len(group["params"])
    raise IndexError(position)


def as_python(value: Any) -> Any:
    """Python's own numbers in place of those of torch and NumPy, and tuples in place of lists."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(as_python, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.item() if math.prod(value.shape) == 1 else as_python(value.tolist())
    return value
