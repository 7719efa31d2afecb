from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, final

from fastoptim._types import Array

MAX_HISTORY: int
MAX_DENSE_SIZE: int
CONVERGED: int
LIMIT: int
FAILED: int
BAD_START: int
STOPPED: int
RESTART: tuple[int, str]
BY_CALLBACK: tuple[int, str]
OUT_OF_STEPS: tuple[int, str]
OUT_OF_EVALUATIONS: tuple[int, str]
NOT_FINITE_AT_START: tuple[int, str]
NOT_FINITE_AHEAD: tuple[int, str]

def why_not_weights(value: object) -> str | None: ...
def why_not_writable(array: Array) -> str | None: ...

class _Problem(Protocol):
    def start(self) -> float: ...
    def write(self) -> None: ...
    def evaluate(self) -> float: ...

@final
class Solver:
    lock: AbstractContextManager[Any]
    running: bool
    searching: bool
    trial: Array
    trial_gradient: Array
    point: Array
    gradient: Array
    direction: Array
    lower: Array
    upper: Array
    progress: dict[str, float]
    def __init__(
        self,
        size: int,
        dtype: Any,
        history: int | None,
        self_scaling: bool = True,
        bounded: bool = False,
        epsilon: float = 0,
    ) -> None: ...
    def use_threads(self, threads: int, openmp: tuple[int, int] | None) -> None: ...
    def set_search(
        self,
        first_step: float = 1,
        c1: float = 1e-4,
        c2: float = 0.9,
        max_trials: int = 30,
        raises_scale: bool = False,
    ) -> None: ...
    def pairs(self) -> list[tuple[Array, Array]]: ...
    def add_pair(self) -> tuple[Array, Array]: ...
    def triangle(self, with_pair: bool = False) -> Array | None: ...
    def triangle_rows(self) -> list[Array]: ...
    def refuse_if_running(self, action: str) -> None: ...
    def measure(self) -> float: ...
    def fixed_step(self, step: float, least_product: float) -> float: ...
    def retreat(self) -> None: ...
    def run(
        self,
        problem: _Problem,
        stop: Callable[[int, int], tuple[int, str] | None],
        max_steps: float,
        max_evaluations: float,
        least_steps: int = 0,
    ) -> tuple[float, int, int, int, str]: ...
