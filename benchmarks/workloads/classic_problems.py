"""Classic test problems, written from their formulas, and a count of what solving them costs.

They are from Moré, Garbow and Hillstrom (1981), Hock and Schittkowski (1981), and the families of
CUTEst and MINPACK-2. A loss takes a batch of points in its rows, so that one call on complex steps
gives the exact gradient.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt

INF = np.inf


class Problem(NamedTuple):
    name: str
    loss: Callable[[np.ndarray], np.ndarray]
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            values = self.loss(x + 1e-100j * np.eye(len(x))).reshape(len(x))
            return float(values[0].real), values.imag * 1e100


def total(*terms: Any) -> np.ndarray:
    return sum(term.sum(-1) for term in terms)


def squares(*residuals: Any) -> np.ndarray:
    return total(*(r * r for r in residuals))


def named(formula: Callable[..., Any]) -> Callable[[np.ndarray], np.ndarray]:
    """A loss from a formula with an argument for each variable."""
    return lambda x: formula(*np.split(x, x.shape[1], axis=1))


def upto(n: int) -> np.ndarray:
    return np.arange(1.0, n + 1)


def neighbours(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    padded = np.pad(x, ((0, 0), (1, 1)))
    return padded[:, :-2], padded[:, 2:]


def rosenbrock(x):
    return squares(10 * (x[:, 1::2] - x[:, ::2] ** 2), 1 - x[:, ::2])


def chained_rosenbrock(x):
    return squares(10 * (x[:, 1:] - x[:, :-1] ** 2), 1 - x[:, :-1])


def powell_singular(x):
    a, b, c, d = (x[:, k::4] for k in range(4))
    return squares(a + 10 * b, sqrt(5) * (c - d), (b - 2 * c) ** 2, sqrt(10) * (a - d) ** 2)


def wood(x):
    a, b, c, d = (x[:, k::4] for k in range(4))
    valleys = squares(10 * (b - a * a), 1 - a, sqrt(90) * (d - c * c), 1 - c)
    return valleys + 10 * squares(b + d - 2) + squares(b - d) / 10


@named
def helical_valley(a, b, c):
    turns = np.arctan(b / a) / (2 * pi) + (a.real < 0) / 2
    return squares(10 * (c - 10 * turns), 10 * (sqrt(a * a + b * b) - 1), c)


@named
def beale(a, b):
    return squares(np.array([1.5, 2.25, 2.625]) - a * (1 - np.hstack([b, b * b, b * b * b])))


@named
def freudenstein_roth(a, b):
    return squares(a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b)


@named
def jennrich_sampson(a, b):
    return squares(2 + 2 * (i := upto(10)) - exp(i * a) - exp(i * b))


@named
def box_3d(a, b, c):
    return squares(exp(-(t := upto(10) / 10) * a) - exp(-t * b) - c * (exp(-t) - exp(-10 * t)))


@named
def brown_dennis(a, b, c, d):
    return squares((a + (t := upto(20) / 5) * b - exp(t)) ** 2 + (c + d * sin(t) - cos(t)) ** 2)


@named
def biggs(a, b, c, d, e, f):
    y = exp(-(t := upto(13) / 10)) - 5 * exp(-10 * t) + 3 * exp(-4 * t)
    return squares(c * exp(-t * a) - d * exp(-t * b) + f * exp(-t * e) - y)


@named
def gulf(a, b, c):
    y = 25 + (-50 * log(t := upto(99) / 100)) ** (2 / 3)
    return squares(exp(-(((y - b) * np.sign((y - b).real)) ** c) / a) - t)


def watson(x):
    powers = (upto(29) / 29) ** np.arange(x.shape[1])[:, None]
    slopes = (x[:, 1:] * upto(x.shape[1] - 1)) @ powers[:-1]
    return squares(slopes - (x @ powers) ** 2 - 1, x[:, :1], x[:, 1:2] - x[:, :1] ** 2 - 1)


def penalty_1(x):
    return 1e-5 * squares(x - 1) + (squares(x) - 0.25) ** 2


def penalty_2(x):
    i, e = upto(x.shape[1]), exp(x / 10)
    y = exp(i[1:] / 10) + exp(i[:-1] / 10)
    soft = squares(e[:, 1:] + e[:, :-1] - y, e[:, 1:] - exp(-0.1))
    return (x[:, 0] - 0.2) ** 2 + 1e-5 * soft + (total(i[::-1] * x * x) - 1) ** 2


def variably_dimensioned(x):
    weighted = total(upto(x.shape[1]) * (x - 1))
    return squares(x - 1) + weighted**2 + weighted**4


def trigonometric(x):
    n = x.shape[1]
    return squares(n - total(cos(x))[:, None] + upto(n) * (1 - cos(x)) - sin(x))


def brown_almost_linear(x):
    return squares(x[:, :-1] + total(x)[:, None] - x.shape[1] - 1) + (x.prod(1) - 1) ** 2


def boundary_value(x):
    h = 1 / (x.shape[1] + 1)
    return squares(2 * x - sum(neighbours(x)) + h * h * (x + h * upto(x.shape[1]) + 1) ** 3 / 2)


def broyden_tridiagonal(x):
    before, after = neighbours(x)
    return squares((3 - 2 * x) * x - before - 2 * after + 1)


def chebyquad(x):
    integrals = [0 if k % 2 else 1 / (1 - k * k) for k in range(1, x.shape[1] + 1)]
    return squares(
        np.polynomial.chebyshev.chebvander(2 * x - 1, x.shape[1])[..., 1:].mean(1) - integrals
    )


def dixon_price(x):
    return (x[:, 0] - 1) ** 2 + total(upto(x.shape[1])[1:] * (2 * x[:, 1:] ** 2 - x[:, :-1]) ** 2)


def arrowhead(x):
    return total((x[:, :-1] ** 2 + x[:, -1:] ** 2) ** 2 - 4 * x[:, :-1] + 3)


def engvall(x):
    return total((x[:, :-1] ** 2 + x[:, 1:] ** 2) ** 2 - 4 * x[:, :-1] + 3)


def tridiagonal(x):
    return (x[:, 0] - 1) ** 2 + total(upto(x.shape[1])[1:] * (2 * x[:, 1:] - x[:, :-1]) ** 2)


def mccormick(x):
    a, b = x[:, :-1], x[:, 1:]
    return total(sin(a + b) + (a - b) ** 2 - 1.5 * a + 2.5 * b + 1)


def membrane(force: float) -> Callable[[np.ndarray], np.ndarray]:
    """The energy of a membrane on a 10 by 10 grid, which is fixed at its edges."""

    def energy(x):
        u = np.pad(x.reshape(-1, 10, 10), ((0, 0), (1, 1), (1, 1)))
        slopes = (np.diff(u, axis=axis).reshape(len(x), -1) for axis in (1, 2))
        return squares(*slopes) / 2 - force * total(x) / 121

    return energy


def _fitting_problems() -> Iterable[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    a = rng.standard_normal((80, 40)) @ (np.eye(40) + 0.3 * rng.standard_normal((40, 40)))
    y = a @ rng.standard_normal(40) + rng.standard_normal(80)
    labels = np.sign(y + 10 * rng.standard_normal(80))
    blur = exp(-(((upto(60)[:, None] - upto(60)) / 2) ** 2))
    counts = rng.poisson(blur @ (20 * (rng.random(60) < 0.2)) + 1)
    gram = labels[:, None] * (a @ a.T / 40) * labels

    def logistic(x):
        return total(log(1 + exp(-labels * (x @ a.T)))) + squares(x) / 20

    def poisson(x):
        return total((rate := x @ blur + 1) - counts * log(rate))

    def lasso(x):
        return squares((x[:, :40] - x[:, 40:]) @ a.T - y) / 2 + 30 * total(x)

    yield "logistic regression", logistic, np.zeros(40)
    yield "logistic regression in a box", logistic, np.zeros(40), -0.2, 0.2
    yield "non-negative least squares", lambda x: squares(x @ a.T - y), np.ones(40), 0, INF
    yield "Poisson deconvolution", poisson, np.ones(60), 0, INF
    yield "lasso, split by sign", lasso, np.zeros(80), 0, INF
    yield "SVM dual", lambda x: total(x @ gram * x / 2 - x), np.zeros(80), 0, 1


def _problems() -> Iterable[tuple[Any, ...]]:
    """Each is a name, a loss, a start, and perhaps two bounds."""
    yield "Rosenbrock", rosenbrock, [-1.2, 1]
    yield "extended Rosenbrock", rosenbrock, [-1.2, 1] * 25
    yield "chained Rosenbrock", chained_rosenbrock, [-1.2, 1] * 15
    yield "Freudenstein and Roth", freudenstein_roth, [0.5, -2]
    scaled = named(lambda a, b: squares(1e4 * a * b - 1, exp(-a) + exp(-b) - 1.0001))
    yield "Powell badly scaled", scaled, [0, 1]
    yield "Brown badly scaled", named(lambda a, b: squares(a - 1e6, b - 2e-6, a * b - 2)), [1, 1]
    yield "Beale", beale, [1, 1]
    yield "Jennrich and Sampson", jennrich_sampson, [0.3, 0.4]
    yield "helical valley", helical_valley, [-1, 0, 0]
    yield "Gulf", gulf, [5, 2.5, 0.15]
    yield "Box 3D", box_3d, [0, 10, 20]
    yield "Powell singular", powell_singular, [3, -1, 0, 1]
    yield "extended Powell singular", powell_singular, [3, -1, 0, 1] * 10
    yield "Wood", wood, [-3, -1, -3, -1]
    yield "Brown and Dennis", brown_dennis, [25, 5, -5, -1]
    yield "Biggs EXP6", biggs, [1, 2, 1, 1, 1, 1]
    yield "Watson", watson, np.zeros(6)
    yield "penalty I", penalty_1, upto(10)
    yield "penalty II", penalty_2, [0.5] * 10
    yield "variably dimensioned", variably_dimensioned, 1 - upto(30) / 30
    yield "trigonometric", trigonometric, [1 / 30] * 30
    yield "Brown almost linear", brown_almost_linear, [0.5] * 10
    yield "discrete boundary value", boundary_value, upto(12) / 13 * (upto(12) / 13 - 1)
    yield "Broyden tridiagonal", broyden_tridiagonal, [-1] * 50
    yield "Chebyquad", chebyquad, upto(8) / 9
    yield "Dixon and Price", dixon_price, [2] * 20
    yield "ARWHEAD", arrowhead, [1] * 50
    yield "ENGVAL1", engvall, [2] * 50
    yield "TRIDIA", tridiagonal, [1] * 50
    yield "POWER", lambda x: total(upto(50) * x * x) ** 2, [1] * 50
    yield "DQRTIC", lambda x: total((x - upto(50)) ** 4), [2] * 50
    yield "Raydan", lambda x: total(upto(50) / 10 * (exp(x) - x)), [1] * 50
    yield "Hilbert", lambda x: total(x @ (1 / (upto(10)[:, None] + upto(10) - 1)) * x), [-3] * 10

    yield "HS1", rosenbrock, [-2, 1], [-INF, -1.5], INF
    yield "HS2", rosenbrock, [-2, 1], [-INF, 1.5], INF
    yield "HS3", named(lambda a, b: b + 1e-5 * (b - a) ** 2), [10, 1], [-INF, 0], INF
    yield "HS4", named(lambda a, b: (a + 1) ** 3 / 3 + b), [1.125, 0.125], [1, 0], INF
    yield "HS5", mccormick, [0, 0], [-1.5, -3], [4, 3]
    yield "HS38", wood, [-3, -1, -3, -1], -10, 10
    yield "HS45", lambda x: 2 - x.prod(1) / 120, [2] * 5, 0, upto(5)
    logs = lambda x: squares(log(x - 2), log(10 - x)) - x.prod(1) ** 0.2  # noqa: E731
    yield "HS110", logs, [9] * 10, 2.001, 9.999
    yield "MCCORMCK", mccormick, np.zeros(50), -1.5, 3
    yield "chained Rosenbrock in a box", chained_rosenbrock, [3] * 25, ([1.1, -100] * 13)[:25], 100
    yield "Powell singular in a box", powell_singular, [3, -1, 0, 1] * 5, [0.1, -20, -1, -1] * 5, 20
    yield "Chebyquad in a box", chebyquad, upto(8) / 9, [0, 0, 0.1, 0, 0, 0, 0, 0], [0.04] + [1] * 7
    yield "Biggs EXP6 in a box", biggs, [1, 2, 1, 1, 1, 1], [0, 0, 0, 1, 0, 0], [2, 8, 1, 7, 5, 5]
    yield "Watson in a box", watson, np.zeros(9), -0.1, 1
    yield "TRIDIA in a box", tridiagonal, [1] * 50, np.linspace(0.05, -0.05, 50), INF
    edge = np.minimum(upto(10), upto(10)[::-1]) / 11
    distance = np.minimum.outer(edge, edge).ravel()
    yield "elastic-plastic torsion", membrane(5), np.zeros(100), -distance, distance
    bump = np.outer(sin(3.2 * upto(10) / 11), sin(3.3 * upto(10) / 11)).ravel()
    yield "obstacle", membrane(1), np.ones(100), bump, INF
    yield from _fitting_problems()


def _problem(name: str, loss: Any, start: Any, *sides: Any) -> Problem:
    start = np.array(start, float)
    bounds = tuple(np.broadcast_to(side, start.shape).astype(float) for side in sides)
    return Problem(name, loss, np.clip(start, *bounds) if sides else start, bounds or None)


PROBLEMS = tuple(_problem(*fields) for fields in _problems())


def losses_seen(problem: Problem, method: Any, **options: Any) -> np.ndarray:
    """The loss at each point that a method of `scipy.optimize.minimize` evaluates."""
    from scipy.optimize import Bounds, minimize

    seen = []

    def recorded(x: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = problem(x)
        seen.append(loss)
        return loss, gradient

    bounds = problem.bounds and Bounds(*problem.bounds)
    minimize(recorded, problem.start, jac=True, method=method, bounds=bounds, options=options)
    return np.array(seen)


def evaluations_to_solve(*runs: np.ndarray, accuracy: float = 1e-7) -> list[int | None]:
    """For each run of one problem, when it first came near the lowest loss of all, if it did.

    Near is `accuracy` times the whole descent, but never more than 1e-5 of the loss or of 1.
    """
    lowest = min(np.nanmin(run) for run in runs)
    goal = lowest + min(accuracy * (runs[0][0] - lowest), 1e-5 * max(1, abs(lowest)))
    return [int(np.argmax(run <= goal)) + 1 if (run <= goal).any() else None for run in runs]
