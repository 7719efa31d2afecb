"""An optimizer's hyperparameters other than its rate, for each profile of parameter."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

from fastoptim import _checks
from fastoptim._core.records import Settings, StepOptions
from fastoptim._core.tree_step import TreeRecord
from fastoptim.optimizers.groups import unchanging
from fastoptim.optimizers.spec import GROUP_DEFAULTS, STEP_DEFAULTS, Config, Spec, step_options

SHARED_DEFAULTS = GROUP_DEFAULTS | STEP_DEFAULTS
GROUP_ONLY = ("lr", "lr_scale", "frozen", "replicas")

# Schedulers assign these at every step. The C rules take them as they are, and the state depends
# only on whether they are 0.
_COEFFICIENTS = frozenset({"betas", "beta", "momentum", "alpha", "weight_decay", "ema"})
_SHARED_CHECKS = {"weight_decay": _checks.non_negative, "ema": _checks.decay}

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

    @property
    def frozen(self) -> bool:
        return _checks.flag("frozen", self.overrides.get("frozen", False))

    @property
    def replicas(self) -> int:
        return _checks.integer("replicas", self.overrides.get("replicas", 1), 1, 2**31 - 1)


class Hyperparameters:
    """The values as given, and the binding's settings that follow from them. It never changes."""

    settings: tuple[Settings, ...]  # by profile
    step_options: StepOptions

    def __init__(self, spec: Spec, values: dict[str, Any], profiles: Sequence[Profile]) -> None:
        self._spec, self.values, self.profiles = spec, values, profiles

    @classmethod
    def checked(
        cls, spec: Spec, values: Mapping[str, Any], profiles: Sequence[Profile]
    ) -> "Hyperparameters":
        given = cls(spec, {name: unchanging(value) for name, value in values.items()}, profiles)
        if max(profile.replicas for profile in profiles) > 1 and values["all_reduce"] is None:
            raise ValueError("a group with replicas needs an optimizer with all_reduce")
        given.settings = tuple(config.settings() for config in given.configs)
        given.step_options = step_options(given.values)
        return given

    @cached_property
    def by_profile(self) -> list[dict[str, Any]]:
        return [{k: p.overrides.get(k, v) for k, v in self.values.items()} for p in self.profiles]

    @cached_property
    def configs(self) -> list[Config]:
        return [
            self._spec.configure(given, profile.ndim, profile.is_bfloat16)
            for given, profile in zip(self.by_profile, self.profiles, strict=True)
        ]

    def why_not_complex(self, profile: int) -> str | None:
        """Why this profile's parameters cannot be complex, if they are."""
        if not self.profiles[profile].is_complex or self.profiles[profile].frozen:
            return None
        if not self.configs[profile].takes_complex:
            return f"{self._spec.rule} has no meaning for it (Muon's adamw=True and AdamW have)"
        if self.by_profile[profile]["bounds"] not in (None, (None, None)):
            return "it has no order to keep bounds in (give it a group with bounds=None)"
        return None

    def with_value(self, name: str, value: Any, records: Sequence[TreeRecord]) -> "Hyperparameters":
        spec, values, profiles = self._spec, self.values, self.profiles
        if name in _COEFFICIENTS and values[name] and value is not None and not spec.fixed_options:
            value = (spec.options.get(name) or _SHARED_CHECKS[name])(name, value)
            if value:
                changed = Hyperparameters(spec, {**values, name: value}, profiles)
                changed.settings = tuple([
                    own if name in profiles[g].overrides else own.with_coefficient(name, value)
                    for g, own in enumerate(self.settings)
                ])  # fmt: skip
                changed.step_options = self.step_options
                return changed
        changed = self.checked(spec, values | {name: value}, profiles)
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
