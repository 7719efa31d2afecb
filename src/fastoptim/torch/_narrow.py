"""Tensors of bfloat16 and int8 state, converted by `fastoptim.optimizers.narrow`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastoptim._types import Array
from fastoptim.optimizers import narrow
from fastoptim.optimizers.spec import Slot

DTYPES = {"bfloat16": torch.bfloat16, "int8": torch.int8}


def stored_shape(p: Tensor, dtype: torch.dtype) -> tuple[int, ...]:
    shape = tuple(p.shape)
    return narrow.stored_shape(shape, narrow.INT8) if dtype is torch.int8 else shape


def filled_int8(p: Tensor, value: float) -> Tensor:
    if not value:
        return torch.zeros(stored_shape(p, torch.int8), dtype=torch.int8, device="cpu")
    return _tensor(narrow.filled(value, tuple(p.shape), narrow.INT8))


def convertible(p: Tensor, state: dict[str, Any], slot: Slot, dtype: torch.dtype) -> Tensor:
    """A slot's tensor, or its values in a form that torch can cast to `dtype`."""
    value: Tensor = state[slot.name]
    mean = state.get(slot.mean) if slot.mean and value.dtype in DTYPES.values() else None
    if value.dtype is dtype or (mean is None and torch.int8 not in (value.dtype, dtype)):
        return value
    target = narrow.INT8 if dtype is torch.int8 else np.dtype(np.float32)
    mean = None if mean is None else _array(mean)
    return _tensor(narrow.converted(_array(value), tuple(p.shape), target, mean))


def _array(tensor: Tensor) -> Array:
    """A copy, since `is_aliased` is true of a tensor that shares memory with NumPy."""
    tensor = tensor.detach().to("cpu", copy=True).to_dense()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _tensor(array: Array) -> Tensor:
    """A copy, for the same reason as in `_array`."""
    return torch.tensor(array, device="cpu")
