"""Replacements for `torch.optim`'s classes, with a faster step for parameters on the CPU.

    from fastoptim.torch import AdamW

Each takes the arguments of torch's class, and `clip_norm`, `clip_value`, `ema`, `nonfinite`,
`state_dtype` and `seed`.
"""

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
        f"API, but this is torch {torch.__version__}"
    )

from fastoptim.torch._adagrad import Adagrad
from fastoptim.torch._defer import defer_gradients
from fastoptim.torch._optimizers import (
    LAMB,
    SGD,
    Adadelta,
    Adafactor,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    SparseAdam,
)
from fastoptim.torch._schedule_free import ScheduleFreeAdamW

__all__ = [
    "LAMB",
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
