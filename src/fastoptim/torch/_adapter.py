"""What every replacement adds to torch's class: the step, the extra keywords, and exact loading."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Set
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastoptim._core.engine import Engine
from fastoptim._core.records import AVERAGE_KEY
from fastoptim._core.runtime import uninterrupted
from fastoptim.torch import (
    _averages,
    _batch_norm,
    _fallback,
    _groups,
    _loading,
    _narrow,
    _private,
    _records,
    _swapping,
    _threads,
)
from fastoptim.torch._groups import Group, State, TorchSpec
from fastoptim.torch._setup import Commit, Setup
from fastoptim.torch._tensors import READER
from fastoptim.torch.distributed import hosts

Arguments = ParamSpec("Arguments")
Loss = TypeVar("Loss")

# Without any of these keys in its group, a parameter's state is saved as it is.
_SAVED_DIFFERENTLY = {"state_dtype", "ema", *_averages.PROGRESS_KEYS}


class Adapter(torch.optim.Optimizer):
    """Goes before one of torch's optimizers among a class's bases.

    The package's docstring describes the extra keywords.
    """

    _spec: ClassVar[TorchSpec]
    _replaced: ClassVar[Any]  # torch's class, or None for a rule that torch lacks
    _unknown_options: ClassVar[Group]
    # The keys under which a run's progress is kept in its groups.
    _progress_keys: ClassVar[tuple[str, ...]] = _averages.PROGRESS_KEYS

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        ema: float | None = None,
        nonfinite: Literal["propagate", "skip", "raise"] = "propagate",
        state_dtype: torch.dtype | Literal["bfloat16", "int8"] | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        extras = _groups.given_extras(
            {
                "clip_norm": clip_norm,
                "clip_value": clip_value,
                "ema": ema,
                "nonfinite": nonfinite,
                "state_dtype": state_dtype,
                "seed": seed,
            }
        )
        rule_extras = {
            name: value
            for name, default in self._spec.rule_extras.items()
            if (value := _groups.as_python(kwargs.pop(name, default))) != default
        }
        # Some libraries build a new optimizer with an old one's group as the keywords.
        kwargs = {key: value for key, value in kwargs.items() if key not in self._progress_keys}
        with _threads.fork_safe():
            self._construct(params, rule_extras, args, kwargs)
            self.defaults.update(extras)
            for group in self.param_groups:
                group.update(extras | _groups.checked_extras(group))
            self._check_groups(self.param_groups)
            self._make_initial_state()
        _private.leave_unscaling_to_grad_scaler(self)
        self._start_engine()
        if self._host:
            hosts.check(self._host, self._spec, [*map(self._hyperparameters, self.param_groups)])

    def _construct(self, params: ParamsT, rule_extras: Group, args: Any, kwargs: Any) -> None:
        """Runs torch's constructor. If we add keywords to its rule, it does not see the parameters
        of the groups that `_is_hidden` picks."""
        if not self._spec.rule_extras:
            super().__init__(params, *args, **kwargs)
            return
        torch.optim.Optimizer.__init__(self, params, rule_extras)
        groups = self.param_groups
        members = [group["params"] for group in groups]
        for group in groups:
            if self._is_hidden(group):
                group["params"] = []
        super().__init__(groups, *args, **kwargs)
        self.defaults.update(rule_extras)
        for group, tensors in zip(groups, members, strict=True):
            group["params"] = tensors

    def _is_hidden(self, group: Group) -> bool:
        """torch would refuse the convolutions in a group with Muon's `matrix_axes`."""
        return any(group.get(name, x) != x for name, x in self._spec.rule_extras.items())

    def __init_subclass__(cls) -> None:
        """Gives each replacement the signature of torch's class, with the extra keywords."""
        if "_spec" not in vars(cls):
            return
        cls._replaced = next((k for k in cls.__mro__ if k in _fallback.TORCH_CLASSES), None)
        cls._unknown_options = _fallback.unknown_options(cls._replaced, cls._spec)

        def __init__(self: Adapter, *args: Any, **kwargs: Any) -> None:
            Adapter.__init__(self, *args, **kwargs)

        theirs = inspect.signature(cls.__bases__[-1].__init__)  # type: ignore[misc]
        ours = inspect.signature(Adapter.__init__).parameters.values()
        extras = [keyword for keyword in ours if keyword.kind is keyword.KEYWORD_ONLY]
        for name, default in cls._spec.rule_extras.items():
            extras.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        # A later torch may give one of our names to a keyword of its own.
        extras = [keyword for keyword in extras if keyword.name not in theirs.parameters]
        signature = theirs.replace(parameters=[*theirs.parameters.values(), *extras])
        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        self._engine.refuse_while_averaged("copy or pickle it")
        return super().__getstate__() | {"skipped_steps": self.skipped_steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_engine"):
            self._start_engine()
            self.skipped_steps = vars(self).pop("skipped_steps", 0)

    def _start_engine(self) -> None:
        self._engine = Engine(READER)
        self._lock = _threads.new_lock()  # where threads queue for the engine, as torch lets them
        self._host = hosts.building_host()
        self.register_state_dict_post_hook(Adapter._put_in_saved_form)  # type: ignore[arg-type]

    # Lightning's wrappers inherit from our class, and forward only the attributes that it lacks.
    # So whatever changes lives in the engine, or is changed in place.
    @property
    def skipped_steps(self) -> int:
        """The number of steps that `nonfinite="skip"` has dropped."""
        return self._engine.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._engine.skipped_steps = count

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping, with `clip_norm` or `nonfinite="skip"`."""
        return self._engine.grad_norm

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch. A group that is refused is not added."""
        if hasattr(self, "_engine") and isinstance(param_group, dict):  # not in torch's constructor
            first = self.param_groups[0] if self.param_groups else {}
            inherited = {name: first[name] for name in _groups.STEP_EXTRAS if name in first}
            extras = inherited | _groups.checked_extras(param_group)
            self._check_groups([*self.param_groups[:1], param_group | extras])
            param_group.update(extras)
        super().add_param_group(param_group)

    def _hyperparameters(self, group: Group) -> Group:
        return _groups.with_defaults(group, self.defaults)

    def _check_groups(self, groups: list[Group]) -> None:
        groups = [self._hyperparameters(group) for group in groups]
        for group in groups:
            if _fallback.config_of(self, group):
                _groups.rate_of(group)
        _groups.options_of(groups)

    def _their_step(self) -> Any:
        return super(Adapter, type(self)).step

    def _make_initial_state(self) -> None:
        """For a class that has state before its first step."""

    @staticmethod
    def profile_hook_step(func: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
        """torch's wrapper runs the hooks and labels the step for the profiler. It takes as long as
        updating a layer, so it is skipped unless there is a hook or a profiler."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Adapter, *args: Any, **kwargs: Any) -> Any:
            run: Callable[..., Any] = observed if _private.is_step_observed(self) else func
            return run(self, *args, **kwargs)

        return cast("Callable[Arguments, Loss]", step)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates every parameter that has a gradient, after calling `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, tied: Set[int] = frozenset()) -> None:
        """Reads a record for each parameter, and has the engine write all of the step or none.

        `tied` has the ids of the parameters that a first attempt found to share memory.
        """
        engine, share = self._engine, None
        with self._lock, _threads.fork_safe():
            groups = [*map(self._hyperparameters, self.param_groups or [{"params": []}])]
            if self._host or hosts.is_distributed():
                from fastoptim.torch.distributed.share import Share

                share = Share(self, groups)
            all_reduce = share.all_reduce if share else None
            options = _groups.options_of(groups, all_reduce)
            listing, reductions = _records.RecordList(self, groups), engine.reductions
            records, commits, name_of = listing.records, listing.commits, listing.name_of
            try:
                listing.read_gradients(share)
                for record in (r for r in records if id(r.weight) in tied) if tied else ():
                    listing.hand_to_torch(record, "shares memory with another parameter")
                if rejected := engine.step(records, options, commits, name_of, may_repair=True):
                    for i in rejected:
                        listing.set_up_for_step(records[i])
                    engine.step(records, options, commits, name_of)
            except Exception as error:
                engine.share_failure(options, reductions)
                may_be_tied = type(error) is ValueError and not (tied or all_reduce)
                if not (may_be_tied and (tied := _fallback.tied(self, groups))):
                    raise
                self._step(tied)
                return
            if share:
                share.step_gathered()
        if listing.for_torch:
            with self._lock:
                _fallback.step(self, groups, listing.for_torch)

    def _group_states(self, groups: list[Group], commits: list[Commit]) -> list[State] | None:
        """For one step, the tensors that stand in for state that a class keeps in its groups."""
        return None

    def _prepare(self, setup: Setup) -> None:
        """Lets a class change a record that is being set up, such as a parameter's first."""

    def averaged(
        self, model: torch.nn.Module | None = None, batches: Iterable[Any] | None = None
    ) -> AbstractContextManager[None]:
        """A block in which the parameters hold their averages, to evaluate or save them.

        The weights come back bit for bit on leaving it, by an exception or Ctrl-C too.

        BatchNorm's running statistics are those of the training weights, and do not suit the
        average. So pass the `model` and some `batches` of training inputs. In the block the model
        is then in evaluation mode, with statistics measured at the average. Its own statistics and
        modes come back afterwards.
        """
        if model is None and batches is None:
            return self._averaged_weights()
        if not isinstance(model, torch.nn.Module) or batches is None:
            raise TypeError("averaged() takes no arguments, or a model and batches of its inputs")
        return _batch_norm.remeasured(self._averaged_weights(), model, batches)

    def _averaged_weights(self) -> AbstractContextManager[None]:
        return _swapping.swapped(self)

    def state_dict(self) -> dict[str, Any]:
        """The state dict, as in torch. It is refused inside `averaged()`, where the model's own
        state dict holds the averages, and a run could not resume from the two."""
        self._engine.refuse_while_averaged("take a state dict")
        return super().state_dict()

    def _put_in_saved_form(self, state_dict: dict[str, Any]) -> None:
        saved, is_usual = state_dict["state"], _SAVED_DIFFERENTLY.isdisjoint
        for group, packed in zip(self.param_groups, state_dict["param_groups"], strict=True):
            if self._spec.averages or not (is_usual(group) and is_usual(self.defaults)):
                with _threads.fork_safe():
                    for p, i in zip(group["params"], packed["params"], strict=True):
                        if saved.get(i):
                            saved[i] = self._saved_state(group, p, saved[i])

    def _saved_state(self, group: Group, p: Tensor, state: State) -> State:
        if _narrow.Int8State in map(type, state.values()):
            state = {k: v.saved() if type(v) is _narrow.Int8State else v for k, v in state.items()}
        return _averages.saved(p, state, group) if AVERAGE_KEY in state else state

    def _after_load(self, p: Tensor, saved: State, state: State) -> None:
        """Lets a class add to the copy of a parameter's state that it is about to load."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict of this class or torch's, as a copy and without loss of precision.

        Parameters match by name if both sides have names. Extra keywords that the dict was saved
        without keep their values. A dict that does not fit changes nothing.
        """
        state_dict = state_dict.copy()
        for pre_hook in _private.load_pre_hooks(self):
            state_dict = pre_hook(self, state_dict) or state_dict

        def install() -> None:
            # No signal handler can run between built-in functions that `map` calls.
            set_groups = functools.partial(operator.setitem, self.param_groups, slice(None), groups)
            set_states = functools.partial(self.state.update, states)
            list(map(operator.call, (set_groups, self.state.clear, set_states)))  # type: ignore[arg-type]
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})

        with self._lock:
            self._engine.refuse_while_averaged("load")
            groups, ids = _loading.matched(state_dict["param_groups"], self.param_groups)
            own_keys = set(self.defaults).union(*self.param_groups)
            saved, name = state_dict["state"], type(self).__name__
            _loading.check_rule(self._spec, groups, saved, own_keys, name, bool(self._replaced))
            self._check_groups(groups)
            whole = [self._hyperparameters(group) for group in groups]
            with _threads.fork_safe(), torch.inference_mode(False), torch.no_grad():
                states = _loading.copied_states(self, whole, ids, saved)
            try:
                install()
            except BaseException:  # Ctrl-C may have cut `__setstate__` short.
                uninterrupted(install)
                raise
        for post_hook in _private.load_post_hooks(self):
            post_hook(self)
