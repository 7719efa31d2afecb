"""The jobs of one step, and the changes that wait for it to succeed."""

from typing import Any

import torch
from torch import Tensor

from fastoptim._binding.gradients import Rows
from fastoptim._fastoptim import Settings, subject
from fastoptim.torch import _state
from fastoptim.torch._rule import Group, Plan, Rule
from fastoptim.torch._state import State
from fastoptim.torch._tensors import (
    FULL_PRECISION,
    as_real,
    on_shared_indices,
    why_unreadable,
    why_unwritable,
)

_PLAIN_TYPES = (torch.nn.Parameter, Tensor)

# SGD keeps no count unless it rounds. It only asks whether an update is the first.
_NOT_FIRST = 1


def name_of(groups: list[Group], key: int) -> str:
    """`key` counts parameters through all groups, as `state_dict` does."""
    for g, group in enumerate(groups):
        if key < len(group["params"]):
            names = group.get("param_names", ())
            return str(names[key]) if key < len(names) else f"param_groups[{g}][{key}]"
        key -= len(group["params"])
    raise IndexError(key)


class Batch:
    """A `hasty` batch passes on what looks usual, and relies on the engine to raise TypeError for
    the rest. Each question put to a tensor adds several percent to a step over small ones."""

    def __init__(
        self,
        rule: Rule,
        groups: list[Group],
        states: dict[Tensor, State],
        initial: float,
        hasty: bool,
    ) -> None:
        self.rule = rule
        self.groups = groups
        self.states = states
        self.initial = initial
        self.jobs: list[tuple[Any, ...]] = []
        self.weights: list[Tensor] = []
        self.new_states: list[tuple[Tensor, State]] = []
        self.gathered: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []
        first_key = 0
        for group in groups:
            self._add_group(group, first_key, hasty)
            first_key += len(group["params"])

    def name_of(self, key: int) -> str:
        return name_of(self.groups, key)

    def commit(self) -> None:
        """To be called once the engine has written the jobs."""
        for p, state in self.new_states:
            self.states[p].update(state)
        for whole, index, part in self.gathered:
            whole.data[index] = part
        torch.autograd.graph.increment_version(self.weights)

    def _add_group(self, group: Group, first_key: int, hasty: bool) -> None:
        rule, plan = self.rule, self.rule.plan(group)
        settings, running, narrow = plan.settings(group), rule.running, plan.narrow
        first, second, third = (*settings.slots, None, None, None)[:3]
        always_counted, takes_sparse = rule.count != "none" or narrow, "sparse" in rule.gradients
        usual_types = _PLAIN_TYPES if hasty and "dense" in rule.gradients else ()
        state_of, jobs, weights, bfloat16 = self.states.get, self.jobs, self.weights, torch.bfloat16
        no_state: State = {}

        for key, p in enumerate(group["params"], first_key):
            grad = p.grad
            if grad is None:
                continue
            weights.append(p)
            if (
                type(p) in usual_types
                and type(grad) is Tensor
                and not (p.is_neg() or (takes_sparse and grad.is_sparse))
            ):
                state = state_of(p, no_state)
                counted = always_counted or p.dtype is bfloat16 or "step" in state
                try:
                    count = state["step"] if counted else _NOT_FIRST
                    if type(count) is Tensor or not counted:
                        jobs.append((
                            settings, key, p, grad, count, running and state[running],
                            first and state[first], second and state[second],
                            third and state[third],
                        ))  # fmt: skip
                        continue
                except KeyError:
                    pass
            # State made in inference mode could not be used by torch outside it.
            with torch.inference_mode(False), torch.no_grad():
                self._add_any(group, plan, key, p, grad)

    def _add_any(self, group: Group, plan: Plan, key: int, p: Tensor, grad: Tensor) -> None:
        state = self.states.get(p, {})
        self._check(group, plan, key, p, grad, state)
        state = _state.with_scalars(self.rule, plan, p, state)
        settings = plan.settings(group)
        is_sgd = self.rule.count == "none"
        if is_sgd and plan.slots and state.get(plan.slots[0]) is None and group["dampening"]:
            # A buffer's first gradient is not damped, however late momentum is switched on.
            settings = self.rule.plan(group | {"dampening": 0.0}).settings(group)

        if is_sgd and plan.slots:
            grad = self._meet_momentum(plan, p, grad, state)
        _state.complete_slots(plan, p, state, self.initial)
        self._add_job(settings, key, p, grad, state)
        if self.rule.count == "int":
            state["step"] += 1
        if state:
            self.new_states.append((p, state))

    def _check(
        self, group: Group, plan: Plan, key: int, p: Tensor, grad: Tensor, state: State
    ) -> None:
        def refusal(kind: type[Exception], noun: str, problem: str) -> Exception:
            return kind(f"{subject(noun, self.name_of(key))} {problem}; nothing was updated")

        if problem := why_unwritable(p):
            raise refusal(TypeError, "parameter", problem)
        if problem := why_unreadable(grad):
            raise refusal(TypeError, "gradient", problem)
        if plan.narrow and p.is_complex():
            raise refusal(TypeError, "parameter", "is complex, so its state cannot be bfloat16")
        if state and (problem := _state.why_unfit(self.rule, plan, p, state)):
            raise refusal(ValueError, "parameter", problem)
        if grad.shape != p.shape:
            problem = f"has shape {tuple(grad.shape)} but its parameter has shape {tuple(p.shape)}"
            raise refusal(ValueError, "gradient", problem)

        # torch raises RuntimeError for these.
        if not grad.is_sparse:
            problem = None if "dense" in self.rule.gradients else "is dense (use Adam)"
        elif "sparse" not in self.rule.gradients:
            problem = "is sparse (use SparseAdam, Adagrad or SGD)"
        elif group.get("weight_decay"):
            problem = "is sparse, which weight_decay does not support"
        if problem:
            raise refusal(RuntimeError, "gradient", problem)
        # The engine checks the indices that it is given, which are those of plain rows.
        if grad.is_sparse and (grad.sparse_dim() > 1 or group.get("momentum")):
            limits = torch.tensor(grad.shape[: grad.sparse_dim()], device="cpu")[:, None]
            if ((grad._indices() < 0) | (grad._indices() >= limits)).any():
                raise refusal(IndexError, "gradient", "has an index out of range")

    def _meet_momentum(self, plan: Plan, p: Tensor, grad: Tensor, state: State) -> Tensor:
        """SGD's momentum moves every entry that it holds, so the gradient must cover them all.
        As in torch, a buffer that starts from a sparse gradient is sparse."""
        buffer = state.get(plan.slots[0])
        if grad.is_sparse:
            grad = grad.to(FULL_PRECISION[p.dtype])
            if buffer is None or (buffer.is_sparse and buffer.sparse_dim() == grad.sparse_dim()):
                grad, state[plan.slots[0]] = on_shared_indices(grad, buffer)
                return grad
        if buffer is not None:
            state[plan.slots[0]] = buffer.to_dense()
        return grad.to_dense()

    def _add_job(self, settings: Settings, key: int, p: Tensor, grad: Tensor, state: State) -> None:
        written = [p, *(state[name] if name else None for name in settings.slots)]
        gradient: Tensor | Rows
        if not grad.is_sparse:
            gradient = as_real(grad)
        elif grad.sparse_dim() == 1 and not any(t is not None and t.is_sparse for t in written):
            gradient = Rows(grad._indices()[0].numpy(), as_real(grad._values()))
        else:
            # The engine addresses rows only. Other entries are stepped in a compact copy.
            grad = grad.to(FULL_PRECISION[p.dtype]).coalesce()
            gradient = as_real(grad._values())
            written = [t if t is None else self._gather(t, grad._indices()) for t in written]
        weight, *slots = (t if t is None else as_real(t) for t in written)
        count, running = state.get("step", _NOT_FIRST), self.rule.running
        self.jobs.append(
            (settings, key, weight, gradient, count, running and state[running], *slots)
        )

    def _gather(self, whole: Tensor, indices: Tensor) -> Tensor:
        if whole.is_sparse:
            return whole._values()
        # A leading axis of length 1 lets a tensor without sparse dimensions be indexed too.
        whole, index = whole.detach()[None], (indices.new_zeros(indices.shape[1]), *indices)
        part = whole[index]
        self.gathered.append((whole, index, part))
        return part
