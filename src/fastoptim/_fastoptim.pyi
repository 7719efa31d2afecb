from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

from numpy.typing import NDArray

VERSION: str
MAX_THREADS: int
ISAS: tuple[str, ...]
RULES: tuple[str, ...]
NONFINITE_MODES: tuple[str, ...]

def get_isa() -> str: ...
def set_isa(name: str) -> None: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int) -> None: ...
def get_auto_threads() -> int: ...
def set_auto_threads(limit: int) -> None: ...
def subject(noun: str, name: str) -> str: ...
def ewma(series: NDArray[Any], beta: float, bias_correction: bool) -> NDArray[Any]: ...

@final
class Settings:
    @property
    def slots(self) -> tuple[str | None, ...]: ...
    def __init__(
        self,
        rule: str,
        options: Mapping[str, float],
        slots: Iterable[str | None],
        lr: float = 0,
        weight_decay: float = 0,
        decoupled: bool = False,
        maximize: bool = False,
        clip_value: float | None = None,
        ema: float | None = None,
    ) -> None: ...

@final
class Policy:
    def __init__(
        self,
        clip_norm: float | None = None,
        nonfinite: str = "raise",
        seed: int = 0,
        threads: int = 0,
        openmp: tuple[int, int] | None = None,
    ) -> None: ...

@final
class Tree:
    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def positional_names(self) -> tuple[str, ...]: ...
    def __init__(self, tree: Any) -> None: ...
    def leaves(self, tree: Any, noun: str) -> list[Any]: ...
    def rebuild(self, leaves: Iterable[Any]) -> Any: ...

class Engine:
    @property
    def grad_norm(self) -> float | None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...

@final
class TreeEngine(Engine):
    step_count: int
    skipped_steps: int
    paused: bool
    @property
    def tree(self) -> Tree: ...
    def __init__(self, params: Any, noun: str = "gradient") -> None: ...
    def parameters(self, params: Any) -> list[NDArray[Any]]: ...
    def adopt(
        self,
        i: int,
        group: int,
        key: int,
        slots: Sequence[NDArray[Any] | None],
        average: NDArray[Any] | None,
    ) -> None: ...
    def progress(self, i: int) -> tuple[int, float | None, NDArray[Any] | None]: ...
    def set_progress(
        self, i: int, count: int, running: float | None, averaged_until: NDArray[Any] | None
    ) -> None: ...
    def step(
        self,
        params: Any,
        grads: Any,
        grad_scale: float,
        settings: tuple[Settings, ...],
        rates: tuple[float, ...] | Callable[[int], tuple[float, ...]],
        policy: Policy,
    ) -> None: ...

@final
class ListEngine(Engine):
    @property
    def wrote(self) -> bool: ...
    def __init__(self, tensors: bool = False) -> None: ...
    def step(
        self,
        jobs: Iterable[tuple[Any, ...]],
        name_of: Callable[[int], str],
        policy: Policy,
        grad_scale: float = 1.0,
    ) -> None: ...
