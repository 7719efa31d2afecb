"""An optimizer's hyperparameters other than its rate, for each profile of parameter."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from fastoptim import _checks
from fastoptim._core.tree_step import TreeRecord
from fastoptim.optimizers.groups import unchanging
from fastoptim.optimizers.spec import GROUP_DEFAULTS, STEP_DEFAULTS, Config, Spec, step_options

SHARED_DEFAULTS = GROUP_DEFAULTS | STEP_DEFAULTS
GROUP_ONLY = ("lr", "lr_scale", "frozen", "replicas")


# What Keras, optax and scikit-learn call our keywords, where the spelling gives no hint.
_OTHER_NAMES = {"learning_rate": "lr", "learning_rate_init": "lr", "epsilon": "eps"}
_OTHER_NAMES |= {"b1": "betas", "b2": "betas", "max_grad_norm": "clip_norm"}


def right_keyword(wrong: str, known: Collection[str]) -> str:
    """The end of a message about a keyword that is not known."""
    guess = get_close_matches(_OTHER_NAMES.get(wrong, wrong), known, 1)
    return f"did you mean {guess[0]!r}?" if guess else f"it has {', '.join(known)}"


def why_fixed(config: Config) -> str:
    return (
        f"{' and '.join(config.fixed_options)} cannot change after an update, since the average is "
        "kept in terms of it (build a new optimizer on the weights of `averaged()`)"
    )


class Profile(NamedTuple):
    """All that decides a parameter's settings: what its groups override, and what kind it is."""

    overrides: Mapping[str, Any]
    ndim: int
    is_complex: bool = False
    is_bfloat16: bool = False


class Hyperparameters:
    """The values as given, and the binding's settings that follow from them. It never changes."""

    def __init__(self, spec: Spec, values: Mapping[str, Any], profiles: Sequence[Profile]) -> None:
        self._spec, self._profiles = spec, profiles
        self.values = {name: unchanging(value) for name, value in values.items()}
        overrides = [profile.overrides for profile in profiles]
        self.by_profile = [{k: o.get(k, v) for k, v in self.values.items()} for o in overrides]
        self.frozen = [_checks.flag("frozen", o.get("frozen", False)) for o in overrides]
        self.replicas = [
            _checks.integer("replicas", o.get("replicas", 1), 1, 2**31 - 1) for o in overrides
        ]
        if max(self.replicas) > 1 and self.values["all_reduce"] is None:
            raise ValueError("a group with replicas needs an optimizer with all_reduce")
        self.configs = [
            spec.configure(given, profile.ndim, profile.is_bfloat16)
            for given, profile in zip(self.by_profile, profiles, strict=True)
        ]
        self.settings = tuple(config.settings() for config in self.configs)
        self.step_options = step_options(self.values)

    def why_not_complex(self, profile: int) -> str | None:
        """Why this profile's parameters cannot be complex, if they are."""
        if not self._profiles[profile].is_complex or self.frozen[profile]:
            return None
        if not self.configs[profile].takes_complex:
            return f"{self._spec.rule} has no meaning for it (Muon's adamw=True and AdamW have)"
        if self.by_profile[profile]["bounds"] not in (None, (None, None)):
            return "it has no order to keep bounds in (give it a group with bounds=None)"
        return None

    def with_value(self, name: str, value: Any, records: Sequence[TreeRecord]) -> "Hyperparameters":
        changed = Hyperparameters(self._spec, self.values | {name: value}, self._profiles)
        for g, (before, after) in enumerate(zip(self.configs, changed.configs, strict=True)):
            if before.state != after.state:
                raise ValueError(
                    f"setting {name} to {value!r} would change the state that is kept; "
                    "build a new optimizer with it"
                )
            if before.fixed_options != after.fixed_options and any(
                r.count for r in records if r.profile == g
            ):
                raise ValueError(f"{why_fixed(before)}; nothing was changed")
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
