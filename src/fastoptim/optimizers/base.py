"""What all optimizer classes share."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, overload

import numpy as np

from fastoptim._checkpoint import archive, files
from fastoptim._checkpoint.npy import storable
from fastoptim._core.engine import Engine
from fastoptim._core.runtime import uninterrupted
from fastoptim._core.tree_step import TreeStep
from fastoptim._state import old_formats
from fastoptim._types import Array, ArrayTree, Norms, Rate
from fastoptim.optimizers import averaged, copies, restore, snapshots
from fastoptim.optimizers.groups import Group, Grouping
from fastoptim.optimizers.hyperparameters import SHARED_DEFAULTS, Hyperparameters, right_keyword
from fastoptim.optimizers.rates import Rates
from fastoptim.optimizers.restore import Unmatched
from fastoptim.optimizers.setup import Setup, build
from fastoptim.optimizers.spec import Spec

_REBUILT_IN_A_COPY = (
    "_tree_step",
    "_engine",
    "_step",
    "_hyperparameters",
    "_readers",
    "_copy_probe",
)
_T = TypeVar("_T")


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
    _kernel_spec: ClassVar[Spec | None] = None  # if the function in `fastoptim.kernels` differs
    _tree_step: TreeStep
    _engine: Engine
    _grouping: Grouping
    _hyperparameters: Hyperparameters
    _rates: Rates
    _row_moves = 0  # calls of `assign` with rows, which outdate an EarlyStopping's weights
    _step: Callable[[ArrayTree, float, bool], dict[str, Norms] | None]
    _copy_probe: copies.CopyProbe | None = None  # Only a copy has one.
    _check_before_step = False  # True after a load or a copy

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are a constructor's `locals()`, with the common keywords in "shared"."""
        params, shared, kind = arguments["params"], dict(arguments["shared"]), type(self).__name__
        groups = shared.pop("groups", None)
        own = {name: arguments[name] for name in (*self._spec.options, "weight_decay")}
        for unknown in sorted(shared.keys() - SHARED_DEFAULTS.keys()):
            hint = right_keyword(unknown, ["lr", *own, *SHARED_DEFAULTS, "groups"])
            raise TypeError(f"{kind}() got an unexpected keyword {unknown!r}; {hint}")
        values, rates = own | SHARED_DEFAULTS | shared, Rates.of(arguments["lr"])
        self._install(build(self._spec, self._kind(), params, groups, values, rates))

    def _install(self, setup: Setup) -> None:
        """One native call sets every attribute, so that Ctrl-C cannot come between two."""
        vars(self).update(
            setup.hyperparameters.values,
            _tree_step=setup.tree_step,
            _engine=setup.tree_step.engine,
            _grouping=setup.grouping,
            _hyperparameters=setup.hyperparameters,
            _rates=setup.rates,
            _step=_bound_step(setup.tree_step, setup.hyperparameters, setup.rates),
            _check_before_step=self._check_before_step,
            _readers=set(),
        )

    def _new_setup(self, params: ArrayTree, groups: Any, **options: Any) -> Setup:
        earlier = Setup(self._tree_step, self._grouping, self._hyperparameters, self._rates)
        values = self._hyperparameters.values
        return build(
            self._spec, self._kind(), params, groups, values, self._rates, earlier, **options
        )

    def _replace_setup(self, setup: Setup) -> None:
        setup.tree_step.engine.take_over(self._engine)
        self._install(setup)

    def _locked(self, action: Callable[[], _T], only_reads: bool = False) -> _T:
        """Runs `action` under the step lock. One that only reads may run inside another, so that a
        signal handler can save while the code that it interrupts is saving too."""
        thread, readers = get_ident(), self._readers
        if only_reads and thread in readers:
            return action()
        with self._engine:
            try:
                self._tree_step.catch_up()
                readers.add(thread)
                return action()
            finally:
                readers.clear()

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
        if self._check_before_step:  # Asking here saves a call.
            self._make_ready()
        return self._step(grads, grad_scale, report)

    def accumulate(self, grads: ArrayTree) -> None:
        """Adds a micro-batch to a sum, which the next `step` takes with its own `grads`, or None.

        The sum is float32, or float64 for float64 weights, and `Rows` stay sparse. A step that
        finds it not finite drops it too. Checkpoints keep it.
        """
        self._tree_step.accumulate(grads, self._hyperparameters.settings)

    @property
    def params(self) -> ArrayTree:
        """The container. Assigning another is `assign(params)`."""
        return self._tree_step.params

    @params.setter
    def params(self, params: ArrayTree) -> None:
        self.assign(params)

    def assign(self, params: ArrayTree, rows: Mapping[str, Any] | None = None) -> None:
        """Takes another container of parameters.

        An array that the optimizer knows keeps its state and count, under any name. Any other takes
        those of its name, or starts fresh if that is new. A dropped parameter frees its state. An
        array may have grown along axis 0, and its new rows start fresh.

        `rows` is for parameters whose rows have moved. With `{name: index}`, row `i` takes the
        state of the old row `index[i]`, and -1 starts it fresh. A mask of the old rows serves too.

        ```python
        points = np.arange(3.0)
        opt = fastoptim.Adam({"points": points})
        points = np.append(points[1:], [7.0, 8.0])
        opt.assign({"points": points}, rows={"points": [1, 2, -1, -1]})
        ```
        """
        self._change("params", lambda: self._new_setup(params, self.groups, rows=rows))
        self._row_moves += bool(rows)
        self._copy_probe = None

    @property
    def groups(self) -> tuple[Group, ...]:
        """The groups. Assign others to change them, and each parameter keeps its state."""
        return self._grouping.groups

    @groups.setter
    def groups(self, groups: Iterable[Group] | None) -> None:
        self._change("groups", lambda: self._new_setup(self.params, groups))

    def _change(self, what: str, new_setup: Callable[[], Setup]) -> None:
        def change() -> None:
            self._engine.refuse_while_averaged(f"assign {what}")
            uninterrupted(partial(self._replace_setup, new_setup()))

        self._locked(change)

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
        step = _bound_step(self._tree_step, self._hyperparameters, rates)
        vars(self).update(_rates=rates, _step=step)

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
        if not self._spec.to_average and all(config.ema is None for config in configs):
            raise RuntimeError("averaged() needs an optimizer built with ema=, such as ema=0.999")
        self._make_ready()
        return averaged.block(self._tree_step, self._spec, lambda: self._hyperparameters)

    def _write_weights(self, write: Callable[[list[Array], Callable[[], None]], object]) -> None:
        """`write` overwrites the weights, and then calls the built-in that restarts averages."""
        self._make_ready()
        self._locked(
            lambda: write(self._weights("restore weights"), self._tree_step.restart_averages)
        )

    def state_dict(self) -> dict[str, Any]:
        """An independent snapshot of the state by parameter name, the counts and the settings."""

        def copied() -> dict[str, Any]:
            snapshot = snapshots.taken(self)
            for entry in snapshot["state"].values():
                entry.update({k: v.copy() for k, v in entry.items() if isinstance(v, np.ndarray)})
            return snapshot

        return self._locked(copied, only_reads=True)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Checks all of a snapshot, then copies it in. It is `load` without the weights."""

        def load() -> Unmatched:
            self._engine.refuse_while_averaged("load")
            with restore.explaining("the state dict"):
                commit = snapshots.prepare_load(
                    self, state_dict, restore.from_memory, False, strict
                )
            return uninterrupted(commit)

        return self._locked(load)

    def save(self, path: files.File) -> None:
        """Writes the parameters and the state to a binary file, or atomically to exactly `path`."""

        def save() -> None:
            weights, snapshot = self._weights("save"), snapshots.taken(self)
            for entry, array in zip(snapshot["state"].values(), weights, strict=True):
                entry["weights"] = storable(array)
            with files.for_writing(path) as file:
                archive.write(file, snapshot)

        self._locked(save, only_reads=True)

    def load(self, path: files.File, strict: bool = True) -> Unmatched:
        """Restores the parameters and the state in place, from a path or a binary file.

        A damaged file raises ValueError, and changes nothing. With `strict`, so does one of a run
        with other parameters, hyperparameters or schedules. Without, this optimizer keeps its
        settings and loads what fits by name. Returns what was missing and what was left over.
        """

        def load() -> Unmatched:
            self._engine.refuse_while_averaged("load")
            with files.for_reading(path) as file:
                with restore.explaining(files.name_of(path)):
                    saved = archive.Archive(file)
                    commit = snapshots.prepare_load(
                        self, saved.snapshot, saved.verified, True, strict
                    )
                return uninterrupted(commit)

        copies.refuse_if_orphaned(self._copy_probe)
        return self._locked(load)

    @classmethod
    def _kind(cls) -> str:
        """The class's name, which a user's subclass shares."""
        return next(c.__name__ for c in cls.__mro__ if "_spec" in vars(c))

    @staticmethod
    def _spec_of(kind: Any) -> Spec | None:
        """The spec of the class with that name, if we have one."""
        return next((c._spec for c in Optimizer.__subclasses__() if c.__name__ == kind), None)

    def _weights(self, action: str) -> list[Array]:
        self._engine.refuse_while_averaged(action)
        return self._tree_step.weights()

    def _make_ready(self) -> None:
        def take_in_weights() -> None:
            self._weights("step")
            uninterrupted(lambda: [*map(old_formats.take_in_weights, self._tree_step.records)])

        if not self._check_before_step:
            return
        copies.refuse_if_orphaned(self._copy_probe)
        if any(old_formats.AWAITS_WEIGHTS in record.state for record in self._tree_step.records):
            self._locked(take_in_weights)
        self._check_before_step = False

    def __getstate__(self) -> dict[str, Any]:
        weights = self._locked(lambda: self._weights("copy or pickle it"), only_reads=True)
        arrays = dict(zip(self._tree_step.tree.names, weights, strict=True))
        return {
            "attributes": {k: v for k, v in vars(self).items() if k not in _REBUILT_IN_A_COPY},
            "params": self.params,
            "values": self._hyperparameters.values,
            "snapshot": Optimizer.state_dict(self),
            "probe": copies.CopyProbe(arrays, self._copy_probe),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"], _copy_probe=state["probe"])
        given = self._spec, self._kind(), state["params"], self.groups, state["values"], self._rates
        updated = restore.updated(state["snapshot"]["state"])
        self._install(build(*given, grouping=self._grouping, updated=updated))
        # The settings came along, and a schedule may belong to an object that is not yet restored.
        Optimizer.load_state_dict(self, state["snapshot"], strict=False)

    if TYPE_CHECKING:

        def __getattr__(self, hyperparameter: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        given = getattr(self, "_hyperparameters", None)
        if given and name in given.values:
            later = given.with_value(name, value, self._tree_step.records)
            if name == "ema":
                self._engine.refuse_while_averaged("assign ema")
            step = _bound_step(self._tree_step, later, self._rates)
            vars(self).update({name: later.values[name]}, _hyperparameters=later, _step=step)
            return
        if (
            given
            and "_spec" in vars(type(self))
            and name[:1] != "_"
            and not hasattr(type(self), name)
        ):
            # `opt.learning_rate = x` would do nothing. A user's subclass may keep what it likes.
            hint = right_keyword(name, ["lr", *given.values])
            raise AttributeError(f"{self._kind()} has no hyperparameter {name!r}; {hint}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arrays = f"<{len(self._tree_step.records)} arrays>"
        return f"{type(self).__name__}({arrays}, lr={self._rates!r}{self._hyperparameters!r})"


def _bound_step(tree_step: TreeStep, given: Hyperparameters, rates: Rates) -> Callable[..., Any]:
    return partial(tree_step.step, given.settings, rates.for_engine(), given.step_options)
