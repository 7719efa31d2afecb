"""Checks of arguments. Each returns the value as a plain Python object, or raises."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MAX_COUNT = 2**53  # of steps; a float64 holds each count up to it


def number(name: str, value: Any) -> float:
    """Accepts Python and NumPy numbers and 0-d arrays. NaN passes, and fails every range below."""
    if type(value) is float:
        return value
    if (
        not hasattr(value, "__float__")
        or isinstance(value, bool)
        or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "bcmMSU")
        or getattr(value, "ndim", 0) != 0
    ):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def _require(holds: bool, name: str, wanted: str, value: float) -> float:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return value


def non_negative(name: str, value: Any) -> float:
    x = number(name, value)
    return _require(0 <= x < math.inf, name, "finite and at least 0", x)


def positive(name: str, value: Any) -> float:
    x = number(name, value)
    return _require(0 < x < math.inf, name, "finite and positive", x)


def fraction(name: str, value: Any) -> float:
    x = number(name, value)
    return _require(0 <= x <= 1, name, "between 0 and 1", x)


def decay(name: str, value: Any) -> float:
    x = number(name, value)
    return _require(0 <= x < 1, name, "at least 0 and below 1", x)


def bound(name: str, value: Any) -> float | None:
    """A limit to clip at: positive, and possibly infinite or None."""
    if value is None:
        return None
    x = number(name, value)
    return _require(x > 0, name, "positive or None", x)


def integer(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        n = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    _require(n >= lowest, name, f"at least {lowest}", n)
    _require(highest is None or n <= highest, name, f"at most {highest}", n)
    return n


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, not {value!r}")
    return value


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a pair of numbers, not {value!r}") from None
    return first, second


def decay_pair(name: str, value: Any) -> tuple[float, float]:
    first, second = pair(name, value)
    if type(first) is type(second) is float and 0 <= first < 1 and 0 <= second < 1:
        return first, second  # The names below take longer to format than a small step takes.
    return decay(f"{name}[0]", first), decay(f"{name}[1]", second)


def interval(name: str, value: Any) -> tuple[float, float]:
    """None, for the pair or for one end, is no limit."""
    low, high = (None, None) if value is None else pair(name, value)
    low = -math.inf if low is None else number(f"{name}[0]", low)
    high = math.inf if high is None else number(f"{name}[1]", high)
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ValueError(f"{name} must be (low, high) around a finite number, not {value!r}")
    return low, high


def within(lowest: float, highest: float) -> Callable[[str, Any], float]:
    """A check for a finite number in a closed range."""
    ends = (f"at least {lowest:g}", f"at most {highest:g}")
    wanted = " and ".join(["finite", *(end for end in ends if not end.endswith("inf"))])

    def check(name: str, value: Any) -> float:
        x = number(name, value)
        return _require(math.isfinite(x) and lowest <= x <= highest, name, wanted, x)

    return check


def one_of(*choices: str) -> Callable[[str, Any], int]:
    """A check that returns the choice's position, which is its number in the C core."""
    return lambda name, value: choices.index(choice(name, value, choices))


def state_dtype(value: Any) -> str | None:
    """The format's name, given that or a dtype of NumPy, ml_dtypes or torch."""
    if value is None:
        return None
    name = str(getattr(value, "__name__", value)).removeprefix("torch.")
    if name not in ("bfloat16", "int8"):
        raise ValueError(f"state_dtype must be None, 'bfloat16' or 'int8', not {value!r}")
    return name
