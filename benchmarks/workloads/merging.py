"""Steps from ids and their values, in which repeated ids must be summed first."""

import itertools
from functools import cache

import numpy as np

import fastoptim as fo
from benchmarks.harness.timing import Trial, WrongResultError
from benchmarks.workloads import Array, Workload

LR, EPS = np.float32(0.01), np.float32(1e-10)
_IDS_IN_ALL = 3_000_000  # The batches come round again only after this many ids.
_CHECKED_COLUMNS = 2


@cache
def draw_ids(height: int, is_skewed: bool) -> Array:
    """With skew, the k-th most common id occurs about in proportion to 1/k, as words do."""
    rng = np.random.default_rng(0)
    if not is_skewed:
        return rng.integers(height, size=_IDS_IN_ALL)
    ranks = ((height + 1) ** rng.random(_IDS_IN_ALL)).astype(np.int64) - 1
    return rng.permutation(height)[ranks]


class Merging(Trial):
    """Each step gets fresh ids. A subclass says how to update `p`."""

    def __init__(self, workload: Workload) -> None:
        (shape,), count = workload.shapes, workload.batch
        ids = draw_ids(shape[0], workload.options["is_skewed"])
        self.batches = itertools.cycle(ids[: len(ids) - len(ids) % count].reshape(-1, count))
        (self.values,) = Workload(((count, *shape[1:]),)).gradients(0)
        self.rule, self.p = workload.rule, np.zeros(shape, np.float32)

    def update(self, ids: Array) -> None:
        raise NotImplementedError

    def step(self) -> None:
        self.update(next(self.batches))

    def check(self) -> None:
        p, values = (x.reshape(len(x), -1)[:, -_CHECKED_COLUMNS:].T for x in (self.p, self.values))
        expected, sums = np.zeros((2, *p.shape))
        for ids in itertools.islice(self.batches, 2):
            self.update(ids)
            g = np.array([np.bincount(ids, column, len(self.p)) for column in values])
            sums += g * g
            expected -= LR * g / (np.sqrt(sums) + EPS if self.rule == "adagrad" else 1)
        # Where a sum cancels, rounding can change the sign of Adagrad's move. That is rare.
        if np.abs(p - expected).sum() > 1e-3 * np.abs(expected).sum():
            raise WrongResultError("its weights are not those of the merged gradient")


class Ours(Merging):
    def __init__(self, workload: Workload, **options: bool) -> None:
        super().__init__(workload)
        self.optimizer = (fo.Adagrad if self.rule == "adagrad" else fo.SGD)(self.p, lr=LR)
        self.options = options

    def update(self, ids: Array) -> None:
        self.optimizer.step(fo.Rows(ids, self.values, **self.options))


def _summed(places: Array, values: Array, height: int) -> Array:
    """The quickest way that NumPy and SciPy have, for each width."""
    from scipy import sparse

    if values.ndim == 1:
        return np.bincount(places, values, height)
    parts = np.ones(len(places), np.float32), places, np.arange(len(places) + 1)
    return sparse.csc_array(parts, (height, len(places))) @ values


class DenseStep(Ours):
    def update(self, ids: Array) -> None:
        self.optimizer.step(_summed(ids, self.values, len(self.p)))


class Unique(Merging):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.sums = np.zeros_like(self.p)

    def update(self, ids: Array) -> None:
        rows, places = np.unique(ids, return_inverse=True)
        g = _summed(places, self.values, len(rows)).astype(np.float32, copy=False)
        self.sums[rows] = sums = self.sums.take(rows, 0) + g * g
        self.p[rows] = self.p.take(rows, 0) - LR * g / (np.sqrt(sums) + EPS)


class AddAt(Merging):
    def update(self, ids: Array) -> None:
        np.add.at(self.p, ids, -LR * self.values)


def _sgd_loop(p: Array, state: Array, ids: Array, values: Array) -> None:
    for k, i in enumerate(ids):
        p[i] -= LR * values[k]


def _adagrad_loop(p: Array, state: Array, ids: Array, values: Array) -> None:
    """Beside each weight's sum of squares lies its gradient's total, which is left at zero."""
    for k, i in enumerate(ids):
        state[i, 0] += values[k]
    in_order = 2 * len(ids) > len(p)
    for k in range(len(p) if in_order else len(ids)):
        i = k if in_order else ids[k]
        g, state[i, 0] = state[i, 0], 0
        state[i, 1] += g * g
        p[i] -= LR * g / (np.sqrt(state[i, 1]) + EPS)


def _adagrad_rows_loop(p: Array, state: Array, ids: Array, values: Array) -> None:
    """As for a vector. A repeated id finds its total spent."""
    for k, i in enumerate(ids):
        for c in range(p.shape[1]):
            state[i, 0, c] += values[k, c]
    for i in ids:
        if state[i, 0, 0] != 0 or state[i, 0, -1] != 0:
            for c in range(p.shape[1]):
                g, state[i, 0, c] = state[i, 0, c], 0
                state[i, 1, c] += g * g
                p[i, c] -= LR * g / (np.sqrt(state[i, 1, c]) + EPS)


@cache
def compiled(loop: object) -> object:
    from numba import njit

    return njit(fastmath=True, error_model="numpy")(loop)


class Numba(Merging):
    """It checks neither the ids nor the values."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.state = np.zeros((len(self.p), 2, *self.p.shape[1:]), np.float32)
        adagrad = _adagrad_loop if self.p.ndim == 1 else _adagrad_rows_loop
        self.loop = compiled(adagrad if self.rule == "adagrad" else _sgd_loop)

    def update(self, ids: Array) -> None:
        self.loop(self.p, self.state, ids, self.values)
