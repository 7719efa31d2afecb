"""An optimizer described as data, which its class, `fastoptim.kernels` and the adapter all read."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict

from fastoptim import _checks
from fastoptim._core.engine import NONFINITE_MODES, Settings, StepOptions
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


# The first apply to a step as a whole. The second may differ from group to group.
STEP_DEFAULTS: dict[str, Any] = {
    "clip_norm": None,
    "nonfinite": "raise",
    "seed": 0,
    "all_reduce": None,
}
GROUP_DEFAULTS: dict[str, Any] = {
    "maximize": False,
    "clip_value": None,
    "bounds": None,
    "ema": None,
    "state_dtype": None,
}


class Slot(NamedTuple):
    """One array of a parameter's state.

    Attributes:
        name: Its key in state dicts and checkpoints, and its argument in `fastoptim.kernels`.
        torch_key: Its key in the state of torch's optimizer.
        when: The option that switches it on, "ndim < 2" or "ndim >= 2". None: it is always kept.
        extent: What it holds one value for. A "row" is an index of the first axis, and the
            matrices are the last two axes.
        format: "state" follows `state_dtype`, and "full" is the precision of the arithmetic.
        initial: A number, the option that gives one, or "weights" for a copy of them.
        mean: The `torch_key` of the mean whose square the rule subtracts from this slot.
    """

    name: str
    torch_key: str
    when: str | None = None
    extent: Literal["element", "row", "matrix_row", "matrix_column", "tensor"] = "element"
    format: Literal["state", "full", "float64", "bfloat16", "int8"] = "state"
    initial: float | str = 0.0
    mean: str | None = None

    def shape(self, of: tuple[int, ...]) -> tuple[int, ...]:
        """Its shape, given the parameter's."""
        return {
            "element": of,
            "row": of[:1],
            "matrix_row": (*of[:-1], 1),
            "matrix_column": (*of[:-2], 1, *of[-1:]),
            "tensor": (),
        }[self.extent]


AVERAGE = Slot("average", "average", when="ema", format="full")


class Config(NamedTuple):
    """A spec applied to the hyperparameters of one group, and to one rank of parameter.

    Attributes:
        settings: Makes the binding's settings, given a rate.
        slots: In the rule's order, with None for those not in use. No `initial` names an option.
    """

    settings: Callable[[float], Settings]
    slots: tuple[Slot | None, ...]
    uses_count: bool
    state_dtype: str | None
    ema: float | None
    takes_complex: bool

    @property
    def state(self) -> tuple[Slot | None, ...]:
        """The rule's slots, with `state_dtype` applied, and then the average."""
        narrow: Any = self.state_dtype or "full"
        slots = (s._replace(format=narrow) if s and s.format == "state" else s for s in self.slots)
        return (*slots, None if self.ema is None else AVERAGE)


class Spec(NamedTuple):
    """How an optimizer runs its C rule. A string in place of a flag names the option that sets it.

    Attributes:
        rule: The C rule's name.
        options: Each keyword with its check, `check(name, value)`, which returns the core's value.
        slots: The state, in the C rule's order.
        uses_count: Whether the formula has the number of the update.
        decoupled: Whether weight decay shrinks the weights, and does not join the gradient.
        variant: For what the other fields cannot say. Given the spec and the checked options with
            the parameter's "ndim", it returns the spec to use, or raises if they conflict.
        by_rank: Whether the rule or its slots depend on the parameter's number of axes.
        rule_options: Turns the checked options into the C rule's, if their names differ.
        averages: Whether the rule keeps an average of the weights itself, in place of `ema`.
        takes_complex: Whether the rule has a meaning for pairs of reals.
    """

    rule: str
    options: Mapping[str, Callable[[str, Any], Any]]
    slots: tuple[Slot, ...]
    uses_count: bool | str = False
    decoupled: bool | str = False
    variant: Callable[["Spec", Mapping[str, Any]], "Spec"] | None = None
    by_rank: bool = False
    rule_options: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    averages: bool = False
    takes_complex: bool = True

    def rank(self, ndim: int) -> int:
        """One `ndim` for all that are configured alike."""
        return min(max(ndim, 1), 3) if self.by_rank else 2

    def configure(self, hyperparameters: Mapping[str, Any], ndim: int = 2) -> Config:
        """Checks the spec's options, `weight_decay` and any given keys of `GROUP_DEFAULTS`."""
        given = {**GROUP_DEFAULTS, **hyperparameters}
        options = {name: check(name, given[name]) for name, check in self.options.items()}
        spec = self.variant(self, options | {"ndim": ndim}) if self.variant else self
        switches = options | {"ndim < 2": ndim < 2, "ndim >= 2": ndim >= 2}

        def value(field: Any) -> Any:
            return switches.get(field, field)

        def in_use(slot: Slot) -> Slot:
            when = slot.when if slot.when in options else None
            return slot._replace(initial=value(slot.initial), when=when)

        slots = tuple(in_use(slot) if value(slot.when or True) else None for slot in spec.slots)
        ema = None if given["ema"] is None else _checks.decay("ema", given["ema"])
        if ema is not None and spec.averages:
            raise ValueError("ema cannot be used with a schedule-free rule, which keeps an average")
        settings = partial(
            Settings,
            spec.rule,
            spec._rule_options(options),
            slots,
            weight_decay=_checks.non_negative("weight_decay", given["weight_decay"]),
            decoupled=value(spec.decoupled),
            maximize=_checks.flag("maximize", given["maximize"]),
            clip_value=_checks.bound("clip_value", given["clip_value"]),
            ema=ema,
            bounds=_checks.interval("bounds", given["bounds"]),
        )
        state_dtype = _checks.state_dtype(given["state_dtype"])
        uses_count = bool(value(spec.uses_count))
        return Config(settings, slots, uses_count, state_dtype, ema, spec.takes_complex)

    def _rule_options(self, options: Mapping[str, Any]) -> dict[str, float]:
        """Those that the C rule reads. A pair such as `betas` is `beta1` and `beta2` there."""
        not_the_rules = {self.decoupled, *(slot.initial for slot in self.slots)}
        flat: dict[str, float] = {}
        for name, value in (self.rule_options or dict)(options).items():
            if isinstance(value, tuple):
                flat |= {f"{name.removesuffix('s')}{i}": x for i, x in enumerate(value, 1)}
            elif name not in not_the_rules:
                flat[name] = value
        return flat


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
