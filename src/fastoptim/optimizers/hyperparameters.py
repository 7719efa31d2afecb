"""An optimizer's hyperparameters other than its rate, with each group's overrides."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastoptim.optimizers.spec import GROUP_DEFAULTS, STEP_DEFAULTS, Spec, step_options

SHARED_DEFAULTS = GROUP_DEFAULTS | STEP_DEFAULTS


def _frozen(value: Any) -> Any:
    """A copy of a list or array, so that the attribute goes on showing what the steps use."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, list | Iterator) else value


class Hyperparameters:
    """The values as given, and the binding's settings that follow from them. It never changes."""

    def __init__(
        self, spec: Spec, values: Mapping[str, Any], overrides: Sequence[Mapping[str, Any]]
    ) -> None:
        self._spec = spec
        self.values = {name: _frozen(value) for name, value in values.items()}
        self.overrides = [
            {name: _frozen(value) for name, value in group.items() if name in values}
            for group in overrides
        ]
        self.by_group = [self.values | group for group in self.overrides]
        self.configs = [spec.configure(group) for group in self.by_group]
        self.settings = tuple(config.settings(0.0) for config in self.configs)
        self.step_options = step_options(self.values)

    def with_value(self, name: str, value: Any) -> "Hyperparameters":
        changed = Hyperparameters(self._spec, self.values | {name: value}, self.overrides)
        for before, after in zip(self.configs, changed.configs, strict=True):
            if before.state != after.state:
                raise ValueError(
                    f"setting {name} to {value!r} would change the state that is kept; "
                    "build a new optimizer with it"
                )
        return changed

    def __repr__(self) -> str:
        """The keywords, less the shared ones that have their defaults."""
        return "".join(
            f", {name}={value!r}"
            for name, value in self.values.items()
            if name not in SHARED_DEFAULTS or value != SHARED_DEFAULTS[name]
        )
