"""The general path: one parameter's update, whatever its tensors are.

The engine binds a plain parameter, with its gradient and state, by itself. Any other comes here,
to be converted, or refused by name. A new kind of gradient is a case in `_operands`, and a new kind
of tensor that wraps plain memory is a case in `as_plain`. A DTensor is stepped as its shard.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor

from fastoptim._core.tree import subject
from fastoptim._gradients import Rows, Sum
from fastoptim.torch import _averages, _shards, _state
from fastoptim.torch._groups import Group, GroupConfig, State, TorchSpec, rate_of
from fastoptim.torch._private import (
    is_dtensor,
    is_zero_tensor,
    local_of,
    sharding_of,
    sparse_indices,
    sparse_values,
)
from fastoptim.torch._tensors import FULL_PRECISION, as_plain, why_unreadable, why_unwritable

# Finishes a step once the engine has written. It must run no Python code: see `ListEngine.step`.
Commit = Callable[[], object]


@dataclass
class Update:
    """Its group and state are copies, and nothing else changes until its commits run."""

    spec: TorchSpec
    group: Group
    p: Tensor
    grad: Tensor
    state: State
    name: Callable[[], str]
    commits: list[Commit] = field(default_factory=list)
    group_state: State = field(default_factory=dict)

    def refusal(self, kind: type[Exception], noun: str, problem: str) -> Exception:
        return kind(f"{subject(noun, self.name())} {problem}; nothing was updated")

    def keep_shards(self) -> None:
        """Replaces a DTensor parameter, its gradient and its state by this process's shards."""
        mesh, placements = sharding_of(self.p)
        if not is_dtensor(self.grad) or sharding_of(self.grad)[0] != mesh:
            raise self.refusal(TypeError, "gradient", "is not a DTensor on its parameter's mesh")
        if any(placement.is_partial() for placement in placements):
            raise self.refusal(TypeError, "parameter", "is a DTensor with a Partial placement")
        if self._config().state_dtype == "int8":
            raise self.refusal(
                TypeError, "parameter", "is a DTensor, so its state cannot be int8 (use bfloat16)"
            )
        if problem := _shards.why_missharded(self.spec, self.p, self.state):
            raise self.refusal(ValueError, "parameter", problem)
        if not _shards.is_sharded_as(self.p, self.grad):  # such as tensor parallelism's Partial
            self.grad = self.grad.redistribute(mesh, placements)  # type: ignore[attr-defined]
        self.p, self.grad = local_of(self.p), local_of(self.grad)
        self.state = _shards.local_state(self.state)

    def why_not_compact(self) -> str | None:
        """What rules out stepping a sparse gradient's entries in a compact copy."""
        if self._config().state_dtype == "int8":
            return "which int8 state needs (use bfloat16 state)"
        return None if self.group["ema"] is None else "which ema needs (use a dense gradient)"

    def check(self) -> None:
        p, grad = self.p, self.grad
        if problem := why_unwritable(p):
            raise self.refusal(TypeError, "parameter", problem)
        if not hasattr(type(grad), "for_step") and (problem := why_unreadable(grad)):
            raise self.refusal(TypeError, "gradient", problem)
        if self.group["state_dtype"] and p.is_complex():
            raise self.refusal(
                TypeError, "parameter", "is complex, so its state cannot be bfloat16 or int8"
            )
        if p.is_complex() and not self.spec.takes_complex:
            raise self.refusal(TypeError, "parameter", "is complex, which this rule does not take")
        config = self._config()
        if self.state and (problem := _state.why_unfit(self.spec, config, p, self.state)):
            raise self.refusal(ValueError, "parameter", problem)
        if grad.shape != p.shape:
            problem = f"has shape {tuple(grad.shape)} but its parameter has shape {tuple(p.shape)}"
            raise self.refusal(ValueError, "gradient", problem)

        # torch raises RuntimeError for these.
        if not grad.is_sparse:
            problem = None if "dense" in self.spec.gradients else "is dense (use Adam)"
        elif "sparse" not in self.spec.gradients:
            problem = "is sparse (use SparseAdam, Adagrad or SGD)"
        elif self.group["weight_decay"]:
            problem = "is sparse, which weight_decay does not support"
        if problem:
            raise self.refusal(RuntimeError, "gradient", problem)

    def check_indices(self) -> None:
        """Call this before torch's operations use them. The engine checks those of rows."""
        indices = sparse_indices(self.grad)
        limits = torch.tensor(self.grad.shape[: len(indices)], device="cpu")[:, None]
        if ((indices < 0) | (indices >= limits)).any():
            raise self.refusal(IndexError, "gradient", "has an index out of range")

    def job(self) -> tuple[Any, ...]:
        """Completes the state, and returns the engine's job."""
        config = self._config()
        state = _state.completed(self.spec, config, self.p, self.state)
        if problem := _state.why_irreplaceable(self.state, state):
            raise self.refusal(TypeError, "parameter", problem)
        self.state, count = state, self.group_state.get("step", state.get("step"))
        if type(count) is int:  # The engine advances a tensor.
            state["step"] += 1

        elementwise = [s.name for s in config.slots if s and s.extent == "element"]
        gradient, (weight, *arrays) = self._operands([self.p, *map(state.get, elementwise)])
        operands = state | self.group_state
        operands.update(zip(elementwise, map(as_plain, arrays), strict=True))
        slots = (slot and operands[slot.name] for slot in config.slots)
        settings = config.settings(rate_of(self.group))
        average = None
        if self.group["ema"] is not None:
            average = _averages.operands(self.p, state, by_rows=isinstance(gradient, Rows))
        return settings, as_plain(weight), gradient, count, average, *slots

    def _config(self) -> GroupConfig:
        return self.spec.configure(self.group, self.p.ndim)

    def _operands(self, written: list[Any]) -> tuple[Tensor | Rows | Sum, list[Tensor]]:
        """The gradient as the engine reads it, and the tensors that it writes for that one."""
        grad = self.grad
        if hasattr(type(grad), "for_step"):
            grad = grad.for_step()  # type: ignore[attr-defined]
            if not isinstance(grad, Tensor):
                return grad, written
        if is_zero_tensor(grad):
            return as_plain(torch.zeros(grad.shape, dtype=grad.dtype, device="cpu")), written
        if not grad.is_sparse:
            return as_plain(_resolved(grad)), written
        if grad.sparse_dim() == 1 and not any(tensor.is_sparse for tensor in written):
            values = as_plain(_resolved(sparse_values(grad)))
            return Rows(sparse_indices(grad)[0].numpy(), values, copy=False), written
        # The engine addresses rows only. Other entries are stepped in a compact copy.
        if reason := self.why_not_compact():
            raise self.refusal(RuntimeError, "gradient", f"is not sparse by rows, {reason}")
        self.check_indices()
        grad = grad.to(FULL_PRECISION[self.p.dtype]).coalesce()
        return as_plain(_resolved(grad.values())), [
            self._gather(t, grad.indices()) for t in written
        ]

    def _gather(self, whole: Tensor, indices: Tensor) -> Tensor:
        if whole.is_sparse:
            return sparse_values(whole)
        # A leading axis of length 1 lets a tensor without sparse dimensions be indexed too.
        whole, index = whole.data[None], (indices.new_zeros(indices.shape[1]), *indices)
        part = whole[index]
        self.commits.append(partial(setitem, whole, index, part))
        return part


def _resolved(grad: Tensor) -> Tensor:
    """torch negates and conjugates lazily, which the engine would not see."""
    return grad.resolve_neg().resolve_conj()
