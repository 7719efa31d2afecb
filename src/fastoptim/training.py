"""The parts of a training loop around the step: batches, a loss, and when to slow down or stop."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core import training as core
from fastoptim._early_stopping import EarlyStopping
from fastoptim._gradient_check import check_gradient
from fastoptim._types import Array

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
    whole = rows - rows % size
    order = np.arange(rows)
    if _checks.flag("shuffle", shuffle):
        np.random.default_rng(rng).shuffle(order)
    full = order[:whole].reshape(-1, size) if whole else ()
    short = () if _checks.flag("drop_last", drop_last) or whole == rows else (order[whole:],)
    return zip(*(_taken(table, chain(full, short)) for table in tables), strict=True)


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


def _taken(table: Any, batches: Iterator[Array]) -> Iterator[Any]:
    if isinstance(table, list):
        return ([table[i] for i in rows.tolist()] for rows in batches)
    # `take` is the quicker, but it would first copy all of an array with any other layout.
    if type(table) in (np.ndarray, np.memmap) and table.flags.c_contiguous and table.flags.aligned:
        return map(np.asarray(table).take, batches, repeat(0))
    return map(getattr(table, "iloc", table).__getitem__, batches)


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
    if scores.dtype.kind in "biu":
        scores = scores.astype(np.float64)
    if ignore_index is not None:
        ignore_index = _checks.integer("ignore_index", ignore_index, -(2**53), 2**53)
    given = _real("labels", labels)
    result = core.cross_entropy(scores, _targets(given, scores.shape, ignore_index), ignore_index)
    if result is None:
        raise _bad_labels(given, scores.shape, ignore_index)
    if result[1].dtype.num == scores.dtype.num:
        return result
    with np.errstate(all="ignore"):
        return scores.dtype.type(result[0]), result[1].astype(scores.dtype.type)


def _real(name: str, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"{name} must hold real numbers, not dtype {array.dtype}")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them, or drop their rows")
    return array


def _targets(labels: Array, shape: tuple[int, ...], ignore_index: int | None) -> Array:
    """Probabilities as they are, or class numbers as integers. The kernel checks their values."""
    batch = shape[:-1]
    if shape[-1] == 1 or (not batch and labels.shape == shape):
        raise ValueError(
            f"logits of shape {shape} with labels of shape {labels.shape} are ambiguous. For one "
            "binary logit z a row, pass np.stack([np.zeros_like(z), z], axis=-1), and take z's "
            "gradient from [..., 1]. For one row of classes, pass logits[None] and labels[None]"
        )
    if labels.shape == shape:
        if ignore_index is not None:
            raise ValueError("ignore_index needs class numbers, and these labels are one-hot rows")
        return labels
    if labels.shape != batch and labels.shape != (*batch, 1):
        raise ValueError(
            f"labels have shape {labels.shape}, but logits of shape {shape} need class numbers of "
            f"shape {batch}, or one-hot rows of shape {shape}"
        )
    if labels.dtype.kind == "i":
        return labels
    with np.errstate(all="ignore"):
        numbers = labels.astype(np.int64)
    if (numbers != labels).any():
        raise _bad_labels(labels, shape, ignore_index)
    return numbers


def _bad_labels(labels: Array, shape: tuple[int, ...], ignore_index: int | None) -> ValueError:
    if labels.shape == shape:
        return ValueError(
            "labels with the logits' shape must be one-hot rows or probabilities: "
            "not negative, and summing to 1 in each row"
        )
    numbers = labels.astype(np.float64).ravel()
    valid = (numbers >= 0) & (numbers < shape[-1]) & (numbers == np.floor(numbers))
    if ignore_index is not None:
        valid |= numbers == ignore_index
    return ValueError(
        f"labels must be whole numbers from 0 to {shape[-1] - 1}, "
        f"but one is {labels.ravel()[valid.argmin()]}; ignore_index= can mark padding"
    )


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
