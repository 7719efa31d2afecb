"""One pass of L1 logistic regression over the data of `examples/sparse_linear.py`."""

import warnings

import numpy as np

from benchmarks.workloads import Array, Workload
from benchmarks.workloads.merging import compiled
from benchmarks.workloads.training import Run, Training
from examples import sparse_linear

TRAINED, HELD_OUT = 100_000, 20_000
LR, L1 = 0.2, 2.0


class Ours(Training):
    """Its loss is the held-out one."""

    def __init__(self, workload: Workload) -> None:
        X, y = sparse_linear.clicks(TRAINED + HELD_OUT)
        self.X, self.y, self.held_out = X[:TRAINED], y[:TRAINED], (X[TRAINED:], y[TRAINED:])

    def fit(self) -> tuple[Array, Array]:
        return sparse_linear.train(self.X, self.y, lr=LR, l1=L1)

    def check(self) -> None:
        self.fit()  # A first fit imports scikit-learn or compiles numba's loop, which is not timed.

    def new_run(self) -> Run:
        model: list[Array] = []
        return (
            lambda: model.extend(self.fit()),
            lambda: sparse_linear.log_loss(*self.held_out, *model),
        )


class Sklearn(Ours):
    """One pass at a tuned, constant rate. Its default schedule needs 18 to reach that loss."""

    def fit(self) -> tuple[Array, Array]:
        from sklearn.linear_model import SGDClassifier

        options = {"alpha": 1e-4, "learning_rate": "constant", "eta0": 0.02, "max_iter": 1}
        with warnings.catch_warnings(action="ignore"):  # that one pass has not converged
            model = SGDClassifier("log_loss", penalty="l1", random_state=0, **options)
            model.fit(self.X, self.y)
        return model.coef_[0], model.intercept_[0]


def _ftrl_loop(starts: Array, columns: Array, data: Array, y: Array, order: Array, table: Array):
    """Algorithm 1 of the paper, an example at a time. A row of `table` is a weight, z and n, and
    the last is the bias, which takes Adagrad's steps."""
    bias = table[-1]
    for row in order:
        logit = bias[0]
        for k in range(starts[row], starts[row + 1]):
            logit += table[columns[k], 0] * data[k]
        error = 1 / (1 + np.exp(-logit)) - y[row]
        bias[2] += error * error
        bias[0] -= LR * error / (1 + np.sqrt(bias[2]))
        for k in range(starts[row], starts[row + 1]):
            i, g = columns[k], error * data[k]
            n = table[i, 2] + g * g
            z = table[i, 1] + g - (np.sqrt(n) - np.sqrt(table[i, 2])) / LR * table[i, 0]
            table[i, 0] = (min(max(z, -L1), L1) - z) * LR / (1 + np.sqrt(n))
            table[i, 1], table[i, 2] = z, n


class Numba(Ours):
    def fit(self) -> tuple[Array, Array]:
        X, order = self.X, np.random.default_rng(0).permutation(TRAINED)
        table = np.zeros((X.shape[1] + 1, 3), np.float32)
        compiled(_ftrl_loop)(X.indptr, X.indices, X.data, self.y, order, table)
        return table[:-1, 0], table[-1, 0]
