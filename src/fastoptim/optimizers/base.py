"""What all optimizer classes share."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fastoptim import _checks
from fastoptim._checkpoint import archive, files
from fastoptim._checkpoint.npy import storable
from fastoptim._fastoptim import TreeEngine, uninterrupted
from fastoptim._types import Array, ArrayTree, Rate
from fastoptim.optimizers import record, restore
from fastoptim.optimizers.copies import refuse_orphans
from fastoptim.optimizers.groups import assign_groups
from fastoptim.optimizers.hyperparameters import SHARED_DEFAULTS, Hyperparameters
from fastoptim.optimizers.rates import Rates
from fastoptim.optimizers.restore import Unmatched
from fastoptim.optimizers.spec import STEP_DEFAULTS, Slot, Spec
from fastoptim.optimizers.state import State

_REBUILT_IN_A_COPY = ("_engine", "_engine_rates", "_hyperparameters", "_state")


def _checked_leaves(engine: TreeEngine, params: ArrayTree) -> list[Array]:
    leaves = engine.parameters(params)
    if not leaves:
        raise ValueError("params holds no array")
    if any(a is not b for a, b in zip(leaves, engine.parameters(params), strict=True)):
        raise TypeError(
            "params makes a new array at each look-up, so updates would be lost; "
            "copy it with dict(params)"
        )
    return leaves


class Optimizer:
    """The base of the optimizers. It holds the container of parameters, and updates its arrays.

    `params` is an array or a tree of them, and `lr` a number or a function of the step count.
    Every optimizer also takes these keywords. The first five apply in order, after `grad_scale`:

    - `clip_norm=None` scales all gradients by `min(1, clip_norm / norm)`.
    - `clip_value=None` clamps each element to `[-clip_value, clip_value]`.
    - `maximize=False` ascends if true.
    - `weight_decay` adds `weight_decay * p` to the gradient, unless the class decouples it.
    - `ema=None` keeps a bias-corrected average of the updated weights; see `averaged`.
    - `groups=None` lists `Group`s that override hyperparameters.
    - `nonfinite="raise"` raises FloatingPointError, and writes nothing, if a gradient is NaN,
      infinite or large enough to overflow the state. `"skip"` drops that step without raising, and
      `"propagate"` checks nothing.
    - `state_dtype="bfloat16"` or `"int8"` narrows the state. `seed=0` fixes its random rounding.

    Each hyperparameter is also an attribute, and may be assigned between steps unless that would
    change which state is kept. A group's override stays in force.
    """

    _spec: ClassVar[Spec]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are the `locals()` of a class's constructor."""
        params, shared, kind = arguments["params"], dict(arguments["shared"]), type(self).__name__
        groups = shared.pop("groups", None)
        if unknown := shared.keys() - SHARED_DEFAULTS.keys():
            raise TypeError(f"{kind}() got an unexpected keyword {min(unknown)!r}")
        own = {name: arguments[name] for name in (*self._spec.options, "weight_decay")}
        values = own | SHARED_DEFAULTS | shared
        self._params, self._engine = params, TreeEngine(params)
        self._may_hold_orphans = False
        leaves = _checked_leaves(self._engine, params)
        overrides, self._membership = assign_groups(groups, self._engine.tree.names, leaves)
        for key in {key for group in overrides for key in group}:
            if key in STEP_DEFAULTS:
                raise ValueError(f"{key} applies to a whole step, so a group cannot override it")
            if key not in values and key not in ("lr", "lr_scale"):
                raise TypeError(f"a group sets {key!r}, which {kind} does not take")
        self._set_rates(Rates.of(arguments["lr"], overrides))
        self._start(leaves, Hyperparameters(self._spec, values, overrides))

    def _start(self, leaves: list[Array], hyperparameters: Hyperparameters) -> None:
        groups = [self._membership[name] for name in self._engine.tree.names]
        self._state = State(self._engine, leaves, groups, hyperparameters.configs)
        self._hyperparameters = hyperparameters
        for name, value in hyperparameters.values.items():
            super().__setattr__(name, value)

    def step(self, grads: ArrayTree, grad_scale: float = 1.0) -> None:
        """Updates the parameters in place.

        `grads` has the structure of the parameters. A leaf is an array of any real dtype and
        layout, `Rows`, or None to skip that parameter. `grad_scale` multiplies the gradients,
        which are never written. Bad input is refused before anything is written.
        """
        if self._may_hold_orphans:
            self._refuse_orphans()
        given = self._hyperparameters
        self._engine.step(
            self._params, grads, grad_scale, given.settings, self._engine_rates, given.step_options
        )

    @property
    def params(self) -> ArrayTree:
        """The container. Assign one with the same names, shapes and dtypes to train its arrays."""
        self._may_hold_orphans = False  # The caller reaches the arrays through us.
        return self._params

    @params.setter
    def params(self, params: ArrayTree) -> None:
        with self._engine:
            self._refuse_while_averaged("assign params")
            _checked_leaves(self._engine, params)
            self._params, self._may_hold_orphans = params, False

    @property
    def lr(self) -> float:
        """The rate of the next step, with `lr_scale`."""
        return self._rates.lr(self.step_count)

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._set_rates(self._rates.with_lr(lr))

    @property
    def lr_scale(self) -> float:
        """Multiplies every group's rate, under any schedule. It is 1 at first."""
        return self._rates.scale

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        self._set_rates(self._rates.with_scale(scale))

    def _set_rates(self, rates: Rates) -> None:
        self._engine_rates, self._rates = rates.for_engine(), rates

    @property
    def step_count(self) -> int:
        """The number of completed steps, which is what a schedule is given."""
        return self._engine.step_count

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `nonfinite="skip"` has dropped."""
        return self._engine.skipped_steps

    @property
    def grad_norm(self) -> float | None:
        """The last step's gradient norm, after `grad_scale` and before clipping.

        It is None unless `clip_norm` or `nonfinite="skip"` had it measured. `clip_norm=math.inf`
        measures without clipping.
        """
        return self._engine.grad_norm

    def averaged(self) -> AbstractContextManager[None]:
        """Puts the averaged weights in the parameters for a `with` block, then the weights back."""
        if all(config.ema is None for config in self._hyperparameters.configs):
            raise RuntimeError("averaged() needs an optimizer built with ema=, such as ema=0.999")
        self._refuse_orphans()
        return self._engine.averaged(self._params, self._hyperparameters.settings)

    def state_dict(self) -> dict[str, Any]:
        """An independent snapshot of the state by parameter name, the counts and the settings."""

        def copied() -> dict[str, Any]:
            snapshot = self._snapshot()
            for entry in snapshot["state"].values():
                entry.update({k: v.copy() for k, v in entry.items() if isinstance(v, np.ndarray)})
            return snapshot

        return self._state.locked(copied, only_reads=True)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Checks all of a snapshot, then copies it in. It is `load` without the weights."""

        def load() -> Unmatched:
            self._refuse_while_averaged("load")
            with restore.explaining("the state dict"):
                commit = self._prepare_load(state_dict, restore.from_memory, None, strict)
            return uninterrupted(commit)

        return self._state.locked(load)

    def save(self, path: files.File) -> None:
        """Writes the parameters and the state to a binary file, or atomically to exactly `path`."""

        def save() -> None:
            weights, snapshot = self._weights("save"), self._snapshot()
            for entry, array in zip(snapshot["state"].values(), weights, strict=True):
                entry["weights"] = storable(array)
            with files.for_writing(path) as file:
                archive.write(file, snapshot)

        self._state.locked(save, only_reads=True)

    def load(self, path: files.File, strict: bool = True) -> Unmatched:
        """Restores the parameters and the state in place, from a path or a binary file.

        A damaged file raises ValueError, and changes nothing. With `strict`, so does one of a run
        with other parameters, hyperparameters or schedules. Without, this optimizer keeps its
        settings and loads what fits by name. Returns what was missing and what was left over.
        """

        def load() -> Unmatched:
            weights = [storable(array) for array in self._weights("load")]
            with files.for_reading(path) as file:
                with restore.explaining(files.name_of(path)):
                    saved = archive.Archive(file)
                    commit = self._prepare_load(saved.snapshot, saved.verified, weights, strict)
                return uninterrupted(commit)

        self._refuse_orphans()
        return self._state.locked(load)

    def _snapshot(self) -> dict[str, Any]:
        return {
            "version": restore.VERSION,
            "optimizer": self._kind(),
            "step_count": self.step_count,
            "skipped_steps": self.skipped_steps,
            **self._record(self.step_count),
            "state": self._state.entries(),
        }

    def _record(self, k: int) -> dict[str, Any]:
        return record.record(self._hyperparameters, self._rates, self._membership, k)

    def _prepare_load(
        self, saved: Any, source: restore.Source, weights: list[Array] | None, strict: bool
    ) -> Callable[[], Unmatched]:
        """Checks a snapshot, and returns the function that copies it in."""
        saved = restore.upgraded(saved, self._engine.tree)
        kind, rates = saved["optimizer"], self._rates
        same_class = kind == self._kind()
        if _checks.flag("strict", strict):
            if not same_class:
                raise ValueError(f"it was saved by {kind} but this optimizer is {self._kind()}")
            restore.require_keys(saved["state"], self._membership, "parameter", "the state")
            record.require_same(saved, self._record(saved["step_count"]))
            rates = rates.restored(saved)
        foreign_slots = None if same_class else _slots_of(kind)
        plan = restore.Restore(self._state, source, strict, foreign_slots)
        plan.match(self._engine.tree.names, saved["state"], weights)

        def commit() -> Unmatched:
            self._set_rates(rates)
            plan.apply()
            if same_class and plan.same_parameters:
                self._engine.step_count = saved["step_count"]
                self._engine.skipped_steps = saved["skipped_steps"]
            return plan.unmatched

        return commit

    @classmethod
    def _kind(cls) -> str:
        """The class's name, which a user's subclass shares."""
        return next(c.__name__ for c in cls.__mro__ if "_spec" in vars(c))

    def _refuse_while_averaged(self, action: str) -> None:
        if self._engine.in_averaged:
            raise RuntimeError(f"cannot {action} inside `with opt.averaged():`")

    def _weights(self, action: str) -> list[Array]:
        self._refuse_while_averaged(action)
        return self._engine.parameters(self._params)

    def _refuse_orphans(self) -> None:
        if self._may_hold_orphans:
            refuse_orphans(self, self._engine.tree, "_params")
            self._may_hold_orphans = False

    def __getstate__(self) -> tuple[Any, ...]:
        self._state.locked(lambda: self._weights("copy or pickle the optimizer"), only_reads=True)
        attributes = {k: v for k, v in vars(self).items() if k not in _REBUILT_IN_A_COPY}
        given = self._hyperparameters
        return attributes, given.values, given.overrides, Optimizer.state_dict(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, values, overrides, snapshot = state
        vars(self).update(attributes, _may_hold_orphans=True)
        self._engine = TreeEngine(self._params)
        leaves = self._engine.parameters(self._params)
        self._start(leaves, Hyperparameters(self._spec, values, overrides))
        # The settings came along, and a schedule may belong to an object that is not yet restored.
        Optimizer.load_state_dict(self, snapshot, strict=False)

    if TYPE_CHECKING:

        def __getattr__(self, hyperparameter: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        given = getattr(self, "_hyperparameters", None)
        if given and name in given.values:
            self._hyperparameters = given.with_value(name, value)
            value = self._hyperparameters.values[name]
        elif (
            given
            and "_spec" in vars(type(self))
            and name[:1] != "_"
            and not hasattr(type(self), name)
        ):
            # `opt.learning_rate = x` would do nothing. A user's subclass may keep what it likes.
            known = ", ".join(["lr", *given.values])
            raise AttributeError(f"{self._kind()} has no hyperparameter {name!r}; it has {known}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arrays = f"<{len(self._membership)} arrays>"
        return f"{type(self).__name__}({arrays}, lr={self._rates!r}{self._hyperparameters!r})"


def _slots_of(kind: Any) -> tuple[Slot, ...]:
    """The slots of the class with that name, or none if we have no such class."""
    classes = (c for c in Optimizer.__subclasses__() if c.__name__ == kind)
    return next((c._spec.slots for c in classes), ())
