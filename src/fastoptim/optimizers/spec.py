"""An optimizer described as data, which its class, `fastoptim.kernels` and the adapter all read."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypedDict

from fastoptim import _checks
from fastoptim._core.records import NONFINITE_MODES, Settings, StepOptions
from fastoptim._state.slots import AVERAGE, Slot
from fastoptim._types import Array
from fastoptim.optimizers.groups import Group


class SharedOptions(TypedDict, total=False):
    """The keywords that every optimizer takes. `Optimizer` describes them."""

    maximize: bool
    clip_norm: float | None
    clip_value: float | None
    bounds: tuple[float | None, float | None] | None
    ema: float | None
    groups: list[Group] | tuple[Group, ...] | None
    nonfinite: Literal["raise", "skip", "propagate"]
    state_dtype: Literal["bfloat16", "int8"] | None
    seed: int
    all_reduce: Callable[[Array], object] | None


# These keywords apply to a step as a whole.
STEP_DEFAULTS: dict[str, Any] = {
    "clip_norm": None,
    "nonfinite": "raise",
    "seed": 0,
    "all_reduce": None,
}
# These may differ from group to group.
GROUP_DEFAULTS: dict[str, Any] = {
    "maximize": False,
    "clip_value": None,
    "bounds": None,
    "ema": None,
    "state_dtype": None,
}


class Config(NamedTuple):
    """A spec applied to one set of hyperparameters, and to one kind of parameter.

    Attributes:
        arguments: Those of the binding's `Settings`.
        slots: In the rule's order, with None for those not in use. Each has its final format, and
            no `initial` names an option.
        fixed_options: The hyperparameters without which the state has no meaning, by name.
    """

    arguments: Mapping[str, Any]
    slots: tuple[Slot | None, ...]
    uses_count: bool
    state_dtype: str | None
    ema: float | None
    takes_complex: bool
    fixed_options: Mapping[str, float]

    def settings(self, **changes: Any) -> Settings:
        return Settings(**{**self.arguments, **changes})

    @property
    def state(self) -> tuple[Slot, ...]:
        """The slots in use, and then the average."""
        return (*filter(None, self.slots), *([] if self.ema is None else [AVERAGE]))


class Spec(NamedTuple):
    """How an optimizer runs its C rule. A string in place of a flag names the option that sets it.

    Attributes:
        rule: The C rule's name.
        options: Each keyword with its check, `check(name, value)`, which returns the core's value.
        slots: The state, in the C rule's order. With a `variant`, every slot that it may choose.
        uses_count: Whether the formula has the number of the update.
        decoupled: Whether weight decay shrinks the weights, and does not join the gradient.
        variant: For what the other fields cannot say. Given the spec and the checked options with
            the parameter's "ndim" and "is_bfloat16", it returns the spec to use, or raises if they
            conflict.
        by_rank: Whether the rule or its slots depend on the parameter's number of axes.
        rule_options: Turns the checked options into the C rule's, if their names differ.
        to_average: For a rule that keeps an average of the weights itself, in place of `ema`. Given
            a config, it returns the settings of a step that only moves the weights there.
        fixed_options: Given the checked options, it returns `Config.fixed_options`.
        takes_complex: Whether the rule has a meaning for pairs of reals.
    """

    rule: str
    options: Mapping[str, Callable[[str, Any], Any]]
    slots: tuple[Slot | None, ...]
    uses_count: bool | str = False
    decoupled: bool | str = False
    variant: Callable[["Spec", Mapping[str, Any]], "Spec"] | None = None
    by_rank: bool = False
    rule_options: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    to_average: Callable[[Config], Settings] | None = None
    fixed_options: Callable[[Mapping[str, Any]], Mapping[str, float]] | None = None
    takes_complex: bool = True

    def rank(self, ndim: int) -> int:
        """Maps the numbers of axes that get the same config to one of them."""
        return min(max(ndim, 1), 3) if self.by_rank else 2

    def configure(
        self, hyperparameters: Mapping[str, Any], ndim: int = 2, is_bfloat16: bool = False
    ) -> Config:
        """Checks the spec's options, `weight_decay` and any given keys of `GROUP_DEFAULTS`."""
        given = {**GROUP_DEFAULTS, **hyperparameters}
        options = {name: check(name, given[name]) for name, check in self.options.items()}
        parameter = {"ndim": ndim, "is_bfloat16": is_bfloat16}
        spec = self.variant(self, options | parameter) if self.variant else self
        state_dtype = _checks.state_dtype(given["state_dtype"])
        switches: dict[Any, Any] = options | {"ndim < 2": ndim < 2, "ndim >= 2": ndim >= 2}

        slots = tuple([
            _in_use(s, switches.get(s.initial, s.initial), s.when in options, state_dtype)
            if s and switches.get(s.when, True)
            else None
            for s in spec.slots
        ])  # fmt: skip
        ema = None if given["ema"] is None else _checks.decay("ema", given["ema"])
        if ema is not None and spec.to_average:
            raise ValueError("ema cannot be used with a schedule-free rule, which keeps an average")
        arguments = {
            "rule": spec.rule,
            "options": spec._rule_options(options),
            "slots": slots,
            "weight_decay": _checks.non_negative("weight_decay", given["weight_decay"]),
            "decoupled": switches.get(spec.decoupled, spec.decoupled),
            "maximize": _checks.flag("maximize", given["maximize"]),
            "clip_value": _checks.bound("clip_value", given["clip_value"]),
            "ema": ema,
            "bounds": _checks.interval("bounds", given["bounds"]),
        }
        uses_count = bool(switches.get(spec.uses_count, spec.uses_count))
        fixed_options = spec.fixed_options(options) if spec.fixed_options else {}
        return Config(
            arguments, slots, uses_count, state_dtype, ema, spec.takes_complex, fixed_options
        )

    def _rule_options(self, options: Mapping[str, Any]) -> dict[str, float]:
        """The C rule's options. A pair such as `betas` is `beta1` and `beta2` there."""
        not_the_rules = {self.decoupled, *(slot.initial for slot in self.slots if slot)}
        flat: dict[str, float] = {}
        for name, value in (self.rule_options or dict)(options).items():
            if isinstance(value, tuple):
                flat |= {f"{name.removesuffix('s')}{i}": x for i, x in enumerate(value, 1)}
            elif name not in not_the_rules:
                flat[name] = value
        return flat


@lru_cache(maxsize=256)  # Some schedulers assign a hyperparameter at every step.
def _in_use(slot: Slot, initial: float | str, is_optional: bool, state_dtype: str | None) -> Slot:
    when = slot.when if is_optional else None
    return slot._replace(initial=initial, when=when).stored_as(state_dtype)


def step_options(
    hyperparameters: Mapping[str, Any], threads: int = 0, openmp: tuple[int, int] | None = None
) -> StepOptions:
    return StepOptions(
        _checks.bound("clip_norm", hyperparameters["clip_norm"]),
        _checks.choice("nonfinite", hyperparameters["nonfinite"], NONFINITE_MODES),
        _checks.integer("seed", hyperparameters.get("seed", 0), 0, 2**64 - 1),
        threads,
        openmp,
        all_reduce=_checks.function("all_reduce", hyperparameters.get("all_reduce")),
    )
