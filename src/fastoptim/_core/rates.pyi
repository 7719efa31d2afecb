from collections.abc import Callable
from typing import Any, final

from fastoptim._types import Rate, Schedule

@final
class BuiltInSchedule:
    def __init__(self, maker: Callable[..., Schedule], *arguments: Any) -> None: ...
    def __call__(self, k: int) -> float: ...

def is_built_in(schedule: Schedule) -> bool: ...
def value_at(rate: Rate, k: int) -> float: ...

@final
class StepRates:
    def __init__(
        self,
        base: Rate,
        base_factor: float,
        own_rates: tuple[Rate | None, ...],
        own_factor: float,
        own_scales: tuple[float, ...],
    ) -> None: ...
