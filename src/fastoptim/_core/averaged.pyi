from collections.abc import Callable
from typing import final

from fastoptim._core.engine import Engine
from fastoptim._core.records import Record, StepOptions

@final
class Averaged:
    def __init__(
        self,
        engine: Engine,
        options: StepOptions,
        read: Callable[[], list[Record]],
        on_write: Callable[[], object] | None,
        on_exit: Callable[[], str | None],
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
