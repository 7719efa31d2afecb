"""The directions of L-BFGS and BFGS, on flat vectors."""

from collections.abc import Sequence

import numpy as np

from fastoptim.reference._shared import Array


def lbfgs_direction(g: Array, steps: Sequence[Array], changes: Sequence[Array]) -> Array:
    """The two-loop recursion, from the steps and the gradient's change over each, oldest first."""
    pairs = list(zip(steps, changes, strict=True))
    q, alphas = -g, []
    for s, y in reversed(pairs):
        alphas.append(s @ q / (s @ y))
        q = q - alphas[-1] * y
    if pairs:
        q = q * (steps[-1] @ changes[-1] / (changes[-1] @ changes[-1]))
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        q = q + (alpha - y @ q / (s @ y)) * s
    return q


def bfgs_update(inverse_hessian: Array, s: Array, y: Array, *, self_scaling: bool = True) -> Array:
    """The matrix after the step `s` and the gradient's change `y`. The direction is `-H @ g`."""
    h = inverse_hessian
    if self_scaling:
        h = h / min(1, s @ y / (s @ np.linalg.solve(h, s)))
    v = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    updated: Array = v @ h @ v.T + np.outer(s, s) / (s @ y)
    return updated
