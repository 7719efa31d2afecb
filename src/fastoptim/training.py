"""The parts of a training loop around the step: batches, a loss, and when to slow down or stop."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core.runtime import uninterrupted
from fastoptim._core.tree import Tree, subject
from fastoptim._gradient_check import check_gradient
from fastoptim._types import Array, ArrayTree
from fastoptim.optimizers import copies

__all__ = [
    "EarlyStopping",
    "ReduceOnPlateau",
    "check_gradient",
    "minibatches",
    "softmax_cross_entropy",
]


def minibatches(
    *arrays: Any,
    batch_size: int | None,
    shuffle: bool = True,
    drop_last: bool = False,
    rng: int | np.random.Generator | None = None,
) -> Iterator[tuple[Any, ...]]:
    """One epoch of batches. Each is a tuple with a copy of the same rows of every array.

    `batch_size=None` is the full batch and `1` is stochastic descent. Use the full batch under
    about 2,000 rows, and else a power of two from 64 to 512. `drop_last` drops a short last batch.

    `rng` is a seed or a NumPy generator. A seed gives the same order at every call, so pass one
    generator to all epochs. pandas objects are taken by position and keep their type. Lists of
    numbers become arrays, and other lists stay lists.

    ```python
    for x, y in fastoptim.training.minibatches(np.eye(6), range(6), batch_size=2):
        assert x.shape == (2, 6)
    ```
    """
    if not arrays:
        raise TypeError("minibatches() needs at least one array")
    tables = [_table(i, array) for i, array in enumerate(arrays)]
    lengths = [len(table) if isinstance(table, list) else table.shape[0] for table in tables]
    if len(set(lengths)) > 1:
        raise ValueError(f"the arrays must have the same number of rows, but have {lengths}")
    rows = lengths[0]
    size = max(rows, 1) if batch_size is None else _checks.integer("batch_size", batch_size, 1)
    end = rows - rows % size if _checks.flag("drop_last", drop_last) else rows
    order = np.arange(rows)
    if _checks.flag("shuffle", shuffle):
        np.random.default_rng(rng).shuffle(order)
    return (
        tuple(_take(table, order[start : start + size]) for table in tables)
        for start in range(0, end, size)
    )


def _table(position: int, data: Any) -> Any:
    if isinstance(data, list | tuple | range):
        try:
            array = np.asarray(data)
        except ValueError:  # Rows of unequal length.
            return list(data)
        return array if array.dtype.kind in "biufc" else list(data)
    if isinstance(data, Mapping) or not len(getattr(data, "shape", ())):
        raise TypeError(
            f"argument {position} must be an array or a list of rows, not {type(data).__name__}"
        )
    # Not every sparse format can be indexed.
    return data.tocsr() if hasattr(type(data), "tocsr") else data


def _take(table: Any, rows: Array) -> Any:
    if isinstance(table, list):
        return [table[i] for i in rows]
    return getattr(table, "iloc", table)[rows]


def softmax_cross_entropy(
    logits: Any, labels: Any, *, ignore_index: int | None = None
) -> tuple[np.floating[Any], Array]:
    """The mean loss and its gradient with respect to the logits, both in the logits' dtype.

    The last axis of `logits` is the classes, and the mean is over all others. `labels` holds class
    numbers from 0, or has the logits' shape and holds one-hot rows or probabilities. A logit of
    `-inf` rules its class out; NaN or `+inf` gives a NaN loss. Integer logits give float64.

    A row whose class number is `ignore_index` is padding: it has no part in the mean, and its
    gradient is 0. If all rows are, the loss is NaN, as in torch.

    ```python
    loss, d_logits = fastoptim.training.softmax_cross_entropy([[0, 0]], labels=[1])
    assert d_logits.tolist() == [[0.5, -0.5]]
    ```
    """
    scores = _real("logits", logits)
    if not scores.ndim or not scores.size:
        raise ValueError(f"logits must hold at least one row of classes, not shape {scores.shape}")
    dtype = np.dtype(np.float64) if scores.dtype.kind in "biu" else scores.dtype.newbyteorder("=")
    if ignore_index is not None:
        ignore_index = _checks.integer("ignore_index", ignore_index, -(2**53), 2**53)
    targets = _targets(_real("labels", labels), scores.shape, ignore_index)
    rows = scores.reshape(-1, scores.shape[-1])
    if ignore_index is None or (kept := targets != ignore_index).all():
        loss, gradient = _cross_entropy(rows, targets, dtype)
    else:
        gradient = np.zeros(rows.shape, dtype)
        loss, gradient[kept] = _cross_entropy(rows[kept], targets[kept], dtype)
        loss = loss if kept.any() else dtype.type(math.nan)
    return loss, gradient.reshape(scores.shape)


def _cross_entropy(logits: Array, targets: Array, dtype: np.dtype[Any]) -> tuple[Any, Array]:
    z = logits.astype(np.float64, order="C")
    rows = np.arange(len(z))
    with np.errstate(all="ignore"):
        top = rows, z.argmax(axis=1)
        z -= z[top][:, None]
        # The top class adds exactly 1 to the sum. Kept apart, it cannot swallow a tiny loss.
        gradient = np.exp(z)
        gradient[top] = 0
        others = gradient.sum(axis=1) + z[top]  # Adds 0, or NaN if the top is not finite.
        gradient /= 1 + others[:, None]
        gradient[top] = -others / (1 + others)
        z -= np.log1p(others)[:, None]
        if targets.ndim == 1:
            losses = -z[rows, targets]
            missed = targets != top[1]
            gradient[rows[missed], top[1][missed]] += 1
            gradient[rows[missed], targets[missed]] -= 1
        else:
            losses = -(targets * z).sum(axis=1, where=targets > 0)
            targets[top] -= 1
            gradient -= targets
        gradient /= len(z)
        loss = (losses / len(z)).sum()
        return dtype.type(loss), gradient.astype(dtype, copy=False)


def _real(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"{name} must hold real numbers, not dtype {array.dtype}")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them, or drop their rows")
    return array


def _targets(labels: Array, shape: tuple[int, ...], ignore_index: int | None) -> Array:
    """A class number for each row, or a new matrix of probabilities."""
    *batch, classes = shape
    if classes == 1 or (not batch and labels.shape == shape):
        raise ValueError(
            f"logits of shape {shape} with labels of shape {labels.shape} are ambiguous. For one "
            "binary logit z a row, pass np.stack([np.zeros_like(z), z], axis=-1), and take z's "
            "gradient from [..., 1]. For one row of classes, pass logits[None] and labels[None]"
        )
    if labels.shape == shape:
        if ignore_index is not None:
            raise ValueError("ignore_index needs class numbers, and these labels are one-hot rows")
        rows = labels.astype(np.float64).reshape(-1, classes)
        # Loose enough for probabilities that were rounded to 16 bits.
        if not ((rows >= 0).all() and (abs(rows.sum(axis=1) - 1) <= 2**-7).all()):
            raise ValueError(
                "labels with the logits' shape must be one-hot rows or probabilities: "
                "not negative, and summing to 1 in each row"
            )
        probabilities: Array = rows / rows.sum(axis=1, keepdims=True)
        return probabilities
    if labels.shape not in (tuple(batch), (*batch, 1)):
        raise ValueError(
            f"labels have shape {labels.shape}, but logits of shape {shape} need class numbers of "
            f"shape {tuple(batch)}, or one-hot rows of shape {shape}"
        )
    numbers = labels.astype(np.float64).ravel()
    valid = (numbers >= 0) & (numbers < classes) & (numbers == np.floor(numbers))
    if ignore_index is not None:
        valid |= numbers == ignore_index
    if not valid.all():
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1}, "
            f"but one is {labels.ravel()[valid.argmin()]}; ignore_index= can mark padding"
        )
    return numbers.astype(np.intp)


class EarlyStopping:
    """Keeps the weights with the lowest loss, and says when to stop.

    As in Keras, that is after `patience` updates in a row without a new best. A NaN or infinite
    loss is never the best. `best_loss` is the lowest so far, and `best_update` its index from 0.
    Like an optimizer, this holds the container and reads its leaves each time.

    ```python
    stopper = fastoptim.training.EarlyStopping(params, patience=2)
    for loss in (3, 2, 4, 5, 1):
        if stopper.update(loss):
            break
    stopper.restore()  # the weights that had a loss of 2
    ```
    """

    def __init__(self, params: ArrayTree, patience: int) -> None:
        self._patience = _checks.integer("patience", patience, 0)
        self._best: list[Array] = []
        self._updates = 0
        self.best_loss = math.inf
        self.best_update: int | None = None
        self._names = Tree(params).names
        if not self._names:
            raise ValueError("params holds no array")
        self.params = params

    @property
    def params(self) -> ArrayTree:
        """The container. Assign one with the same names to watch and restore its arrays."""
        return self._params

    @params.setter
    def params(self, params: ArrayTree) -> None:
        self._leaves(params)
        self._params, self._why_orphaned = params, None

    def __getstate__(self) -> tuple[dict[str, Any], ...]:
        return vars(self), copies.witness(self._names, self._leaves(self._params))

    def __setstate__(self, state: tuple[dict[str, Any], ...]) -> None:
        vars(self).update(state[0])
        self._why_orphaned = self._why_orphaned or copies.why_orphaned(state[1])

    def _weights(self) -> list[Array]:
        if self._why_orphaned:
            raise RuntimeError(
                f"this EarlyStopping is a copy, and {self._why_orphaned}, so it may not follow the "
                "model. Assign your model's arrays to its `params`"
            )
        return self._leaves(self._params)

    def _leaves(self, params: ArrayTree) -> list[Array]:
        tree = Tree(params)
        if changed := set(tree.names) ^ set(self._names):
            raise ValueError(f"{subject('parameter', min(changed))} was added or removed")
        leaves = dict(zip(tree.names, tree.leaves(params, "parameter"), strict=True))
        for name, leaf in leaves.items():
            if not isinstance(leaf, np.ndarray):
                raise TypeError(
                    f"{subject('parameter', name)} must be a NumPy array, to be restored in place, "
                    f"not {type(leaf).__name__}"
                )
        return [leaves[name] for name in self._names]

    def update(self, loss: float) -> bool:
        """Takes the loss of the present weights, and returns whether to stop."""
        loss = _checks.number("loss", loss)
        changes: dict[str, Any] = {"_updates": self._updates + 1}
        if -math.inf < loss < self.best_loss:
            best = [np.array(array) for array in self._weights()]
            changes.update(_best=best, best_loss=loss, best_update=self._updates)
        vars(self).update(changes)  # One call, which an interrupt cannot split.
        waited = self._updates - (0 if self.best_update is None else self.best_update + 1)
        return waited >= max(self._patience, 1)

    def restore(self) -> None:
        """Copies the best weights into the parameters: all, or after an error or interrupt none."""
        if self.best_update is None:
            raise RuntimeError("there are no best weights: update() has had no finite loss")
        weights = self._weights()
        for name, array, best in zip(self._names, weights, self._best, strict=True):
            if (array.shape, array.dtype) != (best.shape, best.dtype):
                problem = f"is {array.dtype} {array.shape} but was {best.dtype} {best.shape}"
            elif not array.flags.writeable:
                problem = "is read-only"
            else:
                continue
            raise ValueError(f"{subject('parameter', name)} {problem}; nothing was restored")
        uninterrupted(lambda: list(map(np.copyto, weights, self._best)))


class ReduceOnPlateau:
    """Does `opt.lr_scale *= factor` when the loss stops falling.

    As in torch, it lets `patience` updates in a row pass without a new best, and acts on the next.
    A new best is finite, and lower than `best_loss` by `threshold` times its size. A reduction
    reaches every group and the rest of a schedule, and never takes `opt.lr` below `min_lr`.

    ```python
    opt = fastoptim.SGD(params, lr=1)
    plateau = fastoptim.training.ReduceOnPlateau(opt, factor=0.5, patience=1)
    for loss in (2, 3, 3):
        plateau.update(loss)
    assert opt.lr == 0.5
    ```
    """

    def __init__(
        self,
        opt: Any,
        factor: float = 0.1,
        patience: int = 10,
        *,
        threshold: float = 1e-4,
        min_lr: float = 0,
    ) -> None:
        if not hasattr(opt, "lr_scale"):
            raise TypeError(
                f"opt must have an lr_scale, and {type(opt).__name__} has none; a torch optimizer "
                "takes torch.optim.lr_scheduler.ReduceLROnPlateau"
            )
        self._opt = opt
        self._factor = _checks.decay("factor", _checks.positive("factor", factor))
        self._patience = _checks.integer("patience", patience, 0)
        self._threshold = _checks.decay("threshold", threshold)
        self._min_lr = _checks.non_negative("min_lr", min_lr)
        self._waited = 0
        self.best_loss = math.inf

    def update(self, loss: float) -> bool:
        """Takes a loss, and returns whether it lowered the rate."""
        loss = _checks.number("loss", loss)
        if -math.inf < loss < self.best_loss * (1 - math.copysign(self._threshold, self.best_loss)):
            self.best_loss, self._waited = loss, 0
            return False
        self._waited += 1
        if self._waited <= self._patience:
            return False
        lowered = self._lower()
        self._waited = 0
        return lowered

    def _lower(self) -> bool:
        opt, floor = self._opt, self._min_lr
        rate, scale = opt.lr, opt.lr_scale
        if floor and rate <= floor * (1 + 1e-12):
            return False
        # A rate of 0, as at the start of a warm-up, has no floor to pass.
        opt.lr_scale = max(scale * self._factor, floor / (rate / scale) if floor else 0)
        while opt.lr < floor:  # By rounding.
            opt.lr_scale = math.nextafter(opt.lr_scale, math.inf)
        return bool(scale)
