"""What all optimizer classes share."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fastoptim import _checkpoint, _checks
from fastoptim._fastoptim import Settings, TreeEngine
from fastoptim._types import Array, ArrayTree, Rate
from fastoptim.optimizers.groups import assign_groups
from fastoptim.optimizers.rates import Rates
from fastoptim.optimizers.spec import GROUP_DEFAULTS, STEP_DEFAULTS, Spec, step_options
from fastoptim.optimizers.state import MAX_COUNT, State, StateLayout, require_same_keys

_NOT_PICKLED = ("_engine", "_state", "_settings", "_layouts", "_policy", "_engine_rates")


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {what}: {error}; nothing was changed") from error


def _frozen(value: Any) -> Any:
    """A copy of a list or array, so that the attribute goes on showing what the steps use."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, list | Iterator) else value


class Optimizer:
    """The base of the optimizers. It holds the container of parameters, and updates its arrays.

    Every optimizer takes these keywords. The first five apply in this order, after `grad_scale`:

    - `clip_norm=None` scales all gradients by `min(1, clip_norm / norm)`.
    - `clip_value=None` clamps each element to `[-clip_value, clip_value]`.
    - `maximize=False` ascends if true.
    - `weight_decay` adds `weight_decay * p` to the gradient, unless the class decouples it.
    - `ema=None` keeps a bias-corrected average of the updated weights; see `averaged`.
    - `groups=None` lists `Group`s that override hyperparameters.
    - `nonfinite="raise"` leaves elements with a NaN or infinite gradient as they are, updates the
      others, and raises FloatingPointError; with `clip_norm` it writes nothing. `"skip"` drops the
      whole step, and `"propagate"` does plain IEEE arithmetic.
    - `state_dtype="bfloat16"` narrows the state, with stochastic rounding that `seed=0` fixes.

    Each hyperparameter is also an attribute, and may be assigned between steps unless that would
    change which state is kept. A group's override stays in force.
    """

    _spec: ClassVar[Spec]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are the `locals()` of a class's constructor."""
        params, lr, shared = arguments["params"], arguments["lr"], arguments["shared"]
        own = {name: arguments[name] for name in (*self._spec.options, "weight_decay")}
        defaults = own | GROUP_DEFAULTS | STEP_DEFAULTS
        given = dict(shared)
        groups = given.pop("groups", None)
        if unknown := given.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword {min(unknown)!r}")
        self._params = params
        self._hyperparameters = {k: _frozen(v) for k, v in (defaults | given).items()}
        self._engine = TreeEngine(params)
        leaves = self._engine.parameters(params)
        if not leaves:
            raise ValueError("params holds no array")
        if any(a is not b for a, b in zip(leaves, self._engine.parameters(params), strict=True)):
            raise TypeError(
                "params makes a new array at each look-up, so updates would be lost; "
                "copy it with dict(params)"
            )
        self._overrides, self._membership = assign_groups(groups, self._engine.tree.names, leaves)
        for key in {key for overrides in self._overrides for key in overrides}:
            if key in STEP_DEFAULTS:
                raise ValueError(f"{key} applies to a whole step, so a group cannot override it")
            if key not in defaults and key not in ("lr", "lr_scale"):
                raise TypeError(f"a group sets {key!r}, which {type(self).__name__} does not take")
        self._rates = Rates.of(lr, self._overrides)
        self._start(leaves)
        for name, value in self._hyperparameters.items():
            super().__setattr__(name, value)

    def _start(self, leaves: list[Array]) -> None:
        groups = [self._membership[name] for name in self._engine.tree.names]
        self._settings, self._layouts = self._configured(self._hyperparameters)
        self._policy = step_options(self._hyperparameters)
        self._engine_rates = self._rates.for_engine()
        self._state = State(self._engine, leaves, groups, self._layouts)

    def _configured(self, values: dict[str, Any]) -> tuple[tuple[Settings, ...], list[Any]]:
        configs = [
            self._spec.configure(
                values | {k: v for k, v in overrides.items() if k not in ("lr", "lr_scale")},
            )
            for overrides in self._overrides
        ]
        return tuple(c.settings(0.0) for c in configs), [StateLayout.of(c) for c in configs]

    def step(self, grads: ArrayTree, grad_scale: float = 1.0) -> None:
        """Updates the parameters in place.

        `grads` has the structure of the parameters. A leaf is an array of any real dtype and
        layout, `Rows`, or None to skip that parameter. `grad_scale` multiplies the gradients,
        which are never written. Bad input is refused before anything is written.
        """
        self._engine.step(
            self._params, grads, grad_scale, self._settings, self._engine_rates, self._policy
        )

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
        """The number of completed steps."""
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

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the averaged weights in the parameters for a `with` block, then the weights back."""
        betas = [(self._hyperparameters | overrides)["ema"] for overrides in self._overrides]
        if all(beta is None for beta in betas):
            raise RuntimeError("averaged() needs an optimizer built with ema=, such as ema=0.999")
        with self._engine:
            weights = self._weights("use averaged() again")
            kept = [
                (i, array, np.array(array), float(beta))
                for i, (name, array) in enumerate(weights.items())
                if (beta := betas[self._membership[name]]) is not None
            ]
            self._engine.paused = True
        try:
            for i, array, _, beta in kept:
                self._state.write_average(i, array, beta)
            yield
        finally:
            try:
                for _, array, original, _ in kept:
                    array.flags.writeable = True  # It was on entry, and the weights must return.
                    array[...] = original.reshape(array.shape)
            finally:
                self._engine.paused = False

    def state_dict(self) -> dict[str, Any]:
        """An independent snapshot of the state by parameter name, the counts and a numeric `lr`."""
        with self._engine:
            snapshot = self._live_snapshot()
            for entry in snapshot["state"].values():
                entry.update({k: v.copy() for k, v in entry.items() if isinstance(v, np.ndarray)})
        return snapshot

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Checks all of a snapshot, then copies it in. Raises ValueError if it does not fit."""
        with self._engine:
            self._refuse_while_averaged("load")
            with _loading("the state dict"):
                restore = self._restorer(state_dict)
            restore()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the parameters and the state to exactly `path`, atomically, without pickle."""
        with self._engine:
            _checkpoint.save(path, self._live_snapshot(), self._weights("save"))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restores the parameters and the state in place.

        Build the optimizer with the hyperparameters and schedule of the saved run. A file that is
        damaged or does not fit raises ValueError, and changes nothing.
        """
        with self._engine:
            weights = self._weights("load")
            with _loading(repr(os.fspath(path))):
                snapshot, saved = _checkpoint.load(path, self._kind(), self._state, weights)
                restore = self._restorer(snapshot)
            for name, array in weights.items():
                _checkpoint.storable(array)[...] = saved[name]
            restore()

    @classmethod
    def _kind(cls) -> str:
        """The class's name, which a user's subclass shares."""
        return next(c.__name__ for c in cls.__mro__ if "_spec" in vars(c))

    def _refuse_while_averaged(self, action: str) -> None:
        if self._engine.paused:
            raise RuntimeError(f"cannot {action} inside `with opt.averaged():`")

    def _weights(self, action: str) -> dict[str, Array]:
        self._refuse_while_averaged(action)
        leaves = self._engine.parameters(self._params)
        return dict(zip(self._engine.tree.names, leaves, strict=True))

    def _summary(self) -> dict[str, Any]:
        counts = {"step_count": self.step_count, "skipped_steps": self.skipped_steps}
        return {"optimizer": self._kind(), **counts, **self._rates.saved()}

    def _live_snapshot(self) -> dict[str, Any]:
        return self._summary() | {"state": self._state.live()}

    def _restorer(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Checks a snapshot, and returns the function that copies it in."""
        require_same_keys({"lr_scale": 1, "lr_scale_anchor": 1, **saved}, self._summary() | {"state": None}, "entry", "it")
        _checkpoint.require_same_optimizer(saved["optimizer"], self._kind())
        counts = [
            _checks.integer(k, saved[k], 0, MAX_COUNT) for k in ("step_count", "skipped_steps")
        ]
        rates = self._rates.restored(saved)
        entries = self._state.checked(saved["state"])

        def restore() -> None:
            self._set_rates(rates)
            self._state.restore(entries)
            self._engine.step_count, self._engine.skipped_steps = counts

        return restore

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with self._engine:
            self._weights("copy or pickle the optimizer")
        return {k: v for k, v in vars(self).items() if k not in _NOT_PICKLED}, self.state_dict()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        self._engine = TreeEngine(self._params)
        self._start(self._engine.parameters(self._params))
        self.load_state_dict(state[1])

    if TYPE_CHECKING:

        def __getattr__(self, hyperparameter: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_hyperparameters", ()):
            value = _frozen(value)
            self._set_hyperparameter(name, value)
        elif "_spec" in vars(type(self)) and name[:1] != "_" and not hasattr(type(self), name):
            # `opt.learning_rate = x` would do nothing. A user's subclass may keep what it likes.
            known = ", ".join(["lr", *self._hyperparameters])
            raise AttributeError(f"{self._kind()} has no hyperparameter {name!r}; it has {known}")
        super().__setattr__(name, value)

    def _set_hyperparameter(self, name: str, value: Any) -> None:
        values = self._hyperparameters | {name: value}
        settings, layouts = self._configured(values)
        policy = step_options(values)
        if layouts != self._layouts:
            raise ValueError(
                f"setting {name} to {value!r} would change the state that is kept; "
                "build a new optimizer with it"
            )
        self._hyperparameters, self._settings, self._policy = values, settings, policy

    def __repr__(self) -> str:
        usual = GROUP_DEFAULTS | STEP_DEFAULTS
        shown = {k: v for k, v in self._hyperparameters.items() if k not in usual or v != usual[k]}
        values = "".join(f", {key}={value!r}" for key, value in shown.items())
        return (
            f"{type(self).__name__}(<{len(self._membership)} arrays>, lr={self._rates!r}{values})"
        )
