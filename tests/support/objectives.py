"""Small losses for the quasi-Newton tests. Each maps x to the loss and the gradient."""

import numpy as np


def rosenbrock(x):
    valley = x[1:] - x[:-1] ** 2
    gradient = np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * valley - 2 * (1 - x[:-1])
    gradient[1:] += 200 * valley
    return np.sum(100 * valley**2 + (1 - x[:-1]) ** 2), gradient


def bowl(size, condition=100.0, dtype=np.float64):
    """A quadratic with its minimum of 1 at `bowl.centre`, in which neighbours are coupled."""
    centre = np.sin(np.arange(size) + 1.0).astype(dtype)
    diagonal = np.geomspace(1, condition, size).astype(dtype)

    def function(x):
        offset = x - centre
        gradient = diagonal * offset + 0.4 * (np.roll(offset, 1) + np.roll(offset, -1))
        return 1 + np.sum(offset * gradient, dtype=np.float64) / 2, gradient

    function.centre = centre
    return function


class Recorded:
    """`function` of the array `x` as a closure, which keeps each point and loss."""

    def __init__(self, function, x):
        self.function, self.x, self.points, self.losses = function, x, [], []

    def __call__(self):
        self.points.append(self.x.copy())
        with np.errstate(all="ignore"):
            loss, gradient = self.function(self.x)
        self.losses.append(loss)
        return loss, gradient
