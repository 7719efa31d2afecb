"""What all optimizer classes share."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, overload

import numpy as np

from fastoptim import _checks
from fastoptim._checkpoint import archive, files
from fastoptim._checkpoint.npy import storable
from fastoptim._core.runtime import uninterrupted
from fastoptim._types import Array, ArrayTree, Norms, Rate
from fastoptim.optimizers import record, restore
from fastoptim.optimizers.copies import refuse_orphans
from fastoptim.optimizers.groups import Group, Grouping
from fastoptim.optimizers.hyperparameters import SHARED_DEFAULTS, Hyperparameters
from fastoptim.optimizers.rates import Rates
from fastoptim.optimizers.restore import Unmatched
from fastoptim.optimizers.setup import Setup, build
from fastoptim.optimizers.spec import Slot, Spec
from fastoptim.optimizers.state import State

_REBUILT_IN_A_COPY = ("_engine", "_engine_rates", "_hyperparameters", "_state")


class Optimizer:
    """The base of the optimizers. It holds the container of parameters, and updates its arrays.

    `params` is an array or a tree of them, and `lr` a number or a function of the step count.
    Every optimizer also takes these keywords. The first six apply in order, after `grad_scale`:

    - `clip_norm=None` scales all gradients by `min(1, clip_norm / norm)`.
    - `clip_value=None` clamps each element to `[-clip_value, clip_value]`.
    - `maximize=False` ascends if true.
    - `weight_decay` adds `weight_decay * p` to the gradient, unless the class decouples it.
    - `bounds=None`, or `(low, high)` with numbers or None, clamps the updated weights.
    - `ema=None` keeps a bias-corrected average of the updated weights; see `averaged`.
    - `groups=None` lists `Group`s that override hyperparameters.
    - `nonfinite="raise"` raises FloatingPointError, and writes nothing, if a gradient is NaN,
      infinite or large enough to overflow the state. `"skip"` drops that step without raising, and
      `"propagate"` checks nothing.
    - `state_dtype="bfloat16"` or `"int8"` narrows the state. `seed=0` fixes its random rounding.
    - `all_reduce=None`, or a function that sums an array in place over all processes, makes the
      norm and the non-finite check those of a model that they share out.

    Each hyperparameter is also an attribute, and may be assigned between steps unless that would
    change which state is kept. A group's override stays in force.

    ```python
    opt = fastoptim.Adam(params, clip_norm=1.0, ema=0.999)
    opt.step(grads)
    opt.clip_norm = 0.5
    ```
    """

    _spec: ClassVar[Spec]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are the `locals()` of a class's constructor."""
        params, shared, kind = arguments["params"], dict(arguments["shared"]), type(self).__name__
        groups = shared.pop("groups", None)
        if unknown := shared.keys() - SHARED_DEFAULTS.keys():
            raise TypeError(f"{kind}() got an unexpected keyword {min(unknown)!r}")
        own = {name: arguments[name] for name in (*self._spec.options, "weight_decay")}
        values, rates = own | SHARED_DEFAULTS | shared, Rates.of(arguments["lr"])
        self._adopt(build(self._spec, self._kind(), params, groups, values, rates, Grouping()))
        self._may_hold_orphans = False

    def _adopt(self, setup: Setup) -> None:
        self._set_rates(setup.rates)
        self._params, self._grouping, self._state = setup.params, setup.grouping, setup.state
        self._hyperparameters = setup.hyperparameters
        for name, value in setup.hyperparameters.values.items():
            super().__setattr__(name, value)
        # A step reads this first, so on another thread it finds the rest no older.
        self._engine = setup.state.engine

    def _rebuilt(
        self, params: ArrayTree, groups: Any, with_state: Container[str] | None = None
    ) -> Setup:
        values, earlier = self._hyperparameters.values, (self._grouping, self._state)
        return build(
            self._spec, self._kind(), params, groups, values, self._rates, *earlier, with_state
        )

    def _switch_to(self, setup: Setup) -> None:
        earlier = self._engine
        setup.state.engine.replace(earlier)
        self._adopt(setup)

    @overload
    def step(
        self, grads: ArrayTree, grad_scale: float = ..., report: Literal[False] = ...
    ) -> None: ...
    @overload
    def step(self, grads: ArrayTree, grad_scale: float = ..., report: bool = ...) -> Any: ...
    def step(
        self, grads: ArrayTree, grad_scale: float = 1.0, report: bool = False
    ) -> dict[str, Norms] | None:
        """Updates the parameters in place.

        `grads` has the structure of the parameters. A leaf is an array of any real dtype and
        layout, `Rows`, `Outer`, or None to skip that parameter. A complex parameter's is
        `dL/dx + 1j*dL/dy`, as in torch. `grad_scale` multiplies the gradients, which are never
        written. Bad input is refused before anything is written.

        With `report`, it returns `{name: (gradient, update, weight)}`, the 2-norms of each
        parameter that was updated.
        """
        if self._may_hold_orphans:
            self._refuse_orphans()
        engine, given = self._engine, self._hyperparameters
        rates, options = self._engine_rates, given.step_options
        return engine.step(self._params, grads, grad_scale, report, given.settings, rates, options)

    def accumulate(self, grads: ArrayTree) -> None:
        """Adds a micro-batch to a sum, which the next `step` takes with its own `grads`, or None.

        The sum is float32, or float64 for float64 weights, and `Rows` stay sparse. A step that
        finds it not finite drops it too. Checkpoints keep it.
        """
        self._engine.accumulate(self._params, grads, self._hyperparameters.settings)

    @property
    def params(self) -> ArrayTree:
        """The container. Assigning one matches its arrays to the present ones by name.

        A kept parameter keeps its state and count, a new one starts fresh, and a dropped one frees
        its state. An array may grow along axis 0, and its new rows start fresh.
        """
        self._may_hold_orphans = False  # The caller reaches the arrays through us.
        return self._params

    @params.setter
    def params(self, params: ArrayTree) -> None:
        self._change("params", lambda: self._rebuilt(params, self.groups))
        self._may_hold_orphans = False

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups. Assign others to change them, and each parameter keeps its state."""
        return self._grouping.groups

    @groups.setter
    def groups(self, groups: Iterable[Group] | None) -> None:
        def rebuilt() -> Setup:
            setup = self._rebuilt(self._params, groups)
            if self._catch_up_averages(setup.hyperparameters, setup.state):
                setup = self._rebuilt(self._params, setup.grouping.groups)
            return setup

        self._change("groups", rebuilt)

    def _catch_up_averages(self, later: Hyperparameters, state: State) -> bool:
        """Before an `ema` changes, takes the steps put off under it. Returns whether any does."""
        given = self._hyperparameters
        changed = [
            i
            for i, (name, g) in enumerate(self._state.groups.items())
            if given.configs[g].ema != later.configs[state.groups[name]].ema
        ]
        if changed:
            self._refuse_while_averaged("assign ema")
            self._engine.catch_up_averages(self._params, given.settings, changed)
        return bool(changed)

    def _change(self, what: str, rebuilt: Callable[[], Setup]) -> None:
        def change() -> None:
            self._refuse_while_averaged(f"assign {what}")
            uninterrupted(partial(self._switch_to, rebuilt()))

        self._state.locked(change)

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

        It is None unless `clip_norm`, `nonfinite="skip"` or `report` had it measured.
        """
        return self._engine.grad_norm

    def averaged(self) -> AbstractContextManager[None]:
        """Puts the averaged weights in the parameters for a `with` block, then the weights back."""
        configs = self._hyperparameters.configs
        if not self._spec.averages and all(config.ema is None for config in configs):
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
        return record.record(self._hyperparameters, self._rates, self._state.groups, k)

    def _prepare_load(
        self, saved: Any, source: restore.Source, weights: list[Array] | None, strict: bool
    ) -> Callable[[], Unmatched]:
        """Checks a snapshot, and returns the function that copies it in."""
        saved = restore.upgraded(saved, self._engine.tree)
        kind, rates, setup = saved["optimizer"], self._rates, None
        same_class = kind == self._kind()
        if _checks.flag("strict", strict):
            if not same_class:
                raise ValueError(f"it was saved by {kind} but this optimizer is {self._kind()}")
            restore.require_keys(saved["state"], self._state.groups, "parameter", "the state")
            record.require_same(saved, self._record(saved["step_count"]))
            # Whether a frozen parameter has state depends on the run's past.
            trained = restore.updated(saved["state"])
            if self._state.frozen - trained != self._state.stateless:
                self._weights("load")
                setup = self._rebuilt(self._params, self.groups, trained)
            rates = rates.restored(saved)
        foreign_slots = None if same_class else _slots_of(kind)
        state = setup.state if setup else self._state
        plan = restore.Restore(state, source, strict, foreign_slots)
        by_name = weights and dict(zip(self._engine.tree.names, weights, strict=True))
        plan.match(saved["state"], by_name or None)

        def commit() -> Unmatched:
            plan.apply(partial(state.engine.parameters, self._params))
            if setup:
                self._switch_to(setup)
            self._set_rates(rates)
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
        self._engine.parameters(self._params)
        return self._engine.tree.leaves(self._params, "parameter")

    def _refuse_orphans(self) -> None:
        if self._may_hold_orphans:
            refuse_orphans(self, self._engine.tree, "_params")
            self._may_hold_orphans = False

    def __getstate__(self) -> tuple[Any, ...]:
        self._state.locked(lambda: self._weights("copy or pickle the optimizer"), only_reads=True)
        attributes = {k: v for k, v in vars(self).items() if k not in _REBUILT_IN_A_COPY}
        return attributes, self._hyperparameters.values, Optimizer.state_dict(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, values, snapshot = state
        vars(self).update(attributes, _may_hold_orphans=True)
        given = self._params, self.groups, values, self._rates, self._grouping
        self._adopt(
            build(self._spec, self._kind(), *given, with_state=restore.updated(snapshot["state"]))
        )
        # The settings came along, and a schedule may belong to an object that is not yet restored.
        Optimizer.load_state_dict(self, snapshot, strict=False)

    if TYPE_CHECKING:

        def __getattr__(self, hyperparameter: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        given = getattr(self, "_hyperparameters", None)
        if given and name in given.values:
            later = given.with_value(name, value)
            if name == "ema":
                self._state.locked(partial(self._catch_up_averages, later, self._state))
            self._hyperparameters, value = later, later.values[name]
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
        arrays = f"<{len(self._state.groups)} arrays>"
        return f"{type(self).__name__}({arrays}, lr={self._rates!r}{self._hyperparameters!r})"


def _slots_of(kind: Any) -> tuple[Slot, ...]:
    """The slots of the class with that name, or none if we have no such class."""
    classes = (c for c in Optimizer.__subclasses__() if c.__name__ == kind)
    return next((c._spec.slots for c in classes), ())
