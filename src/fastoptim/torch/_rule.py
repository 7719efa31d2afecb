"""From a parameter group, as torch keeps it, to the binding's settings."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from fastoptim import _checks
from fastoptim._config import Recipe, configure
from fastoptim._fastoptim import Settings

Group = dict[str, Any]


class Plan(NamedTuple):
    """A group's hyperparameters as they are now."""

    settings: Settings
    slots: tuple[str, ...]  # the keys of the state tensors in use
    narrow: bool


class Rule:
    """How one of torch's optimizers maps to a NumPy class's recipe.

    Args:
        recipe: The NumPy class's `_recipe`. Its keywords are read from the group.
        slots: torch's key for each of the recipe's state slots, in order.
        fixed: Values for the recipe's keywords that torch does not have.
        running: torch's key for the rule's running scalar, which starts at 1.
        count: How torch keeps `state["step"]`.
        gradients: The kinds that torch takes.
    """

    def __init__(
        self,
        recipe: Callable[..., Recipe],
        slots: tuple[str, ...],
        fixed: Mapping[str, Any] | None = None,
        running: str | None = None,
        count: Literal["tensor", "int", "none"] = "tensor",
        gradients: tuple[Literal["dense", "sparse"], ...] = ("dense",),
    ) -> None:
        self.recipe = recipe
        self.slots = slots
        self.fixed = {"weight_decay": 0.0, **(fixed or {})}
        self.running = running
        self.count = count
        self.gradients = gradients
        self.keywords = [k for k in inspect.signature(recipe).parameters if k not in self.fixed]

    def plan(self, group: Group) -> Plan:
        values = self.fixed | {k: _plain(group[k]) for k in (*self.keywords, "maximize")}
        values["weight_decay"] = _plain(group.get("weight_decay", 0.0))
        if values.get("eps") == 0:
            values["eps"] = math.ulp(0.0)
        if "nesterov" in values and not values["momentum"]:  # a scheduler may take it to 0
            values["nesterov"] = False

        def recipe_in_torch_terms(**own: Any) -> Recipe:
            recipe = self.recipe(**own)
            return recipe._replace(
                state=dict(zip(self.slots, recipe.state.values(), strict=True)),
                decoupled=recipe.decoupled or bool(group.get("decoupled_weight_decay")),
            )

        settings = configure(recipe_in_torch_terms, values, _rate(group)).settings
        slots = tuple(filter(None, settings.slots))
        return Plan(settings, slots, _checks.is_narrow(group["state_dtype"]))


def _plain(value: Any) -> Any:
    if type(value) is float:
        return value
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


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
