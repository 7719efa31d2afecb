"""Noticing that a copied optimizer does not hold the arrays of the copied model.

joblib stores an array anew at each reference to it, and every copier turns a view into a separate
array. Either way the copy would train weights that its model never reads.
"""

import mmap
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastoptim._core.tree import subject
from fastoptim._types import Array

# Unpickled and memory-mapped arrays lie in these, and no model computes with them.
_RAW_MEMORY = (bytes, bytearray, memoryview, mmap.mmap)


class CopyProbe:
    """Travels with a copy, and sees how the copier treats shared arrays.

    Args:
        arrays: The parameters, by name.
        earlier: The probe that came with the object being copied, if that is a copy too.
    """

    _reason: str | None = None
    _bases: Mapping[str, weakref.ref[Array]] = {}

    def __init__(self, arrays: Mapping[str, Array], earlier: "CopyProbe | None") -> None:
        self._arrays, self._reason = arrays, earlier.why_orphaned() if earlier else None

    def __getstate__(self) -> tuple[Any, ...]:
        reason, bases = self._reason, {}
        for name, array in self._arrays.items():
            base = array
            while isinstance(base.base, np.ndarray):
                base = base.base
            if 0 < array.nbytes < base.nbytes:
                reason = reason or f"{subject('parameter', name)} was part of a larger array"
            elif base.base is not None and not isinstance(base.base, _RAW_MEMORY):
                owner = type(base.base).__name__
                reason = reason or f"{subject('parameter', name)} was a view of a {owner}"
            elif base.base is None and base is not array:
                # A model may hold `w.T` itself, or `w`. If it is `w`, the copy of `w` lives on.
                bases[name] = base
        return reason, bases, *[np.zeros(1)] * 2

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._reason, bases, first, second = state
        self._bases = {name: weakref.ref(base) for name, base in bases.items()}
        if first is not second:
            self._reason = "its copier stores an array anew at each reference"

    def why_orphaned(self) -> str | None:
        for name in (name for name, base in self._bases.items() if base() is not None):
            return f"{subject('parameter', name)} was a view of another array that was copied"
        return self._reason


def refuse_if_orphaned(probe: CopyProbe | None, owner: str = "opt") -> None:
    if probe and (reason := probe.why_orphaned()):
        raise RuntimeError(
            f"this is a copy, and {reason}, so its arrays may not be your model's. Assign your "
            f"model's arrays to `{owner}.params`, or write `{owner}.params = {owner}.params` to "
            "keep these; nothing was updated"
        )
