from typing import Any

from fastoptim._core.records import Settings, StepOptions

def update_array(
    settings: Settings,
    options: StepOptions,
    lr: float,
    count: int,
    grad_scale: float,
    keys: tuple[str | None, ...],
    arrays: tuple[Any, ...],
) -> None: ...
