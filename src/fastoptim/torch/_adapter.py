"""What every replacement adds to torch's class: the step, the extra keywords, and exact loading."""

import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fastoptim import _checks
from fastoptim._fastoptim import ListEngine, subject
from fastoptim.torch import _state
from fastoptim.torch._batch import Batch, name_of
from fastoptim.torch._rule import STEP_KEYWORDS, Group, Rule, policy_of, refuse_unsupported_modes

Arguments = ParamSpec("Arguments")
Loss = TypeVar("Loss")

_EXTRA_KEYWORDS = (*STEP_KEYWORDS, "state_dtype")


class Adapter(torch.optim.Optimizer):
    """Goes before one of torch's optimizers among a class's bases.

    The extra keywords live in the parameter groups, like torch's own, so they are saved with them.

    Args:
        clip_norm: Scales all gradients by `min(1, clip_norm/norm)` within the step. The `.grad`
            tensors are not changed.
        nonfinite: What a NaN or infinite gradient does. `"propagate"` is torch's behaviour,
            `"skip"` drops the whole step, and `"raise"` spares the elements concerned and then
            raises `FloatingPointError`.
        state_dtype: `torch.bfloat16` or `"bfloat16"` halves the state. It may differ by group.
        seed: Fixes the stochastic rounding of bfloat16 weights and state.

    Attributes:
        skipped_steps: The number of steps that `nonfinite="skip"` has dropped.
    """

    _rule: ClassVar[Rule]
    skipped_steps: int = 0

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        clip_norm: float | None = None,
        nonfinite: Literal["propagate", "skip", "raise"] = "propagate",
        state_dtype: torch.dtype | Literal["bfloat16"] | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, *args, **kwargs)
        self.defaults.update(
            clip_norm=clip_norm, nonfinite=nonfinite, state_dtype=state_dtype, seed=seed
        )
        _make_extras_plain(self.defaults)
        for group in self.param_groups:
            self._admit(group, self.defaults)
        policy_of(self.param_groups)
        # With fused=True, torch's class tells GradScaler that it unscales and skips by itself.
        self._step_supports_amp_scaling = False
        self._start_engine()

    def __init_subclass__(cls) -> None:
        """Gives each replacement the signature of torch's class, with the extra keywords."""
        if "_rule" not in vars(cls) or "__init__" in vars(cls):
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
        if "_engine" not in vars(self):
            self._start_engine()

    def _start_engine(self) -> None:
        self._engine = ListEngine(tensors=True)
        self._turn = threading.RLock()
        self._state_dtypes: list[Any] = []  # of the groups, when the state was last looked over

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping, with `clip_norm` or `nonfinite="skip"`."""
        return self._engine.grad_norm

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch. A group that is refused is not added."""
        if "clip_norm" not in self.defaults:  # torch's constructor is still running
            return super().add_param_group(param_group)
        if isinstance(param_group, dict) and self.param_groups:
            for keyword in STEP_KEYWORDS:
                param_group.setdefault(keyword, self.param_groups[0][keyword])
        super().add_param_group(param_group)
        try:
            self._admit(param_group, self.defaults)
            policy_of(self.param_groups)
        except Exception:
            self.param_groups.pop()
            raise

    def _admit(self, group: Group, extras: Group) -> None:
        for keyword in _EXTRA_KEYWORDS:
            group.setdefault(keyword, extras[keyword])
        _make_extras_plain(group)
        refuse_unsupported_modes(group)
        self._rule.plan(group).settings(group)

    @staticmethod
    def profile_hook_step(func: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
        """torch's wrapper runs the hooks and labels the step for the profiler. It takes as long as
        updating a layer, so it is passed over while there is neither."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Adapter, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            run: Callable[..., Any] = observed if is_observed else func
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
        self._update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        with self._turn:
            state_dtypes = []
            for group in self.param_groups:
                refuse_unsupported_modes(group)
                state_dtypes.append(group["state_dtype"])
            if state_dtypes == self._state_dtypes:
                try:
                    return self._run(hasty=True)
                except TypeError:
                    pass  # Nothing was written. A closer look mends or explains it.
            self._run(hasty=False)
            self._state_dtypes = state_dtypes

    def _run(self, hasty: bool) -> None:
        groups = self.param_groups
        policy = policy_of(groups or [self.defaults])
        initial = self.defaults.get("initial_accumulator_value", 0.0)
        batch = Batch(self._rule, groups, self.state, initial, hasty)
        try:
            self._engine.step(batch.jobs, batch.name_of, policy)
            self.skipped_steps += not self._engine.wrote
        finally:
            if self._engine.wrote:
                batch.commit()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict of this class or torch's, as a copy and without loss of precision.

        Extra keywords that the dict lacks keep their values. A dict that does not fit changes
        nothing.
        """
        old_state, old_groups = self.state, self.param_groups
        saved: dict[str, Any] = {}

        # torch's own method runs between these two, and the user's hooks run outside them.
        def withhold_state(_: torch.optim.Optimizer, final: dict[str, Any]) -> dict[str, Any]:
            saved.update(final)
            return {**final, "state": {}}

        def install_state(_: torch.optim.Optimizer) -> None:
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self.state = self._loaded_state(saved, old_groups)
            except BaseException:
                self.state, self.param_groups = old_state, old_groups
                raise

        with (
            self._turn,
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_state(
        self, saved: dict[str, Any], old_groups: list[Group]
    ) -> defaultdict[Tensor, Any]:
        states: defaultdict[Tensor, Any] = defaultdict(dict)
        unclaimed = dict(saved["state"])
        position = 0
        for group, old, ids in zip(
            self.param_groups, old_groups, saved["param_groups"], strict=True
        ):
            for keyword in _EXTRA_KEYWORDS:
                group.setdefault(keyword, old[keyword])
            if missing := [k for k in ("lr", *self._rule.keywords) if k not in group]:
                raise ValueError(
                    f"the state dict's groups have no {missing[0]!r}, so it is not that of "
                    f"{type(self).__name__}; nothing was loaded"
                )
            plan = self._rule.plan(group)
            for p, saved_id in zip(group["params"], ids["params"], strict=True):
                if state := unclaimed.pop(saved_id, None):
                    if problem := _state.why_unfit(self._rule, plan, p, state):
                        name = subject("parameter", name_of(self.param_groups, position))
                        raise ValueError(f"{name} {problem}; nothing was loaded")
                    states[p] = _state.loaded(self._rule, plan, p, state)
                position += 1
        policy_of(self.param_groups)
        states.update(unclaimed)  # torch keeps entries that belong to no parameter
        return states


def _make_extras_plain(group: Group) -> None:
    """Python's own types are the ones that `torch.load(weights_only=True)` and JSON take."""
    group["clip_norm"] = _checks.bound("clip_norm", group["clip_norm"])
    group["seed"] = _checks.integer("seed", group["seed"], 0)
    group["state_dtype"] = _checks.state_dtype(group["state_dtype"])
