"""An optimizer's hyperparameters other than its rate, for each combination of groups and rank."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastoptim import _checks
from fastoptim.optimizers.groups import unchanging
from fastoptim.optimizers.spec import GROUP_DEFAULTS, STEP_DEFAULTS, Spec, step_options

SHARED_DEFAULTS = GROUP_DEFAULTS | STEP_DEFAULTS
GROUP_ONLY = ("lr", "lr_scale", "frozen", "replicas")


class Combination(NamedTuple):
    """What the groups that match a parameter set, and its rank. The engine calls it a group."""

    overrides: Mapping[str, Any]
    ndim: int
    is_complex: bool = False


class Hyperparameters:
    """The values as given, and the binding's settings that follow from them. It never changes."""

    def __init__(
        self, spec: Spec, values: Mapping[str, Any], combinations: Sequence[Combination]
    ) -> None:
        self._spec, self._combinations = spec, combinations
        self.values = {name: unchanging(value) for name, value in values.items()}
        overrides = [combination.overrides for combination in combinations]
        self.by_group = [{k: o.get(k, v) for k, v in self.values.items()} for o in overrides]
        self.frozen = [_checks.flag("frozen", o.get("frozen", False)) for o in overrides]
        self.replicas = [
            _checks.integer("replicas", o.get("replicas", 1), 1, 2**31 - 1) for o in overrides
        ]
        if max(self.replicas) > 1 and self.values["all_reduce"] is None:
            raise ValueError("a group with replicas needs an optimizer with all_reduce")
        self.configs = [
            spec.configure(group, combination.ndim)
            for group, combination in zip(self.by_group, combinations, strict=True)
        ]
        self.settings = tuple(config.settings(0.0) for config in self.configs)
        self.step_options = step_options(self.values)

    def why_not_complex(self, group: int) -> str | None:
        """Why this group's parameters cannot be complex, if they are."""
        if not self._combinations[group].is_complex or self.frozen[group]:
            return None
        if not self.configs[group].takes_complex:
            return f"{self._spec.rule} has no meaning for it (Muon's adamw=True and AdamW have)"
        if self.by_group[group]["bounds"] not in (None, (None, None)):
            return "it has no order to keep bounds in (give it a group with bounds=None)"
        return None

    def with_value(self, name: str, value: Any) -> "Hyperparameters":
        changed = Hyperparameters(self._spec, self.values | {name: value}, self._combinations)
        for g, (before, after) in enumerate(zip(self.configs, changed.configs, strict=True)):
            if before.state != after.state:
                raise ValueError(
                    f"setting {name} to {value!r} would change the state that is kept; "
                    "build a new optimizer with it"
                )
            if problem := changed.why_not_complex(g):
                raise TypeError(f"a parameter is complex, and {problem}")
        return changed

    def __repr__(self) -> str:
        """The keywords, less the shared ones that have their defaults."""
        return "".join(
            f", {name}={value!r}"
            for name, value in self.values.items()
            if name not in SHARED_DEFAULTS or value != SHARED_DEFAULTS[name]
        )
