"""From a parameter group, as torch keeps it, to the binding's settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fastoptim import _checks
from fastoptim._fastoptim import Policy, Settings
from fastoptim.optimizers.spec import Spec, step_options
from fastoptim.torch import _team

Group = dict[str, Any]

STEP_KEYWORDS = ("clip_norm", "nonfinite", "seed")
_SHARED_KEYWORDS = ("maximize", "weight_decay", "decoupled_weight_decay", "state_dtype")
_PLANS_KEPT = 256


class Plan(NamedTuple):
    """What follows from a group's hyperparameters, other than its rate."""

    settings_at: Callable[[float], Settings]
    slots: tuple[str, ...]  # the keys of the state tensors in use
    narrow: bool

    def settings(self, group: Group) -> Settings:
        lr = group["lr"]
        return self.settings_at(lr if type(lr) is float and 0 <= lr < math.inf else _rate(group))


class Rule:
    """How one of torch's optimizers maps to a NumPy class's spec.

    Args:
        spec: Its options are read from the group.
        fixed: Values for the spec's options that torch does not have.
        count: How torch keeps `state["step"]`.
        gradients: The kinds that torch takes.
    """

    def __init__(
        self,
        spec: Spec,
        fixed: Mapping[str, Any] | None = None,
        count: Literal["tensor", "int", "none"] = "tensor",
        gradients: tuple[Literal["dense", "sparse"], ...] = ("dense",),
    ) -> None:
        self.spec = spec._replace(slots=tuple(s._replace(name=s.torch_key) for s in spec.slots))
        self.slots = tuple(s.torch_key for s in spec.slots if s.extent == "element")
        self.fixed = dict(fixed or {})
        self.running = next((s.torch_key for s in spec.slots if s.extent == "tensor"), None)
        self.count = count
        self.gradients = gradients
        self.keywords = [k for k in spec.options if k not in self.fixed]
        self._watched = (*self.keywords, *_SHARED_KEYWORDS)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan(self, group: Group) -> Plan:
        """Remembers plans, because right after a backward pass, with cold caches, checking a group
        takes as long as updating a layer. Only plain values are kept, so tensors are read anew."""
        values = tuple(map(group.get, self._watched))
        try:
            return self._plans[values]
        except (KeyError, TypeError):
            values = _plain(values)
        plan = self._make_plan(dict(zip(self._watched, values, strict=True)))
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        self._plans[values] = plan
        return plan

    def _make_plan(self, values: Group) -> Plan:
        own = {keyword: values[keyword] for keyword in self.keywords}
        if own.get("eps") == 0:
            own["eps"] = math.ulp(0.0)
        if "decoupled_weight_decay" in own:
            own["decoupled_weight_decay"] = bool(own["decoupled_weight_decay"])
        if "nesterov" in own and not own["momentum"]:  # a scheduler may take it to 0
            own["nesterov"] = False
        own |= {"weight_decay": values["weight_decay"] or 0.0, "maximize": bool(values["maximize"])}
        spec = self.spec._replace(
            decoupled=self.spec.decoupled or bool(values["decoupled_weight_decay"])
        )
        config = spec.configure(own | self.fixed | {"state_dtype": values["state_dtype"]})
        slots = tuple(s.name for s in config.slots if s and s.extent == "element")
        return Plan(config.settings, slots, bool(config.state_dtype))


def policy_of(groups: list[Group]) -> Policy:
    first = groups[0]
    for group in groups[1:]:
        for keyword in STEP_KEYWORDS:
            if group[keyword] != first[keyword]:
                raise ValueError(
                    f"{keyword} applies to the whole step, so every group must have the same, "
                    f"but they have {first[keyword]!r} and {group[keyword]!r}"
                )
    values = first["clip_norm"], first["nonfinite"], first["seed"]
    return _policy(_plain(values), torch.get_num_threads(), _team.openmp)


@lru_cache
def _policy(values: tuple[Any, ...], threads: int, openmp: tuple[int, int] | None) -> Policy:
    return step_options(dict(zip(STEP_KEYWORDS, values, strict=True)), threads, openmp)


def _plain(value: Any) -> Any:
    """Python's own numbers in place of those of torch and NumPy, and tuples in place of lists."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_plain, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.item() if math.prod(value.shape) == 1 else _plain(value.tolist())
    return value


def _rate(group: Group) -> float:
    lr = _checks.number("lr", _plain(group["lr"]))
    # Schedulers that work by recurrence, such as LinearLR, can end a rounding error below zero.
    if lr < 0 and -lr <= 1e-7 * _plain(group.get("initial_lr", 0.0)):
        return 0.0
    return _checks.non_negative("lr", lr)


def refuse_unsupported_modes(group: Group) -> None:
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not supported, because autograd cannot follow a compiled step "
            "(use torch.optim)"
        )
    if group.get("capturable"):
        raise ValueError("capturable=True is for GPU graphs, and fastoptim runs on the CPU")
