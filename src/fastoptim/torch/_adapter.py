"""What every replacement adds to torch's class: the step, the extra keywords, and exact loading."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastoptim._core.engine import ListAveraged, ListEngine, ListGroup
from fastoptim._core.runtime import uninterrupted
from fastoptim._core.tree import subject
from fastoptim.torch import (
    _averages,
    _fallback,
    _groups,
    _hosts,
    _loading,
    _private,
    _shards,
    _state,
    _threads,
)
from fastoptim.torch._groups import Group, State, TorchSpec
from fastoptim.torch._update import Commit, Update

Arguments = ParamSpec("Arguments")
Loss = TypeVar("Loss")


class Adapter(torch.optim.Optimizer):
    """Goes before one of torch's optimizers among a class's bases.

    The package's docstring describes the extra keywords.
    """

    _spec: ClassVar[TorchSpec]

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
        with _threads.fork_safe():
            super().__init__(params, *args, **kwargs)
            self.defaults.update(extras)
            for group in self.param_groups:
                group.update(extras | _groups.plain_extras(group))
            self._check_groups(self.param_groups)
            self._remake_initial_state()
        _private.leave_unscaling_to_grad_scaler(self)
        self._start_engine()
        if self._host:
            _hosts.check(self._host, self._spec, [*map(self._hyperparameters, self.param_groups)])

    def __init_subclass__(cls) -> None:
        """Gives each replacement the signature of torch's class, with the extra keywords."""
        if "_spec" not in vars(cls) or "__init__" in vars(cls):
            return

        def __init__(self: Adapter, *args: Any, **kwargs: Any) -> None:
            Adapter.__init__(self, *args, **kwargs)

        theirs = inspect.signature(cls.__bases__[-1].__init__)  # type: ignore[misc]
        ours = inspect.signature(Adapter.__init__).parameters.values()
        extras = [keyword for keyword in ours if keyword.kind is keyword.KEYWORD_ONLY]
        signature = theirs.replace(parameters=[*theirs.parameters.values(), *extras])
        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"skipped_steps": self.skipped_steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_engine"):
            self._start_engine()
            self.skipped_steps = vars(self).pop("skipped_steps", 0)

    def _start_engine(self) -> None:
        spec, plain_types = self._spec, (Tensor, torch.nn.Parameter)
        sparse_parts = _private.sparse_indices, _private.sparse_values
        self._engine = ListEngine(
            spec.count, spec.gradients, plain_types, _private.increment_versions, sparse_parts
        )
        self._lock = _threads.new_lock()
        self._host = _hosts.builder()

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
            extras = inherited | _groups.plain_extras(param_group)
            self._check_groups([*self.param_groups[:1], param_group | extras])
            param_group.update(extras)
        super().add_param_group(param_group)

    def _hyperparameters(self, group: Group) -> Group:
        return _groups.completed(group, self.defaults)

    def _check_groups(self, groups: list[Group]) -> None:
        groups = [self._hyperparameters(group) for group in groups]
        for group in groups:
            if _fallback.takes_all(group):
                self._check_for_torch(group)
            else:
                self._spec.configure(group).settings(_groups.rate_of(group))
        _groups.options_of(groups)

    def _their_step(self) -> Any:
        return super(Adapter, type(self)).step

    def _check_for_torch(self, group: Group) -> None:
        flag = "capturable" if group["capturable"] else "differentiable"
        _fallback.check(self._their_step(), group, f"a group has {flag}=True")

    def _remake_initial_state(self) -> None:
        """State that torch's constructor makes has the parameter's dtype, which may not be ours."""
        for group in map(self._hyperparameters, self.param_groups if self.state else ()):
            for p in (p for p in group["params"] if not _fallback.takes(group, p)):
                config = self._spec.configure(group, p.ndim)
                if p in self.state and _state.slot_dtype(config, p) is not p.dtype:
                    self.state[p] = _state.completed(self._spec, config, p, {})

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
    def _step(self) -> None:
        """One native call reads every tensor, and then writes all of the step or none."""
        with self._lock:
            originals = self.param_groups or [{"params": []}]
            groups = [self._hyperparameters(group) for group in originals]
            share = all_reduce = shard_of = None
            if self._host or _hosts.is_distributed():
                share = _hosts.Share(self._host, self._spec, groups, self.state)
                all_reduce, shard_of = share.all_reduce, share.shard_of
            name_of = partial(_groups.name_of, groups)
            commits: list[Commit] = []
            for_torch: list[Tensor] = []
            listed = self._listed(groups, originals, share, name_of, commits, for_torch)
            options = _groups.options_of(groups, all_reduce)
            with _threads.fork_safe():
                self._engine.step(listed, self.state, name_of, options, commits, shard_of)
            if for_torch:
                _fallback.step(self._their_step(), self, groups, for_torch)

    def _listed(
        self,
        groups: list[Group],
        originals: list[Group],
        share: _hosts.Share | None,
        name_of: Callable[[int], str],
        commits: list[Commit],
        for_torch: list[Tensor],
    ) -> Iterator[ListGroup]:
        """A generator, so that it runs in the engine, which tells other processes of a refusal."""
        if share:
            share.check()
        for g, group in enumerate(groups):
            params = group["params"]
            if group["capturable"] or group["differentiable"]:
                self._check_for_torch(group)
                for_torch += (p for p in params if p.grad is not None)
                yield ListGroup(params)
                continue
            config, rate = self._spec.configure(group), _groups.rate_of(group)
            for_vectors = settings = config.settings(rate)
            if self._spec.by_rank:
                for_vectors = self._spec.configure(group, 1).settings(rate)
            shared = self._group_state(group, originals[g], commits)
            general_job = partial(self._general_job, group, shared, name_of, commits, for_torch)
            if (steps := _averages.steps_of(group)) is not None:
                if _averages.has_changed(group):
                    self._averages_of([group], waiting_only=True).catch_up()
                ema = _groups.plain(group["ema"])
                commits.append(partial(originals[g].update, ema_steps=steps + 1, last_ema=ema))
            yield ListGroup(
                params,
                settings,
                config.state_dtype,
                general_job,
                steps,
                for_vectors,
                shared,
                config.takes_rows,
            )

    def _general_job(
        self,
        group: Group,
        group_state: State,
        name_of: Callable[[int], str],
        commits: list[Commit],
        for_torch: list[Tensor],
        position: int,
        p: Tensor,
        grad: Tensor,
    ) -> tuple[Any, ...] | None:
        name = partial(name_of, position)
        if not p.is_cpu:
            about = f"{subject('parameter', name())} is on device '{p.device}'"
            _fallback.check(self._their_step(), group, about)
            for_torch.append(p)
            return None
        state, group = self.state.get(p, {}), group | self._spec.fixed
        update = Update(self._spec, group, p, grad, dict(state), name, commits, group_state)
        # State made in inference mode could not be used by torch outside it.
        with torch.inference_mode(False), torch.no_grad():
            if is_sharded := _private.is_dtensor(p):
                update.keep_shards()
            update.check()
            self._prepare(update)
            job = update.job()
            if is_sharded:
                update.state = _shards.sharded_state(self._spec, p, state, update.state)
        if update.state:
            commits += partial(state.update, update.state), partial(self.state.update, {p: state})
        return job

    def _group_state(self, group: Group, original: Group, commits: list[Commit]) -> State:
        """For one step, the tensors that stand in for state that a class keeps in `original`."""
        return {}

    def _prepare(self, update: Update) -> None:
        """Lets a class change an update on the general path, such as a parameter's first."""

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the parameters hold their `ema` averages, to evaluate or save them.

        The weights come back bit for bit on leaving it, by an exception or Ctrl-C too.
        """
        return self._averages_of(self.param_groups)

    def _averages_of(self, groups: list[Group], waiting_only: bool = False) -> ListAveraged:
        def jobs() -> list[Any]:
            completed = [self._hyperparameters(group) for group in groups]
            with _threads.fork_safe():
                return _averages.jobs(self._spec, completed, self.state, waiting_only)

        return ListAveraged(self._engine, jobs, _private.drop_gathered_weights)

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
            self.param_groups[:] = groups
            self.state.clear()
            self.state.update(states)
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})

        with self._lock:
            groups, ids = _loading.matched(state_dict["param_groups"], self.param_groups)
            _loading.check_options(self._spec, groups, self.defaults, type(self).__name__)
            self._check_groups(groups)
            completed = [self._hyperparameters(group) for group in groups]
            with _threads.fork_safe(), torch.inference_mode(False), torch.no_grad():
                states = _loading.copied_states(self._spec, completed, ids, state_dict["state"])
            uninterrupted(install)
        for post_hook in _private.load_post_hooks(self):
            post_hook(self)
