"""The stages around a rule, and the terms that several rules have."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Update = Callable[..., None]

_HARMLESS = 1e15  # No state overflows from a smaller gradient.


def with_shared_options(rule: Update) -> Update:
    """Adds the keywords that every rule takes, and applies them to the gradient first."""
    own = inspect.signature(rule)

    def update(
        p: Array,
        g: ArrayLike | None,
        *state: Array | None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        maximize: bool = False,
        bounds: tuple[float | None, float | None] | None = None,
        nonfinite: str = "raise",
        grad_scale: float = 1.0,
        **options: Any,
    ) -> None:
        if g is None:
            return
        with np.errstate(over="ignore", invalid="ignore"):
            g = np.asarray(g, p.dtype)
            if grad_scale != 1:
                g = g * float(grad_scale)
        if "bounds" in own.parameters:
            options["bounds"] = bounds
        checked = nonfinite != "propagate"
        largest = _largest(g) if checked else 0.0
        finite = math.isfinite(largest)

        if finite:
            if clip_norm is not None and not (norm := norm_of(g)) <= clip_norm:
                g = np.asarray(g.astype(np.float64) * (clip_norm / norm), p.dtype)
            if clip_value is not None:
                g = np.clip(g, -float(clip_value), float(clip_value))
            if maximize:
                g = np.negative(g)
            if largest < _HARMLESS or _stays_finite(rule, own.bind(p, g, *state, **options)):
                rule(p, g, *state, **options)
                return clamp(p, bounds)
        if nonfinite == "raise":
            raise FloatingPointError(
                "gradient 'p' is not finite, or too large; nothing was updated"
            )

    shared = [p for p in inspect.signature(update).parameters.values() if p.kind is p.KEYWORD_ONLY]
    kept = [p for p in own.parameters.values() if p.name != "bounds"]
    functools.update_wrapper(update, rule)
    update.__signature__ = own.replace(parameters=[*kept, *shared])  # type: ignore[attr-defined]
    return update


def clamp(x: Array, bounds: tuple[float | None, float | None] | None) -> None:
    if bounds is not None and tuple(bounds) != (None, None):
        np.clip(x, *bounds, out=x)


def _stays_finite(rule: Update, call: inspect.BoundArguments) -> bool:
    """Tries the update on copies."""
    before = {k: a for k, a in call.arguments.items() if isinstance(a, np.ndarray)}
    after = {k: a.copy() for k, a in before.items()}
    with np.errstate(over="ignore", invalid="ignore"):
        rule(**call.arguments | after)
    return all((np.isfinite(after[k]) >= np.isfinite(a)).all() for k, a in before.items())


def _largest(g: Array) -> float:
    return float(np.maximum(np.max(g, initial=0), -np.min(g, initial=0)))


def norm_of(g: Array) -> float:
    """Divides by the largest element first, so that the squares cannot overflow."""
    largest = _largest(g)
    if not 0 < largest < math.inf:
        return largest
    return largest * math.sqrt(np.sum(np.square(g.astype(np.float64) / largest)))


def update_number(step: int | None) -> int:
    if step is None:
        raise TypeError("this update needs step=, its number, from 1")
    return int(step)


def correction(beta: float, step: int | None) -> float:
    """`1 - beta**step`, without the cancellation that it suffers when beta is close to 1."""
    return -math.expm1(update_number(step) * math.log(beta)) if beta else 1.0


def coupled(p: Array, g: Array, weight_decay: float) -> Array:
    return g + weight_decay * unmasked(p) if weight_decay else g


def unmasked(p: Array) -> Array:
    """An infinite weight, used as a mask, counts as zero in decay and in norms."""
    return np.where(np.isinf(p), 0, p)


def subtract(p: Array, move: Array, decoupled_decay: float) -> None:
    """One subtraction, since a small decay alone would be rounded away."""
    p -= move + decoupled_decay * unmasked(p) if decoupled_decay else move


def divisor(x: Array, eps: float, eps_mode: str) -> Array:
    root: Array = np.sqrt(x + eps) if eps_mode == "inside" else np.sqrt(x) + eps
    return root
