"""Noticing that a copied optimizer cannot hold the arrays of the copied model.

joblib stores an array anew at each reference to it, and every copier turns the parts of one buffer
into separate arrays. Either way the copy would train weights that its model never reads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastoptim._core.tree import subject
from fastoptim._types import Array

_PROBE = np.zeros(1)


def witness(names: Sequence[str], arrays: Sequence[Array]) -> dict[str, Any]:
    """What to send along with a copy: one tiny array twice, and the name of any partial view."""
    parts = (name for name, array in zip(names, arrays, strict=True) if _is_part(array))
    return {"probes": [_PROBE, _PROBE], "part": next(parts, None)}


def _is_part(array: Array) -> bool:
    whole: Any = array  # It may be a Table.
    while isinstance(getattr(whole, "base", None), np.ndarray):
        whole = whole.base
    return whole is not array and 0 < array.nbytes < whole.nbytes


def why_orphaned(copied_witness: dict[str, Any]) -> str | None:
    first, second = copied_witness["probes"]
    if first is not second:
        return "its copier stores an array anew at each reference"
    if copied_witness["part"] is not None and first is not _PROBE:  # A shallow copy has the views.
        return f"{subject('parameter', copied_witness['part'])} was part of a larger array"
    return None


def refuse_if_orphaned(reason: str | None) -> None:
    if reason:
        raise RuntimeError(
            f"this optimizer is a copy, and {reason}, so its arrays may not be your model's. "
            "Assign your model's arrays to `opt.params`, or write `opt.params = opt.params` to "
            "keep these; nothing was updated"
        )
