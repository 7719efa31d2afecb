"""Fast, in-place optimizer steps on the CPU.

```python
opt = fastoptim.Adam(params, lr=1e-3)  # one array, or lists, tuples and dicts of arrays
opt.step(grads)                        # the same structure; updates params in place
```
"""

import contextlib as _contextlib
import importlib as _importlib
import typing as _typing

from fastoptim import _runtime, kernels, optimizers, schedules
from fastoptim._averages import EMA, ewma
from fastoptim._core import runtime as _core_runtime
from fastoptim._gradients import Outer, Rows
from fastoptim._runtime import get_num_threads, info, set_num_threads
from fastoptim._table import Table
from fastoptim.optimizers import *  # noqa: F403
from fastoptim.optimizers.groups import Group
from fastoptim.quasi_newton import BFGS, LBFGS

__version__ = _core_runtime.VERSION
__all__ = [
    "BFGS",
    "EMA",
    "LBFGS",
    "Group",
    "Outer",
    "Rows",
    "Table",
    "constrained",
    "curvature",
    "ewma",
    "get_num_threads",
    "info",
    "kernels",
    "reference",
    "schedules",
    "set_num_threads",
    "training",
]
__all__ += optimizers.__all__

# A step needs none of these, so each is imported on first use.
_ON_DEMAND = ("constrained", "curvature", "reference", "training")
if _typing.TYPE_CHECKING:
    from fastoptim import constrained, curvature, reference, training
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'fastoptim' has no attribute {name!r}")
        return _importlib.import_module(f"fastoptim.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_DEMAND})


_runtime.configure_from_environment()

# threadpoolctl has no plug-in discovery, so registering now is what serves a later import of it.
with _contextlib.suppress(ImportError, AttributeError):
    from fastoptim._runtime import threadpools  # noqa: F401
