"""What is updated, by which rule, and the numbers that every contender starts from."""

import inspect
import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastoptim import reference

Array = NDArray[Any]
Shape = tuple[int, ...]
# "whole" is a dense step in which a weight's move depends on other elements. "custom" is for
# contenders that are trials, and read what they need from the shapes and the options.
Kind = Literal[
    "dense",
    "whole",
    "sparse",
    "factors",
    "numpy loop",
    "torch loop",
    "training",
    "import",
    "custom",
    "count",  # A trial that gives a count in place of a time.
]

CLIP_NORM = 1.0
EMA = 0.999
BATCH = 64
IDS_PER_STEP = 256

_PERIOD = 65521  # A prime, so that the values do not line up with pages or vectors.


class SparseGradient(NamedTuple):
    ids: Array
    values: Array


class Factors(NamedTuple):
    """The gradient `a.T @ b`."""

    a: Array
    b: Array


@dataclass(frozen=True)
class Workload:
    shapes: tuple[Shape, ...] = ()
    rule: str = "adam"  # The name of a function in fastoptim.reference.
    kind: Kind = "dense"
    options: dict[str, Any] = field(default_factory=dict)  # Those that are not the default.
    dtype: str = "float32"
    state_dtype: str | None = None  # None is full precision.
    gradient_dtype: str | None = None  # None is the parameters' dtype.
    gradient_order: Literal["C", "F"] = "C"
    clip_and_average: bool = False
    report: bool = False
    zero_gradients: int = 0  # The steps that age the state before it is timed.
    batch: int = BATCH
    model: str | None = None  # A loop or a whole run in torch takes its shapes from this.
    steps: int = 0  # Of a whole run in torch.

    def __post_init__(self) -> None:
        # This teaches NumPy the name. It is slow, and each row starts new processes.
        if "bfloat16" in (self.dtype, self.state_dtype, self.gradient_dtype):
            import ml_dtypes  # noqa: F401

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Apart from these, every contender uses the defaults that torch and fastoptim share."""
        lr = self.options.get("lr") or self._reference_arguments()["lr"].default
        return self.options | {"lr": lr}

    @property
    def moments(self) -> int:
        """The number of state arrays for each parameter."""
        arguments = self._reference_arguments().values()
        required = [a for a in arguments if a.default is a.empty and a.kind != a.KEYWORD_ONLY]
        return len(required) - 2  # Less the weights and the gradient.

    def reference_state(self, shape: Shape) -> list[Array]:
        """The state that the reference starts from, for weights of this shape."""
        if self.rule == "adafactor":
            shapes = [shape, (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])]
        elif self.rule == "schedulefreeadamw":
            shapes = [shape, shape, (), ()]
        else:
            shapes = [shape[:1] if self.options.get("rowwise") else shape] * self.moments
        return [np.zeros(shape) for shape in shapes]

    def _reference_arguments(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(getattr(reference, self.rule)).parameters)

    def parameters(self) -> list[Array]:
        rng = np.random.default_rng(0)
        return [_normal(rng, shape, 0.05, self.dtype) for shape in self.shapes]

    def gradients(self, step: int) -> list[Array]:
        """Their scale changes with the step, or Adam's result would not show the clipping."""
        rng = np.random.default_rng([1, step])
        scale, dtype = (0.03, 0.01)[step % 2], self.gradient_dtype or self.dtype
        arrays = (_normal(rng, shape, scale, dtype) for shape in self.shapes)
        return [np.asarray(array, order=self.gradient_order) for array in arrays]

    def factors(self, step: int) -> list[Factors]:
        """The product is small, so that Adam's eps hides the rounding of a sum that cancels."""
        rng, scale = np.random.default_rng([1, step]), 1e-4 / math.sqrt(self.batch)
        return [
            Factors(
                _normal(rng, (self.batch, m), 1, self.dtype),
                _normal(rng, (self.batch, n), scale, self.dtype),
            )
            for m, n in self.shapes
        ]

    def sparse_gradient(self, rng: np.random.Generator) -> SparseGradient:
        """A third of the ids repeat one of the others."""
        ((height, width),) = self.shapes
        repeats = IDS_PER_STEP // 3
        ids = rng.choice(height, IDS_PER_STEP - repeats, replace=False)
        ids = rng.permutation(np.concatenate([ids, rng.choice(ids, repeats)]))
        return SparseGradient(ids, _normal(rng, (IDS_PER_STEP, width), 0.01, self.dtype))


def class_for(rule: str, module: Any) -> Any:
    return next(getattr(module, name) for name in module.__all__ if name.lower() == rule)


def _normal(rng: np.random.Generator, shape: Shape, scale: float, dtype: str) -> Array:
    """Repeats one block of draws, because drawing 10^8 numbers takes longer than the timing."""
    array = np.empty(shape, dtype)
    flat = array.reshape(-1)
    block = (scale * rng.standard_normal(min(flat.size, _PERIOD))).astype(dtype)
    for start in range(0, flat.size, _PERIOD):
        flat[start : start + _PERIOD] = block[: flat.size - start]
    return array


def mlp(*widths: int) -> tuple[Shape, ...]:
    return tuple(shape for n, m in pairwise(widths) for shape in ((n, m), (m,)))


def gpt2_block(d: int = 768) -> tuple[Shape, ...]:
    norm = ((d,), (d,))
    return (*norm, *mlp(d, 3 * d), *mlp(d, d), *norm, *mlp(d, 4 * d, d))


def gpt2_small(d: int = 768) -> tuple[Shape, ...]:
    return ((50257, d), (1024, d), *gpt2_block(d) * 12, (d,), (d,))
