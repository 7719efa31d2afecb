"""One compiled update of one array, for callers who own the state.

Each optimizer class has a function here with its name in lower case, such as
`adam(p, g, m, v, step=t, lr=1e-3)`. It updates `p` and the state in place. The state has the shape
and dtype of `p`, which is float32 or float64. `step` is the number of this update, from 1, and is
required where the formula has `t`. The other keywords are those of the class and of its `step`,
less those that concern state: `ema`, `groups`, `state_dtype`, `seed` and the initial value.

`fastoptim.reference` has the same functions in plain NumPy.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any

import numpy as np

from fastoptim import _checks, optimizers
from fastoptim._fastoptim import ListEngine, Policy, Settings
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Config, step_options
from fastoptim.optimizers.state import MAX_COUNT

__all__ = []

_SCALARS = {float, int, bool, str, type(None), np.float32, np.float64}
_SHARED = {
    "clip_norm": None,
    "clip_value": None,
    "maximize": False,
    "nonfinite": "raise",
}


def _immutable(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) not in _SCALARS and not (type(value) is tuple and _immutable(value)):
            return False
    return True


def _kernel(optimizer: type[Optimizer]) -> Callable[..., None]:
    """Derives the function from the class, so that a rule's keywords are written once."""
    name = optimizer.__name__.lower()
    spec = optimizer._spec
    declared = signature(optimizer).parameters
    own = {k: p.default for k, p in declared.items() if p.kind is Parameter.KEYWORD_ONLY}
    fixed = {k: own[k] for k in own if any(slot.initial == k for slot in spec.slots)}
    state = {slot.name: not slot.when for slot in spec.slots if slot.extent == "element"}
    arrays = {"p": True, "g": True, **state}
    options = {"lr": declared["lr"].default} | {k: own[k] for k in own if k not in fixed} | _SHARED
    keywords = {"step": None, **options, "grad_scale": 1.0}
    public = Signature(
        [
            Parameter(k, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if used else None)
            for k, used in arrays.items()
        ]
        + [Parameter(k, Parameter.KEYWORD_ONLY, default=v) for k, v in keywords.items()]
    )

    required = sum(arrays.values())

    def prepare(**given: Any) -> tuple[Config, Settings, Policy]:
        values = options | given
        lr = _checks.non_negative("lr", values.pop("lr"))
        config = spec.configure(values | fixed)
        return config, config.settings(lr), step_options(values)

    # Checking the keywords takes as long as updating tens of thousands of elements.
    prepared = lru_cache(maxsize=16, typed=True)(prepare)

    def kernel(*args: Any, **given: Any) -> None:
        if not (required <= len(args) <= len(arrays) and given.keys() <= keywords.keys()):
            try:
                given = public.bind(*args, **given).arguments
            except TypeError as error:
                raise TypeError(f"{name}() {error}") from None
            args = tuple(given.pop(key, None) for key in arrays)
        p, g, *slots = args + (None,) * (len(arrays) - len(args))
        step, grad_scale = given.pop("step", None), given.pop("grad_scale", 1.0)
        config, settings, policy = (prepared if _immutable(given.values()) else prepare)(**given)
        if step is None and config.uses_count:
            raise TypeError(f"{name}() needs step=, the number of this update, from 1")
        count = 0 if step is None else _checks.integer("step", step, 1, MAX_COUNT) - 1
        for key, slot, used in zip(state, slots, config.slots, strict=False):
            if slot is not None and not used:
                raise ValueError(f"{name}() was given {key}, which these options do not use")
        if isinstance(p, np.ndarray) and p.dtype.type.__name__ == "bfloat16":
            raise TypeError(f"bfloat16 weights need fastoptim.{optimizer.__name__}, not {name}()")
        if g is not None:
            job = (settings, 0, p, g, count, None, *slots)
            ListEngine().step([job], lambda _: "p", policy, grad_scale)

    kernel.__name__ = kernel.__qualname__ = name
    kernel.__doc__ = f"One update of `fastoptim.{optimizer.__name__}`, in place."
    kernel.__signature__ = public  # type: ignore[attr-defined]
    return kernel


for _name in optimizers.__all__:
    if _name != "Optimizer":
        globals()[_name.lower()] = _kernel(getattr(optimizers, _name))
        __all__.append(_name.lower())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., None]: ...
