from collections.abc import Callable
from typing import Any, final

import numpy as np

from fastoptim._core.tree import Tree
from fastoptim._types import Array

def cross_entropy(
    logits: Array, labels: Array, ignore_index: int | None
) -> tuple[np.floating[Any], Array] | None: ...
def ewma(series: Array, beta: float, bias_correction: bool) -> Array: ...
def average_dtype(x: Array) -> type[np.floating[Any]]: ...

@final
class Stream:
    count: int
    tree: Tree
    means: tuple[Array, ...]
    dtypes: tuple[type[np.floating[Any]], ...]
    def __init__(
        self, beta: float, corrected: bool, count: int = 0, means: Any = None, dtypes: Any = ()
    ) -> None: ...
    def state(self) -> dict[str, Any]: ...
    def update(self, x: Any) -> None: ...

def copy_all(
    targets: list[Any], sources: list[Any], commit: Callable[[], object] | None = None
) -> bool: ...
