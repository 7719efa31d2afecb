from collections.abc import Callable, Iterable
from typing import Any, final

from fastoptim._core.records import Record, StepOptions
from fastoptim._core.tensors import TensorReader

@final
class Engine:
    step_count: int
    skipped_steps: int
    reductions: int
    def __init__(self, reader: TensorReader | None = None, owns_state: bool = False) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    @property
    def grad_norm(self) -> float | None: ...
    def take_over(self, earlier: Engine) -> None: ...
    def refuse_while_averaged(self, action: str) -> None: ...
    def share_failure(self, options: StepOptions, reductions: int) -> None: ...
    def step(
        self,
        records: list[Record],
        options: StepOptions,
        commits: Iterable[Callable[[], object]],
        name_of: Callable[[Any], str],
        may_repair: bool = False,
    ) -> list[int]: ...
