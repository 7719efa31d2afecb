from collections.abc import Container
from typing import Any, final

import numpy as np

from fastoptim._core.engine import Engine
from fastoptim._core.rates import StepRates
from fastoptim._core.records import Record, Settings, StepOptions
from fastoptim._core.sums import MicroBatches
from fastoptim._core.tree import Tree
from fastoptim._state.slots import Slot
from fastoptim._types import Array, Norms

@final
class TreeRecord(Record):
    leaf: Any
    array: Array
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    precision: np.dtype[Any]
    is_complex: bool
    profile: int
    frozen: bool
    has_rule_state: bool
    slots: tuple[Slot, ...]
    sum: MicroBatches
    def restart_averages(self, kept: Container[str] = ()) -> None: ...

@final
class TreeStep:
    params: Any
    tree: Tree
    engine: Engine
    records: list[TreeRecord]
    def __init__(self, params: Any) -> None: ...
    def ignore_frozen_gradients(self) -> None: ...
    def weights(self) -> list[Array]: ...
    def catch_up(self) -> None: ...
    def restart_averages(self) -> None: ...
    def accumulate(self, grads: Any, settings: tuple[Settings, ...]) -> None: ...
    def step(
        self,
        settings: tuple[Settings, ...],
        rates: StepRates,
        options: StepOptions,
        grads: Any,
        grad_scale: float,
        report: bool,
    ) -> dict[str, Norms] | None: ...
