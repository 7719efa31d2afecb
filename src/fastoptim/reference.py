"""Each update rule in plain NumPy, with the signature of its twin in `fastoptim.kernels`.

These functions are written from the formulas and share no code with the rest of the package, which
is tested against them. They update `p` and the state in place, compute in the dtype of `p`, and
do not check their arguments.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "lion",
    "momentum",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
]

Array = NDArray[Any]
Update = Callable[..., None]

_HARMLESS = 1e15  # No state overflows from a smaller gradient.


def _with_shared_options(rule: Update) -> Update:
    """Adds the keywords that every rule takes, and applies them to the gradient first."""
    own = inspect.signature(rule)

    def update(
        p: Array,
        g: ArrayLike | None,
        *state: Array | None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        maximize: bool = False,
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
        checked = nonfinite != "propagate"
        largest = _largest(g) if checked else 0.0
        finite = math.isfinite(largest)

        if finite:
            if clip_norm is not None and not (norm := _norm(g)) <= clip_norm:
                g = np.asarray(g.astype(np.float64) * (clip_norm / norm), p.dtype)
            if clip_value is not None:
                g = np.clip(g, -float(clip_value), float(clip_value))
            if maximize:
                g = np.negative(g)
            if largest < _HARMLESS or _stays_finite(rule, own.bind(p, g, *state, **options)):
                return rule(p, g, *state, **options)
        if nonfinite == "raise":
            raise FloatingPointError(
                "gradient 'p' is not finite, or too large; nothing was updated"
            )

    shared = [p for p in inspect.signature(update).parameters.values() if p.kind is p.KEYWORD_ONLY]
    functools.update_wrapper(update, rule)
    update.__signature__ = own.replace(parameters=[*own.parameters.values(), *shared])  # type: ignore[attr-defined]
    return update


def _stays_finite(rule: Update, call: inspect.BoundArguments) -> bool:
    """Tries the update on copies."""
    before = {k: a for k, a in call.arguments.items() if isinstance(a, np.ndarray)}
    after = {k: a.copy() for k, a in before.items()}
    with np.errstate(over="ignore", invalid="ignore"):
        rule(**call.arguments | after)
    return all((np.isfinite(after[k]) >= np.isfinite(a)).all() for k, a in before.items())


def _largest(g: Array) -> float:
    return float(np.maximum(np.max(g, initial=0), -np.min(g, initial=0)))


def _norm(g: Array) -> float:
    """Divides by the largest element first, so that the squares cannot overflow."""
    largest = _largest(g)
    if not 0 < largest < math.inf:
        return largest
    return largest * math.sqrt(np.sum(np.square(g.astype(np.float64) / largest)))


def _count(step: int | None) -> int:
    if step is None:
        raise TypeError("this update needs step=, its number, from 1")
    return int(step)


def _correction(beta: float, step: int | None) -> float:
    """`1 - beta**step`, without the cancellation that it suffers when beta is close to 1."""
    return -math.expm1(_count(step) * math.log(beta)) if beta else 1.0


def _coupled(p: Array, g: Array, weight_decay: float) -> Array:
    return g + weight_decay * p if weight_decay else g


def _move(p: Array, move: Array, decoupled_decay: float) -> None:
    """One subtraction, since a small decay alone would be rounded away."""
    p -= move + decoupled_decay * p if decoupled_decay else move


def _root(x: Array, eps: float, eps_mode: str) -> Array:
    root: Array = np.sqrt(x + eps) if eps_mode == "inside" else np.sqrt(x) + eps
    return root


# fmt: off
@_with_shared_options
def sgd(
    p: Array, g: Array, b: Array | None = None, *, step: int | None = None, lr: float = 1e-3,
    momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False,
    lr_in_velocity: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.SGD`. The velocity `b` is needed with momentum."""
    g = _coupled(p, g, weight_decay)
    if not momentum:
        p -= lr * g
        return
    assert b is not None, "momentum needs b"
    if lr_in_velocity:
        b[...] = momentum * b - lr * g
        p += momentum * b - lr * g if nesterov else b
    else:
        b[...] = momentum * b + ((1 - dampening) * g if dampening and _count(step) > 1 else g)
        p -= lr * (g + momentum * b if nesterov else b)


