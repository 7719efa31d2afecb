"""The rules that update each element by itself."""

import math

import numpy as np

from fastoptim.reference._shared import (
    Array,
    clamp,
    correction,
    coupled,
    divisor,
    subtract,
    unmasked,
    update_number,
    with_shared_options,
)


# fmt: off
@with_shared_options
def sgd(
    p: Array, g: Array, b: Array | None = None, *, step: int | None = None, lr: float = 1e-3,
    momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False,
    lr_in_velocity: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.SGD`. The velocity `b` is needed with momentum."""
    g = coupled(p, g, weight_decay)
    if not momentum:
        p -= lr * g
        return
    assert b is not None, "momentum needs b"
    if lr_in_velocity:
        b[...] = momentum * b - lr * g
        p += momentum * b - lr * g if nesterov else b
    else:
        damped = dampening and update_number(step) > 1
        b[...] = momentum * b + ((1 - dampening) * g if damped else g)
        p -= lr * (g + momentum * b if nesterov else b)


@with_shared_options
def momentum(
    p: Array, g: Array, v: Array, *, step: int | None = None, lr: float = 1e-2,
    beta: float = 0.9, nesterov: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Momentum`."""
    g = coupled(p, g, weight_decay)
    v[...] = beta * v + (1 - beta) * g
    p -= lr * (beta * v + (1 - beta) * g if nesterov else v)


@with_shared_options
def adagrad(
    p: Array, g: Array, s: Array, *, step: int | None = None, lr: float = 1e-2,
    eps: float = 1e-10, lr_decay: float = 0.0, eps_mode: str = "outside", rowwise: bool = False,
    weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adagrad`. With `rowwise`, `s` has one value for each row."""
    g = coupled(p, g, weight_decay)
    if lr_decay:
        lr = lr / (1 + (update_number(step) - 1) * lr_decay)
    if rowwise and p.ndim > 1:
        s += np.sum(g * g, tuple(range(1, p.ndim))) / max(1, math.prod(p.shape[1:]))
        s = s.reshape(s.shape + (1,) * (p.ndim - 1))
    else:
        s += g * g
    p -= lr * g / divisor(s, eps, eps_mode)


@with_shared_options
def rmsprop(
    p: Array, g: Array, s: Array, b: Array | None = None, mean: Array | None = None, *,
    step: int | None = None, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
    momentum: float = 0.0, centered: bool = False, eps_mode: str = "outside",
    weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.RMSprop`. `b` is needed with momentum, and `mean` when centered."""
    g = coupled(p, g, weight_decay)
    s[...] = alpha * s + (1 - alpha) * g * g
    variance = s
    if centered:
        assert mean is not None, "centered needs mean"
        mean[...] = alpha * mean + (1 - alpha) * g
        variance = np.maximum(s - mean * mean, 0)
    if momentum:
        assert b is not None, "momentum needs b"
        b[...] = momentum * b + g / divisor(variance, eps, eps_mode)
        p -= lr * b
    else:
        p -= lr * g / divisor(variance, eps, eps_mode)


def adam_move(
    g: Array, m: Array, v: Array, v_max: Array | None, step: int | None, lr: float,
    betas: tuple[float, float], eps: float, amsgrad: bool, bias_correction: bool, eps_mode: str,
) -> Array:
    b1, b2 = betas
    c1, c2 = (correction(b1, step), correction(b2, step)) if bias_correction else (1.0, 1.0)
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    if amsgrad:
        assert v_max is not None, "amsgrad needs v_max"
        v = np.maximum(v_max, v, out=v_max)
    if eps_mode == "uncorrected" or not bias_correction:
        return lr * math.sqrt(c2) / c1 * m / divisor(v, eps, eps_mode)
    return lr * (m / c1) / divisor(v / c2, eps, eps_mode)


@with_shared_options
def adam(
    p: Array, g: Array, m: Array, v: Array, v_max: Array | None = None, *,
    step: int | None = None, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, amsgrad: bool = False, bias_correction: bool = True,
    eps_mode: str = "outside", weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adam`. `v_max` is needed with `amsgrad`."""
    g = coupled(p, g, weight_decay)
    p -= adam_move(g, m, v, v_max, step, lr, betas, eps, amsgrad, bias_correction, eps_mode)


@with_shared_options
def adamw(
    p: Array, g: Array, m: Array, v: Array, v_max: Array | None = None, *,
    step: int | None = None, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, amsgrad: bool = False, bias_correction: bool = True,
    eps_mode: str = "outside", weight_decay: float = 1e-2,
) -> None:
    """One update of `fastoptim.AdamW`. `v_max` is needed with `amsgrad`."""
    move = adam_move(g, m, v, v_max, step, lr, betas, eps, amsgrad, bias_correction, eps_mode)
    subtract(p, move, lr * weight_decay)


@with_shared_options
def adamax(
    p: Array, g: Array, m: Array, u: Array, *, step: int | None = None, lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adamax`."""
    b1, b2 = betas
    rate = lr / correction(b1, step)
    g = coupled(p, g, weight_decay)
    m[...] = b1 * m + (1 - b1) * g
    u[...] = np.maximum(b2 * u, np.abs(g) + eps)
    p -= rate * m / u


@with_shared_options
def nadam(
    p: Array, g: Array, m: Array, v: Array, *, step: int | None = None, lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.NAdam`."""
    b1, b2 = betas
    t = update_number(step)

    def mu(i: int) -> float:
        return b1 * (1 - 0.5 * math.pow(0.96, i * momentum_decay))

    product = 1.0
    for i in range(1, t + 1):
        product *= mu(i)
        if 1 - product == 1:  # and so it stays, however large t is
            break

    decay = lr * weight_decay if decoupled_weight_decay else 0
    g = coupled(p, g, 0 if decoupled_weight_decay else weight_decay)
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    m_hat = mu(t + 1) / (1 - product * mu(t + 1)) * m + (1 - mu(t)) / (1 - product) * g
    subtract(p, lr * m_hat / (np.sqrt(v / correction(b2, t)) + eps), decay)


@with_shared_options
def radam(
    p: Array, g: Array, m: Array, v: Array, *, step: int | None = None, lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    decoupled_weight_decay: bool = False, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.RAdam`."""
    b1, b2 = betas
    t = update_number(step)
    c1, c2 = correction(b1, t), correction(b2, t)
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / c2

    decay = lr * weight_decay if decoupled_weight_decay else 0
    g = coupled(p, g, 0 if decoupled_weight_decay else weight_decay)
    m[...] = b1 * m + (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g * g
    if rho > 5:
        r = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        subtract(p, lr * r * math.sqrt(c2) / c1 * m / (np.sqrt(v) + eps), decay)
    else:
        subtract(p, lr / c1 * m, decay)


@with_shared_options
def adadelta(
    p: Array, g: Array, s: Array, d: Array, *, step: int | None = None, lr: float = 1.0,
    rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Adadelta`."""
    g = coupled(p, g, weight_decay)
    s[...] = rho * s + (1 - rho) * g * g
    delta = np.sqrt(d + eps) / np.sqrt(s + eps) * g
    d[...] = rho * d + (1 - rho) * delta * delta
    p -= lr * delta


@with_shared_options
def lion(
    p: Array, g: Array, m: Array, *, step: int | None = None, lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.Lion`."""
    b1, b2 = betas
    subtract(p, lr * np.sign(b1 * m + (1 - b1) * g), lr * weight_decay)
    m[...] = b2 * m + (1 - b2) * g


@with_shared_options
def ftrl(
    p: Array, g: Array, n: Array, r: Array, *, step: int | None = None, lr: float = 0.1,
    beta: float = 1.0, l1: float = 0.0, l2: float = 0.0, weight_decay: float = 0.0,
) -> None:
    """One update of `fastoptim.FTRL`. `r` is `-z - p*(beta + sqrt(n))/lr`, and starts at 0."""
    g = coupled(p, g, weight_decay)
    n += g * g
    limits = np.finfo(p.dtype)
    root = max(beta, math.sqrt(limits.tiny)) + np.sqrt(n)
    with np.errstate(over="ignore"):
        z = g - r - root * p / max(lr, float(limits.tiny))
    of_l1 = np.clip(-z, -l1, l1)
    move = lr * (g - r + of_l1 + l2 * unmasked(p)) / (root + lr * l2)
    p -= np.where(abs(z) <= l1, p, move) if l1 else move
    r[...] = of_l1 + l2 * unmasked(p)


@with_shared_options
def schedulefreeadamw(
    p: Array, g: Array, v: Array, z: Array, lr_max: Array, weight_sum: Array, *,
    step: int | None = None, lr: float = 2.5e-3, betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8, warmup_steps: int = 0, r: float = 0.0, weight_lr_power: float = 2.0,
    weight_decay: float = 0.0, bounds: tuple[float | None, float | None] | None = None,
) -> None:
    """One update of `fastoptim.ScheduleFreeAdamW`. `lr_max` and `weight_sum` are 0-d arrays."""
    b1, b2 = betas
    t = update_number(step)
    lr *= min(1, t / warmup_steps) if warmup_steps else 1
    lr_max[...] = max(lr, float(lr_max))
    weight = math.pow(t, r) * math.pow(lr_max, weight_lr_power)
    weight_sum += weight
    share = weight / float(weight_sum) if weight_sum else 0.0

    v[...] = b2 * v + (1 - b2) * g * g
    before = (p if t == 1 else z).copy()
    y = unmasked(p)
    z[...] = before - lr * (g / (np.sqrt(v / correction(b2, t)) + eps) + weight_decay * y)
    clamp(z, bounds)
    before = unmasked(before)
    p += share * (before - y) + (1 - b1 * (1 - share)) * (unmasked(z) - before)
# fmt: on
