"""Tensors of bfloat16 and int8 state, converted by `fastoptim._state.narrow`."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fastoptim._state import narrow
from fastoptim._state.slots import Slot
from fastoptim._types import Array

DTYPES = {"bfloat16": torch.bfloat16, "int8": torch.int8}


class Int8State(Tensor):
    """The bytes of int8 state. An index into them is not an index of the parameter's rows, so they
    refuse one. `parameter_shape` stays with them in a state dict, which has plain tensors."""

    parameter_shape: tuple[int, ...]
    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "int8 state is one vector of blocks, so it cannot be indexed by the parameter's rows "
            "(use state_dtype='bfloat16' for state that you edit)"
        )

    __getitem__ = __setitem__ = index_select = narrow = select = _refuse
    index_fill_ = index_copy_ = index_put_ = masked_fill_ = _refuse

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return _labelled(self, self.parameter_shape, Int8State)

    def clone(self, **options: Any) -> Tensor:
        return _labelled(super().clone(**options), self.parameter_shape, Int8State)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Int8State({self.detach()!r})"

    def saved(self) -> Tensor:
        return _labelled(self, self.parameter_shape, Tensor)


def _labelled(vector: Tensor, shape: tuple[int, ...], kind: Any) -> Tensor:
    labelled: Any = vector.detach()  # `as_subclass` would make a view, which counts as an alias.
    labelled.__class__, labelled.parameter_shape = kind, shape
    return labelled  # type: ignore[no-any-return]


def as_int8_state(p: Tensor, vector: Tensor) -> Tensor:
    return _labelled(vector, tuple(p.shape), Int8State)


def filled_int8(p: Tensor, slot: Slot, value: float) -> Tensor:
    shape = tuple(p.shape)
    if not value:
        return as_int8_state(p, torch.zeros(slot.shape(shape), dtype=torch.int8, device="cpu"))
    return as_int8_state(p, _tensor(narrow.filled(value, shape, narrow.INT8)))


def convertible(p: Tensor, state: dict[str, Any], slot: Slot, dtype: torch.dtype) -> Tensor:
    """A slot's tensor, or its values in a form that torch can cast to `dtype`."""
    value: Tensor = state[slot.name]
    mean = state.get(slot.mean) if slot.mean and value.dtype in DTYPES.values() else None
    if value.dtype is dtype or (mean is None and torch.int8 not in (value.dtype, dtype)):
        return value
    target = narrow.INT8 if dtype is torch.int8 else np.dtype(np.float32)
    mean = None if mean is None else _array(mean)
    value = _tensor(narrow.converted(_array(value), tuple(p.shape), target, mean))
    return as_int8_state(p, value) if dtype is torch.int8 else value


def _array(tensor: Tensor) -> Array:
    """A copy, since `is_aliased` is true of a tensor that shares memory with NumPy."""
    tensor = tensor.detach().to("cpu", copy=True).to_dense()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _tensor(array: Array) -> Tensor:
    """A copy, for the same reason as in `_array`."""
    return torch.tensor(array, device="cpu")
