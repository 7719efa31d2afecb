"""The NumPy classes' side of `averaged()`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from fastoptim._core.averaged import Averaged
from fastoptim._core.records import Record, StepOptions
from fastoptim._core.tree import subject
from fastoptim._core.tree_step import TreeStep
from fastoptim._table import is_writable
from fastoptim._types import Array
from fastoptim.optimizers.hyperparameters import Hyperparameters
from fastoptim.optimizers.spec import Spec

_UNCHECKED = StepOptions(nonfinite="propagate")


def block(
    tree_step: TreeStep, spec: Spec, hyperparameters: Callable[[], Hyperparameters]
) -> AbstractContextManager[None]:
    """`hyperparameters` is asked on entry, which may come after an assignment."""
    on_entry: dict[int, Array] = {}

    def read() -> list[Record]:
        given, found = hyperparameters(), []
        moves = [*map(spec.to_average, given.configs)] if spec.to_average else None
        tree_step.weights()
        for i, record in enumerate(tree_step.records):
            if moves and record.count:
                zero = np.broadcast_to(np.zeros((), record.precision), record.shape)
                copy = Record(record.name, record.weight, zero, record.state, moves[record.profile])
            elif given.configs[record.profile].ema is not None:
                settings = given.settings[record.profile]
                copy = Record(record.name, record.weight, None, record.state, settings)
                copy.average_steps, copy.last_ema = record.average_steps, record.last_ema
            else:
                continue
            copy.count, copy.waiting, on_entry[i] = record.count, record.waiting, record.leaf
            found.append(copy)
        return found

    def follow_replaced_arrays() -> str | None:
        lost, present = None, tree_step.tree.leaves(tree_step.params, "parameter")
        for i, weights in on_entry.items():
            if (array := present[i]) is weights:
                continue
            if is_writable(array) and (array.size, array.dtype) == (weights.size, weights.dtype):
                array[...] = np.asarray(weights).reshape(array.shape)
            else:
                lost = lost or subject("parameter", tree_step.tree.names[i])
        return lost

    return Averaged(tree_step.engine, _UNCHECKED, read, None, follow_replaced_arrays)
