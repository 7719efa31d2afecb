"""From hyperparameters as users write them to the binding's settings."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

from fastoptim import _checks
from fastoptim._fastoptim import NONFINITE_MODES, Policy, Settings
from fastoptim.optimizers.groups import Group


class SharedOptions(TypedDict, total=False):
    """The keywords that every optimizer takes. `Optimizer` describes them."""

    maximize: bool
    clip_norm: float | None
    clip_value: float | None
    ema: float | None
    groups: list[Group] | tuple[Group, ...] | None
    nonfinite: Literal["raise", "skip", "propagate"]
    state_dtype: Literal["bfloat16"] | None
    seed: int


STEP_DEFAULTS: dict[str, Any] = {"clip_norm": None, "nonfinite": "raise", "seed": 0}
STAGE_DEFAULTS: dict[str, Any] = {
    "maximize": False,
    "clip_value": None,
    "ema": None,
    "state_dtype": None,
}


class Recipe(NamedTuple):
    """How an optimizer class runs its rule."""

    rule: str
    options: Mapping[str, float]
    state: Mapping[str, bool]  # the rule's slots, and whether these options use each
    uses_count: bool = False
    decoupled: bool = False
    initial_state: float = 0.0


class StateLayout(NamedTuple):
    slots: tuple[str | None, ...]
    initial: float
    narrow: bool
    averaged: bool


class GroupConfig(NamedTuple):
    recipe: Recipe
    settings: Settings
    layout: StateLayout


def configure(
    recipe_for: Callable[..., Recipe], hyperparameters: Mapping[str, Any], lr: float = 0.0
) -> GroupConfig:
    own = STAGE_DEFAULTS | {k: v for k, v in hyperparameters.items() if k not in STEP_DEFAULTS}
    weight_decay = _checks.non_negative("weight_decay", own.pop("weight_decay"))
    maximize = _checks.flag("maximize", own.pop("maximize"))
    clip_value = _checks.bound("clip_value", own.pop("clip_value"))
    narrow = _checks.is_narrow(own.pop("state_dtype"))
    if (ema := own.pop("ema")) is not None:
        ema = _checks.decay("ema", ema)

    recipe = recipe_for(**own)
    slots = tuple(name if used else None for name, used in recipe.state.items())
    settings = Settings(
        recipe.rule,
        recipe.options,
        slots,
        lr,
        weight_decay,
        recipe.decoupled,
        maximize,
        clip_value,
        ema,
    )
    layout = StateLayout(slots, recipe.initial_state, narrow, ema is not None)
    return GroupConfig(recipe, settings, layout)


def step_policy(
    hyperparameters: Mapping[str, Any], threads: int = 0, openmp: tuple[int, int] | None = None
) -> Policy:
    return Policy(
        _checks.bound("clip_norm", hyperparameters["clip_norm"]),
        _checks.choice("nonfinite", hyperparameters["nonfinite"], NONFINITE_MODES),
        _checks.integer("seed", hyperparameters.get("seed", 0), 0, 2**64 - 1),
        threads,
        openmp,
    )
