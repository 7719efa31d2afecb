"""Small cases that time each public name beside the plain way, on inputs that no other row uses.

A case is a function under `@case(title, *variants)`, in one of the modules here. It is called with
each variant, and returns two calls: ours, and the plain way. Their results must agree. If they work
in place, the case also returns the two things to compare afterwards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Sides = tuple[Any, ...]
CASES: dict[str, Callable[[], Sides]] = {}


def case(title: str, *variants: Any) -> Callable[[Callable[..., Sides]], None]:
    """`title` is formatted with the variant, which is a tuple of arguments or a single one."""

    def register(make: Callable[..., Sides]) -> None:
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            CASES[title.format(*arguments)] = partial(make, *arguments)

    return register


def normal(*shape: int, dtype: Any = "float32", seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
