"""`torch.optim`, with a faster step for parameters on the CPU.

    import fastoptim.torch as optim

The names that it does not replace, such as `lr_scheduler`, are torch's own objects. A replacement
takes the arguments of torch's class, and these extra keywords. Those that are given are kept in the
parameter groups, and saved with them. The first three apply to the whole step, and the others may
differ by group.

- `clip_norm` scales all gradients by `min(1, clip_norm/norm)` within the step, and leaves `.grad`
  as it is.
- `nonfinite` says what a gradient does that is NaN or infinite, or would overflow the state.
  `"propagate"` is torch's behaviour. `"skip"` drops the whole step, and `"raise"` then also raises
  `FloatingPointError`.
- `seed` varies the stochastic rounding of bfloat16 weights and narrow state.
- `clip_value` clamps each element of the gradient, after `clip_norm`.
- `ema` is the decay of an average of the weights, which they hold inside
  `with optimizer.averaged():`.
- `state_dtype` narrows the state: `"bfloat16"` or `"int8"`, or torch's dtype of that name.

After a step, `optimizer.grad_norm` is the norm before clipping, with `clip_norm` or
`nonfinite="skip"`, and `optimizer.skipped_steps` counts the steps that were dropped.
"""

import pkgutil
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "fastoptim.torch needs torch 2.10 or later, which is not installed", name="torch"
    ) from None

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(
        "fastoptim.torch needs torch 2.10 or later, to read tensors through DLPack's C exchange "
        f"API, but this is torch {torch.__version__} (run `pip install 'torch>=2.10'`, or use "
        "torch.optim)"
    )

from fastoptim.torch._adagrad import Adagrad
from fastoptim.torch._ftrl import FTRL
from fastoptim.torch._lamb import LAMB
from fastoptim.torch._lion import Lion
from fastoptim.torch._optimizers import (
    SGD,
    Adadelta,
    Adafactor,
    Adam,
    Adamax,
    AdamW,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    SparseAdam,
)
from fastoptim.torch._quasi_newton import BFGS, LBFGS
from fastoptim.torch._schedule_free import ScheduleFreeAdamW

if TYPE_CHECKING:
    from torch.optim import ASGD as ASGD
    from torch.optim import Optimizer as Optimizer
    from torch.optim import Rprop as Rprop

    from fastoptim.torch import lr_scheduler as lr_scheduler
    from fastoptim.torch import swa_utils as swa_utils
    from fastoptim.torch.defer import defer_gradients
else:

    def __getattr__(name: str) -> Any:
        # Deferral needs many of torch's private names, so a change in one must not stop the import.
        if name != "defer_gradients":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fastoptim.torch.defer import defer_gradients

        return defer_gradients


__all__ = [
    "BFGS",
    "FTRL",
    "LAMB",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "defer_gradients",
]


def _add_the_rest_of_torch_optim() -> None:
    """The names and the submodules are read from torch, so they include a later release's."""
    ours = {name: globals()[name] for name in __all__ if name in torch.optim.__all__}
    theirs = {name: getattr(torch.optim, name) for name in torch.optim.__all__ if name not in ours}
    globals().update(theirs)
    __all__.extend(theirs)
    for _, name, _ in pkgutil.iter_modules(torch.optim.__path__):
        if not name.startswith("_") and (module := sys.modules.get(f"torch.optim.{name}")):
            if replaced := {key: kind for key, kind in ours.items() if key in vars(module)}:
                contents, module = vars(module), ModuleType(name)
                vars(module).update(contents, __name__=f"{__name__}.{name}", **replaced)
            sys.modules[f"{__name__}.{name}"] = module


_add_the_rest_of_torch_optim()
