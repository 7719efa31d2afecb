"""Trains an L1 logistic regression on sparse features with FTRL: `python sparse_linear.py`."""

import numpy as np
from scipy import sparse
from scipy.special import expit

import fastoptim as fo
from fastoptim.training import minibatches

FEATURES = 262_144


def clicks(rows, per_row=30):
    """Made-up data. The k-th most common feature occurs in proportion to 1/k, as words do, and one
    feature in ten has an effect on the label."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, FEATURES + 1)
    columns = rng.choice(FEATURES, rows * per_row, p=rng.permutation(shares / shares.sum()))
    starts = np.arange(rows + 1, dtype=np.int32) * per_row
    ones = np.ones(len(columns), np.float32)
    X = sparse.csr_array((ones, columns.astype(np.int32), starts), (rows, FEATURES))
    X.sum_duplicates()
    effects = rng.normal(size=FEATURES) * (rng.random(FEATURES) < 0.1)
    return X, (rng.random(rows) < expit(X @ effects - 1)).astype(np.float32)


def train(X, y, batch_size=1024, **options):
    """One pass. The errors are summed, not averaged, since FTRL weighs `l1` against their sum."""
    w, b = np.zeros(X.shape[1], np.float32), np.zeros((), np.float32)
    opt = fo.FTRL({"w": w, "b": b}, groups=[fo.Group("b", l1=0)], **options)
    for X_batch, y_batch in minibatches(X, y, batch_size=batch_size, rng=0):
        errors = expit(X_batch @ w + b) - y_batch
        opt.step({"w": fo.Outer(X_batch, errors), "b": errors.sum()})  # X_batch.T @ errors
    return w, b


def log_loss(X, y, w, b):
    logits = X @ w + b
    return float(np.mean(np.logaddexp(0, logits) - y * logits))


if __name__ == "__main__":
    X, y = clicks(120_000)
    for l1 in 0, 1, 2, 4:
        w, b = train(X[:100_000], y[:100_000], lr=0.2, l1=l1)
        loss = log_loss(X[100_000:], y[100_000:], w, b)
        print(f"l1 = {l1}: held-out loss {loss:.4f}, {np.count_nonzero(w):,} weights are not zero")
