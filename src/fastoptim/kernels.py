"""One compiled update of one array, for callers who own the state.

Each optimizer class has a function here with its name in lower case, such as
`adam(p, g, m, v, step=t, lr=1e-3)`. It updates `p` and the state in place. The state has the shape
and dtype of `p`, which is float32 or float64. `step` is the number of this update, from 1, and is
required where the formula has `t`. The other keywords are those of the class and of its `step`,
less those that concern state: `ema`, `groups`, `state_dtype`, `seed` and the initial value.

`fastoptim.reference` has the same functions in plain NumPy.
"""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any

import numpy as np

from fastoptim import _checks, optimizers
from fastoptim._config import configure, step_policy
from fastoptim._fastoptim import ListEngine
from fastoptim._optimizer import Optimizer
from fastoptim._state import MAX_COUNT

__all__ = []

_SHARED = {
    "grad_scale": 1.0,
    "clip_norm": None,
    "clip_value": None,
    "maximize": False,
    "nonfinite": "raise",
}


def _kernel(optimizer: type[Optimizer]) -> Callable[..., None]:
    """Derives the function from the class, so that a rule's keywords are written once."""
    name = optimizer.__name__.lower()
    declared = signature(optimizer).parameters
    own = {k: p.default for k, p in declared.items() if p.kind is Parameter.KEYWORD_ONLY}
    fixed = {k: own[k] for k in own if k.startswith("initial_")}
    state = configure(optimizer._recipe, own).recipe.state
    arrays = {"p": True, "g": True, **state}
    keywords = {"step": None, "lr": declared["lr"].default}
    keywords |= {k: v for k, v in own.items() if k not in fixed} | _SHARED
    public = Signature(
        [
            Parameter(k, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if used else None)
            for k, used in arrays.items()
        ]
        + [Parameter(k, Parameter.KEYWORD_ONLY, default=v) for k, v in keywords.items()]
    )

    def kernel(*args: Any, **kwargs: Any) -> None:
        values: dict[str, Any] = keywords | public.bind(*args, **kwargs).arguments
        p, g, *slots = (values.pop(key, None) for key in arrays)
        step, lr, grad_scale = values.pop("step"), values.pop("lr"), values.pop("grad_scale")
        config = configure(optimizer._recipe, values | fixed, _checks.non_negative("lr", lr))
        if step is None and config.recipe.uses_count:
            raise TypeError(f"{name}() needs step=, the number of this update, from 1")
        count = 0 if step is None else _checks.integer("step", step, 1, MAX_COUNT) - 1
        for key, slot, used in zip(state, slots, config.layout.slots, strict=True):
            if slot is not None and not used:
                raise ValueError(f"{name}() was given {key}, which these options do not use")
        if isinstance(p, np.ndarray) and p.dtype.type.__name__ == "bfloat16":
            raise TypeError(f"bfloat16 weights need fastoptim.{optimizer.__name__}, not {name}()")
        if g is not None:
            job = (config.settings, 0, p, g, count, None, *slots)
            ListEngine().step([job], lambda _: "p", step_policy(values), grad_scale)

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
