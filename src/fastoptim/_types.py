"""Types that several modules name."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

ArrayTree: TypeAlias = Any
"""An array, or lists, tuples, dicts, namedtuples and dataclasses of arrays, nested at will."""

Schedule: TypeAlias = Callable[[int], float]
Rate: TypeAlias = float | Schedule


class Norms(NamedTuple):
    """One parameter's 2-norms in a step's report.

    Attributes:
        gradient: After `grad_scale`, and before clipping.
        update: Of the change in the weights, decay and bounds included.
        weight: Of the new weights; with `Rows`, of those rows.
    """

    gradient: float
    update: float
    weight: float
