"""One compiled update of one array, for callers who own the state.

Each optimizer class has a function here with its name in lower case, such as
`adam(p, g, m, v, step=t, lr=1e-3)`. It updates `p` and the state in place. The state has the dtype
of `p`, which is float32 or float64, and the shapes that the class's `state_dict` shows. `step` is
the number of this update, from 1, and is required where the formula has `t`. The other keywords are
the class's and `grad_scale`, less `ema`, `groups`, `state_dtype`, `seed`, `all_reduce` and the
initial value.

`fastoptim.reference` has the same functions in plain NumPy.

```python
p, m, v = np.ones(3), np.zeros(3), np.zeros(3)
fastoptim.kernels.adam(p, np.full(3, 0.5), m, v, step=1, lr=0.1)
assert np.allclose(p, 0.9)
```
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any

import numpy as np

from fastoptim import _checks, optimizers
from fastoptim._checks import MAX_COUNT
from fastoptim._core.array_step import update_array
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.hyperparameters import SHARED_DEFAULTS, right_keyword
from fastoptim.optimizers.spec import step_options

__all__ = []

_SCALARS = {float, int, bool, str, type(None), np.float32, np.float64}
_SHARED = {
    k: SHARED_DEFAULTS[k] for k in ("clip_norm", "clip_value", "maximize", "bounds", "nonfinite")
}


def _immutable(values: Iterable[Any]) -> bool:
    return all(type(v) in _SCALARS or (type(v) is tuple and _immutable(v)) for v in values)


def _kernel(optimizer: type[Optimizer]) -> Callable[..., None]:
    """Derives the function from the class's signature and spec."""
    name, spec = optimizer.__name__.lower(), optimizer._kernel_spec or optimizer._spec
    declared = signature(optimizer).parameters
    default_lr = declared["lr"].default
    defaults = {k: p.default for k, p in declared.items() if p.kind is Parameter.KEYWORD_ONLY}
    defaults |= _SHARED
    slots = [slot for slot in spec.slots if slot]
    initial_values = {slot.initial for slot in slots}
    keywords = {k: v for k, v in defaults.items() if k not in initial_values}
    state = {slot.name: not slot.when for slot in slots}
    scalars = [i for i, slot in enumerate(slots, 2) if slot.extent == "tensor"]
    by_rank = spec.by_rank
    arrays = {"p": True, "g": True, **state}
    public = Signature(
        [
            Parameter(k, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if used else None)
            for k, used in arrays.items()
        ]
        + [
            Parameter(k, Parameter.KEYWORD_ONLY, default=v)
            for k, v in {"step": None, "lr": default_lr, **keywords, "grad_scale": 1.0}.items()
        ]
    )

    def prepare(array_count: int, ndim: int, given: dict[str, Any]) -> tuple[Any, ...]:
        config = spec.configure(defaults | given, ndim)
        used = [ours for ours, slot in zip(config.slots, spec.slots, strict=False) if slot]
        keys = tuple(slot and slot.name for slot in used)
        unused = [i for i in range(2, array_count) if i - 2 >= len(keys) or not keys[i - 2]]
        return config.settings(), step_options(defaults | given), config.uses_count, unused, keys

    # Checking the keywords takes as long as updating tens of thousands of elements.
    @lru_cache(maxsize=64, typed=True)
    def prepare_usual(array_count: int, ndim: int, /, **given: Any) -> tuple[Any, ...] | None:
        """None if arrays come by name, or a value could change in place."""
        usual = sum(arrays.values()) <= array_count <= len(arrays)
        usual = usual and given.keys() <= keywords.keys() and _immutable(given.values())
        return prepare(array_count, ndim, given) if usual else None

    def kernel(
        *args: Any, step: Any = None, lr: Any = default_lr, grad_scale: Any = 1.0, **given: Any
    ) -> None:
        ndim = getattr(args[0] if args else given.get("p"), "ndim", 2) if by_rank else 2
        try:
            prepared = prepare_usual(len(args), ndim, **given)
        except TypeError:  # An array or a list cannot be a key. Any other cause recurs below.
            prepared = None
        if prepared is None:
            for key in given.keys() - public.parameters.keys():
                hint = right_keyword(key, public.parameters)
                raise TypeError(f"{name}() got an unexpected keyword argument {key!r}; {hint}")
            try:
                given = public.bind(*args, **given).arguments
            except TypeError as error:
                raise TypeError(f"{name}() {error}") from None
            args = tuple(given.pop(key, None) for key in arrays)
            usual = _immutable(given.values())
            prepared = (usual and prepare_usual(len(args), ndim, **given)) or prepare(
                len(args), ndim, given
            )
        settings, options, uses_count, unused, keys = prepared
        if type(step) is not int or not 0 < step <= MAX_COUNT:
            if step is None and uses_count:
                raise TypeError(f"{name}() needs step=, the number of this update, from 1")
            step = 1 if step is None else _checks.integer("step", step, 1, MAX_COUNT)
        for i in unused:
            if args[i] is not None:
                key = list(arrays)[i]
                raise ValueError(f"{name}() was given {key}, which these options do not use")
        for i in scalars:
            if args[i] is None:
                raise TypeError(f"{name}() needs {list(arrays)[i]}, a 0-d array that starts at 0")
        if type(lr) is not float:
            lr = _checks.number("lr", lr)
        update_array(settings, options, lr, step - 1, grad_scale, keys, args)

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
