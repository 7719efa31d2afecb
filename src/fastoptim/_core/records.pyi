from collections.abc import Callable, Iterable, Mapping
from typing import Any, final

from fastoptim._types import Array

NONFINITE_MODES: tuple[str, ...]
AVERAGE_KEY: str
CLOCK_KEY: str

def needs_whole_tensors(rule: str) -> bool: ...

@final
class Settings:
    def __init__(
        self,
        rule: str,
        options: Mapping[str, float],
        slots: Iterable[Any],
        lr: float = 0,
        weight_decay: float = 0,
        decoupled: bool = False,
        maximize: bool = False,
        clip_value: float | None = None,
        ema: float | None = None,
        bounds: tuple[float | None, float | None] = ...,
        count_key: str | None = None,
        needs_count: bool = True,
    ) -> None: ...
    def with_rate(self, lr: float) -> Settings: ...
    def with_coefficient(self, name: str, value: Any) -> Settings: ...

@final
class StepOptions:
    def __init__(
        self,
        clip_norm: float | None = None,
        nonfinite: str = "raise",
        seed: int = 0,
        threads: int = 0,
        openmp: tuple[int, int] | None = None,
        all_reduce: Callable[[Array], object] | None = None,
    ) -> None: ...

class Record:
    name: Any
    weight: Any
    gradient: Any
    state: Any
    arrays: Any
    waiting: Any
    settings: Settings
    count: int
    average_steps: int
    last_ema: float
    rounding_key: int
    replicas: int
    has_new_state: bool
    def __init__(
        self, name: Any, weight: Any, gradient: Any, state: Any, settings: Settings
    ) -> None: ...
