"""Keeping the best weights of a run."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import call, is_, setitem
from typing import Any

import numpy as np

from fastoptim import _checks
from fastoptim._core.runtime import uninterrupted
from fastoptim._core.training import copy_all
from fastoptim._core.tree import Tree, subject
from fastoptim._table import Table, is_writable
from fastoptim._types import Array, ArrayTree
from fastoptim.optimizers import Optimizer, copies
from fastoptim.quasi_newton import QuasiNewton

_NOT_COPIED = ("_tree", "_copy_probe", "_sources")


class EarlyStopping:
    """Keeps the weights with the lowest loss, and says when to stop.

    As in Keras, that is after `patience` updates in a row without a new best. A NaN or infinite
    loss is never the best. `best_loss` is the lowest so far, and `best_update` its index from 0.

    `params` is an optimizer, whose parameters it follows, or a container of arrays. With an
    optimizer, `restore` also starts the averages again at the restored weights. Call `update`
    inside `opt.averaged()` to keep the best average, and `restore` outside.

    ```python
    opt = fastoptim.Adam(params)
    stopper = fastoptim.training.EarlyStopping(opt, patience=2)
    for loss in (3, 2, 4, 5, 1):
        if stopper.update(loss):
            break
    stopper.restore()  # the weights that had a loss of 2
    ```
    """

    _opt: Optimizer | QuasiNewton | None = None
    _params: ArrayTree
    _row_moves = 0  # the optimizer's count, when the best weights were taken
    _sources: tuple[Callable[[], Any], ...] = ()  # weak references to the arrays they came from
    _copy_probe: copies.CopyProbe | None = None  # Only a copy has one.

    def __init__(self, params: Optimizer | QuasiNewton | ArrayTree, patience: int) -> None:
        self._patience = _checks.integer("patience", patience, 0)
        self._best: list[Array] = []
        self._updates = 0
        self.best_loss = math.inf
        self.best_update: int | None = None
        if isinstance(params, Optimizer | QuasiNewton):
            self._opt, params = params, params.params
        self._names = Tree(params).names  # of the best weights, in their order
        if not self._names:
            raise ValueError("params holds no array")
        if self._opt is None:
            self.params = params

    @property
    def params(self) -> ArrayTree:
        """The container. Assign one with the same names to watch and restore its arrays."""
        return self._params if self._opt is None else self._opt.params

    @params.setter
    def params(self, params: ArrayTree) -> None:
        if self._opt is not None:
            raise AttributeError("this EarlyStopping follows its optimizer; assign `opt.params`")
        tree = Tree(params)
        self._best_in_order(tree.names)
        _require_arrays(tree.names, tree.leaves(params, "parameter"))
        vars(self).update(_params=params, _tree=tree, _copy_probe=None)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}
        if self._opt is not None:
            return attributes | {"_sources": [*map(call, self._sources)]}
        leaves = self._tree.leaves(self._params, "parameter")
        named = zip(self._tree.names, leaves, strict=True)
        arrays = {name: leaf for name, leaf in named if isinstance(leaf, np.ndarray)}
        return attributes | {"_copy_probe": copies.CopyProbe(arrays, self._copy_probe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The best weights are overwritten in place, so even a shallow copy gets its own.
        vars(self).update(state, _best=list(map(np.array, state["_best"])))
        self._sources = tuple(map(_weak, state.get("_sources", ())))
        if self._opt is None:
            self._tree = Tree(self._params)

    def _weights(self) -> tuple[tuple[str, ...], list[Any]]:
        """The names and the arrays that the container holds now."""
        copies.refuse_if_orphaned(self._copy_probe, "stopper")
        if (opt := self._opt) is None:
            tree = self._tree
        else:
            copies.refuse_if_orphaned(opt._copy_probe)
            tree = opt._tree_step.tree if isinstance(opt, Optimizer) else opt._weights.tree
        return tree.names, tree.leaves(self.params, "parameter")

    def _best_in_order(self, names: tuple[str, ...]) -> list[Array]:
        if names == self._names:
            return self._best
        if changed := set(names) ^ set(self._names):
            raise ValueError(f"{subject('parameter', min(changed))} was added or removed")
        by_name = dict(zip(self._names, self._best, strict=False))
        return [by_name[name] for name in names if by_name]

    def _refuse_if_moved(self, names: tuple[str, ...], weights: list[Any]) -> None:
        """The best weights would go to other parameters or rows than they came from."""
        if self._opt is None:
            return
        sources, renamed = [*map(call, self._sources)], False
        if names != self._names or not all(map(is_, sources, weights)):
            before = dict(zip(map(id, sources), self._names, strict=False))
            renamed = any(before.get(id(w), n) != n for w, n in zip(weights, names, strict=True))
        if renamed or getattr(self._opt, "_row_moves", 0) != self._row_moves:
            raise ValueError(
                "the optimizer's arrays or rows have changed places since the best update; "
                "nothing was restored"
            )

    def update(self, loss: float) -> bool:
        """Takes the loss of the present weights, and returns whether to stop."""
        loss = _checks.number("loss", loss)
        if -math.inf < loss < self.best_loss:
            names, weights = self._weights()
            changes: dict[str, Any] = {
                "best_loss": loss,
                "best_update": self._updates,
                "_names": names,
            }
            if self._opt is not None:
                _require_arrays(names, weights)
                changes["_sources"] = tuple(map(weakref.ref, weights))
                changes["_row_moves"] = getattr(self._opt, "_row_moves", 0)
            # One native call makes all changes, so that an interrupt cannot come between two.
            commit = partial(vars(self).update, changes, _updates=self._updates + 1)
            if not copy_all(self._best, weights, commit):
                _require_arrays(names, weights)
                commit(_best=list(map(np.array, weights)))
        else:
            self._updates += 1
        waited = self._updates - (0 if self.best_update is None else self.best_update + 1)
        return waited >= max(self._patience, 1)

    def restore(self) -> None:
        """Copies the best weights into the parameters: all, or after an error or interrupt none."""
        if self.best_update is None:
            raise RuntimeError("there are no best weights: update() has had no finite loss")
        names, weights = self._weights()
        self._refuse_if_moved(names, weights)
        write = partial(_write, names, self._best_in_order(names))
        if isinstance(self._opt, Optimizer):
            self._opt._write_weights(write)
        else:
            write(weights)


def _weak(source: Any) -> Callable[[], Any]:
    """A source that had been freed when the stopper was copied is None."""
    return type(None) if source is None else weakref.ref(source)


def _require_arrays(names: tuple[str, ...], leaves: list[Any]) -> None:
    is_array = [*map(isinstance, leaves, repeat((np.ndarray, Table)))]
    if not all(is_array):
        i = is_array.index(False)
        raise TypeError(
            f"{subject('parameter', names[i])} must be a NumPy array, to be restored in place, "
            f"not {type(leaves[i]).__name__}"
        )


def _write(
    names: tuple[str, ...],
    kept: list[Array],
    weights: list[Any],
    commit: Callable[[], None] | None = None,
) -> None:
    """`commit` comes from an optimizer, which gives arrays in place of its Tables."""
    if copy_all(weights, kept, commit):
        return
    _require_arrays(names, weights)
    for name, array, best in zip(names, weights, kept, strict=True):
        if (array.shape, array.dtype) != (best.shape, best.dtype):
            problem = f"is {array.dtype} {array.shape} but was {best.dtype} {best.shape}"
        elif not is_writable(array):
            problem = "is read-only"
        else:
            continue
        raise ValueError(f"{subject('parameter', name)} {problem}; nothing was restored")
    uninterrupted(lambda: list(map(setitem, weights, repeat(...), kept)))  # There is a Table.
