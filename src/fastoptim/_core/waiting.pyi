from collections.abc import Callable
from typing import Any, final

from fastoptim._core.records import StepOptions

@final
class WaitingRows:
    def catch_up(
        self, ids: Any = None, options: StepOptions = ..., then: Callable[[], Any] | None = None
    ) -> Any: ...
    def close(self, options: StepOptions) -> None: ...
