from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

from numpy.typing import NDArray

from fastoptim._core.tree import Tree

NONFINITE_MODES: tuple[str, ...]

def update_array(
    settings: Settings,
    options: StepOptions,
    lr: float,
    updates: int,
    grad_scale: float,
    p: Any,
    g: Any,
    slots: tuple[Any, ...],
) -> None: ...

@final
class Settings:
    @property
    def slots(self) -> tuple[Any, ...]: ...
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
    ) -> None: ...

@final
class StepOptions:
    def __init__(
        self,
        clip_norm: float | None = None,
        nonfinite: str = "raise",
        seed: int = 0,
        threads: int = 0,
        openmp: tuple[int, int] | None = None,
        all_reduce: Callable[[NDArray[Any]], object] | None = None,
    ) -> None: ...

class Engine:
    @property
    def grad_norm(self) -> float | None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...

@final
class TreeEngine(Engine):
    step_count: int
    skipped_steps: int
    @property
    def in_averaged(self) -> bool: ...
    @property
    def tree(self) -> Tree: ...
    def __init__(self, params: Any) -> None: ...
    def parameters(self, params: Any) -> list[NDArray[Any]]: ...
    def bind_state(
        self,
        i: int,
        key: int,
        slots: Sequence[NDArray[Any] | None],
        average: NDArray[Any] | None,
    ) -> None: ...
    def set_groups(self, groups: list[int], frozen: list[bool], replicas: list[int]) -> None: ...
    def replace(self, earlier: TreeEngine) -> None: ...
    def accumulate(self, params: Any, grads: Any, settings: tuple[Settings, ...]) -> None: ...
    def accumulated(self, i: int) -> tuple[Any, Any, Any]: ...
    def set_accumulated(self, i: int, dense: Any, ids: Any, values: Any) -> None: ...
    def progress(self, i: int) -> tuple[int, int, int | NDArray[Any]]: ...
    def set_progress(
        self, i: int, updates: int, average_steps: int, until: int | NDArray[Any]
    ) -> None: ...
    def step(
        self,
        params: Any,
        grads: Any,
        grad_scale: float,
        report: bool,
        settings: tuple[Settings, ...],
        rates: tuple[float, ...] | Callable[[int], tuple[float, ...]],
        options: StepOptions,
    ) -> dict[str, Any] | None: ...
    def catch_up_averages(
        self, params: Any, settings: tuple[Settings, ...], indices: list[int]
    ) -> None: ...
    def averaged(
        self, params: Any, settings: tuple[Settings, ...]
    ) -> AbstractContextManager[None]: ...

@final
class ListGroup:
    def __init__(
        self,
        params: Iterable[Any],
        settings: Settings | None = None,
        state_dtype: str | None = None,
        general_job: Callable[[int, Any, Any], tuple[Any, ...] | None] | None = None,
        ema_steps: int | None = None,
        vector_settings: Settings | None = None,
        state: dict[str, Any] | None = None,
        takes_rows: bool = False,
    ) -> None: ...

@final
class ListEngine(Engine):
    skipped_steps: int
    def __init__(
        self,
        count: str,
        gradients: tuple[str, ...],
        plain_types: tuple[type, type],
        mark_written: Callable[[list[Any]], object],
        sparse_parts: tuple[Callable[[Any], Any], Callable[[Any], Any]],
    ) -> None: ...
    def step(
        self,
        groups: Iterable[ListGroup],
        states: Mapping[Any, Mapping[str, Any]],
        name_of: Callable[[int], str],
        options: StepOptions,
        commits: list[Callable[[], object]],
        shard_of: Callable[[Any, Any], tuple[Any, ...]] | None = None,
    ) -> None: ...

@final
class ListAveraged:
    def __init__(
        self, engine: ListEngine, prepare: Callable[[], list[Any]], drop_copies: Callable[[], None]
    ) -> None: ...
    def catch_up(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