@_with_shared_options
def momentum(
    p: Array, g: Array, v: Array, *, step: int | None = None, lr: float = 1e-2,
    beta: float = 0.9, nesterov: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Momentum`."""
    g = _coupled(p, g, weight_decay)
    v[...] = beta * v + (1 - beta) * g
    p -= lr * (beta * v + (1 - beta) * g if nesterov else v)


@_with_shared_options
def adagrad(
    p: Array, g: Array, s: Array, *, step: int | None = None, lr: float = 1e-2,
    eps: float = 1e-10, lr_decay: float = 0.0, eps_mode: str = "outside", weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adagrad`."""
    g = _coupled(p, g, weight_decay)
    if lr_decay:
        lr = lr / (1 + (_count(step) - 1) * lr_decay)
    s += g * g
    p -= lr * g / _root(s, eps, eps_mode)


@_with_shared_options
def rmsprop(
    p: Array, g: Array, s: Array, b: Array | None = None, mean: Array | None = None, *,
    step: int | None = None, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
    momentum: float = 0.0, centered: bool = False, eps_mode: str = "outside",
    weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.RMSprop`. `b` is needed with momentum, and `mean` when centered."""
    g = _coupled(p, g, weight_decay)
    s[...] = alpha * s + (1 - alpha) * g * g
    variance = s
    if centered:
        assert mean is not None, "centered needs mean"
        mean[...] = alpha * mean + (1 - alpha) * g
        variance = np.maximum(s - mean * mean, 0)
    if momentum:
        assert b is not None, "momentum needs b"
        b[...] = momentum * b + g / _root(variance, eps, eps_mode)
        p -= lr * b
    else:
        p -= lr * g / _root(variance, eps, eps_mode)


def _adam(
    g: Array, m: Array, v: Array, v_max: Array | None, step: int | None, lr: float,
    betas: tuple[float, float], eps: float, amsgrad: bool, bias_correction: bool, eps_mode: str,
) -> Array:
    b1, b2 = betas
    c1, c2 = (_correction(b1, step), _correction(b2, step)) if bias_correction else (1.0, 1.0)
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    if amsgrad:
        assert v_max is not None, "amsgrad needs v_max"
        v = np.maximum(v_max, v, out=v_max)
    if eps_mode == "uncorrected" or not bias_correction:
        return lr * math.sqrt(c2) / c1 * m / _root(v, eps, eps_mode)
    return lr * (m / c1) / _root(v / c2, eps, eps_mode)


@_with_shared_options
def adam(
    p: Array, g: Array, m: Array, v: Array, v_max: Array | None = None, *,
    step: int | None = None, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, amsgrad: bool = False, bias_correction: bool = True,
    eps_mode: str = "outside", weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adam`. `v_max` is needed with `amsgrad`."""
    g = _coupled(p, g, weight_decay)
    p -= _adam(g, m, v, v_max, step, lr, betas, eps, amsgrad, bias_correction, eps_mode)


@_with_shared_options
def adamw(
    p: Array, g: Array, m: Array, v: Array, v_max: Array | None = None, *,
    step: int | None = None, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, amsgrad: bool = False, bias_correction: bool = True,
    eps_mode: str = "outside", weight_decay: float = 1e-2,
) -> None:
    """One update of `fastoptim.AdamW`. `v_max` is needed with `amsgrad`."""
    move = _adam(g, m, v, v_max, step, lr, betas, eps, amsgrad, bias_correction, eps_mode)
    _move(p, move, lr * weight_decay)


@_with_shared_options
def adamax(
    p: Array, g: Array, m: Array, u: Array, *, step: int | None = None, lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adamax`."""
    b1, b2 = betas
    rate = lr / _correction(b1, step)
    g = _coupled(p, g, weight_decay)
    m[...] = b1 * m + (1 - b1) * g
    u[...] = np.maximum(b2 * u, np.abs(g) + eps)
    p -= rate * m / u


@_with_shared_options
def nadam(
    p: Array, g: Array, m: Array, v: Array, *, step: int | None = None, lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.NAdam`."""
    b1, b2 = betas
    t = _count(step)

    def mu(i: int) -> float:
        return b1 * (1 - 0.5 * math.pow(0.96, i * momentum_decay))

    product = 1.0
    for i in range(1, t + 1):
        product *= mu(i)
        if 1 - product == 1:  # and so it stays, however large t is
            break

    decay = lr * weight_decay if decoupled_weight_decay else 0
    g = _coupled(p, g, 0 if decoupled_weight_decay else weight_decay)
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    m_hat = mu(t + 1) / (1 - product * mu(t + 1)) * m + (1 - mu(t)) / (1 - product) * g
    _move(p, lr * m_hat / (np.sqrt(v / _correction(b2, t)) + eps), decay)


@_with_shared_options
def radam(
    p: Array, g: Array, m: Array, v: Array, *, step: int | None = None, lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    decoupled_weight_decay: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.RAdam`."""
    b1, b2 = betas
    t = _count(step)
    c1, c2 = _correction(b1, t), _correction(b2, t)
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / c2

    decay = lr * weight_decay if decoupled_weight_decay else 0
    g = _coupled(p, g, 0 if decoupled_weight_decay else weight_decay)
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    if rho > 5:
        r = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        _move(p, lr * r * math.sqrt(c2) / c1 * m / (np.sqrt(v) + eps), decay)
    else:
        _move(p, lr / c1 * m, decay)


@_with_shared_options
def adadelta(
    p: Array, g: Array, s: Array, d: Array, *, step: int | None = None, lr: float = 1.0,
    rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adadelta`."""
    g = _coupled(p, g, weight_decay)
    s[...] = rho * s + (1 - rho) * g * g
    delta = np.sqrt(d + eps) / np.sqrt(s + eps) * g
    d[...] = rho * d + (1 - rho) * delta * delta
    p -= lr * delta


@_with_shared_options
def lion(
    p: Array, g: Array, m: Array, *, step: int | None = None, lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Lion`."""
    b1, b2 = betas
    _move(p, lr * np.sign(b1 * m + (1 - b1) * g), lr * weight_decay)
    m[...] = b2 * m + (1 - b2) * g
# fmt: on
