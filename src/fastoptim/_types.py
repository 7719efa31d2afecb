"""Type aliases."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

ArrayTree: TypeAlias = Any
"""An array, or lists, tuples and dicts of arrays, nested at will."""

Schedule: TypeAlias = Callable[[int], float]
Rate: TypeAlias = float | Schedule
