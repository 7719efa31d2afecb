"""Making a record that the engine takes, for a parameter whose own tensors it has rejected.

That happens when its state is missing or has another dtype, and whenever its tensors are not plain.
They are converted here, or refused by name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor

from fastoptim._core.records import AVERAGE_KEY, CLOCK_KEY, Record
from fastoptim._core.tree import subject
from fastoptim._gradients import Rows
from fastoptim.optimizers.spec import Config
from fastoptim.torch import _averages, _gradients, _state
from fastoptim.torch._groups import Group, State, TorchSpec, rate_of
from fastoptim.torch._private import sparse_indices, sparse_values
from fastoptim.torch._tensors import (
    FULL_PRECISION,
    as_real,
    is_deferred,
    is_dtensor,
    local_of,
    shards,
    why_unreadable,
    why_unwritable,
)

# Finishes a step once the engine has written. It must run no Python code: see `Engine.step`.
Commit = Callable[[], object]


@dataclass
class Setup:
    """The work on one parameter. Its group and state are copies, and nothing else changes until
    its commits run.

    Attributes:
        grad: None for a parameter that is idle.
        group_state: Tensors that stand in for state that the class keeps in the group.
        entries: The indices of the entries to step in a compact copy. `grad` is then the copy's.
    """

    spec: TorchSpec
    group: Group
    p: Tensor
    grad: Any
    state: State
    name: Callable[[], str]
    commits: list[Commit]
    group_state: State
    entries: Tensor | None = None

    def refusal(self, kind: type[Exception], noun: str, problem: str) -> Exception:
        return kind(f"{subject(noun, self.name())} {problem}; nothing was updated")

    def fill(self, record: Record, prepare: Callable[["Setup"], None]) -> None:
        """`prepare` is the class's own change, which comes after the checks."""
        whole, whole_state = self.p, self.state
        # State made in inference mode could not be used by torch outside it.
        with torch.inference_mode(False), torch.no_grad():
            if is_dtensor(whole):
                self._keep_shards()
            self._check()
            if self.grad is not None:
                self._check_gradient()
                prepare(self)
            self._fill(record)
            if self.p is not whole:
                record.state = shards().sharded_state(self.spec, whole, whole_state, record.state)

    def _keep_shards(self) -> None:
        """Replaces a DTensor parameter, its gradient and its state by this process's shards."""
        p: Any = self.p
        if self.grad is not None and getattr(self.grad, "device_mesh", None) != p.device_mesh:
            raise self.refusal(TypeError, "gradient", "is not a DTensor on its parameter's mesh")
        if any(placement.is_partial() for placement in p.placements):
            raise self.refusal(TypeError, "parameter", "is a DTensor with a Partial placement")
        if self._config().state_dtype == "int8":
            raise self.refusal(
                TypeError, "parameter", "is a DTensor, so its state cannot be int8 (use bfloat16)"
            )
        if problem := shards().why_missharded(self.spec, p, self.state):
            raise self.refusal(ValueError, "parameter", problem)
        # Tensor parallelism leaves some gradients Partial.
        if self.grad is not None and not shards().is_sharded_as(p, self.grad):
            self.grad = self.grad.redistribute(p.device_mesh, p.placements)
        self.p, self.grad = local_of(p), local_of(self.grad)
        self.state = shards().local_state(self.state)

    def why_not_compact(self) -> str | None:
        """Why some entries cannot be stepped in a compact copy, as the end of a sentence."""
        if self._config().state_dtype == "int8":
            return "which int8 state needs (use bfloat16 state)"
        return None if self.group["ema"] is None else "which ema needs (use a dense gradient)"

    def _check(self) -> None:
        """An input that torch refuses too gets the type of torch's error."""
        p, config = self.p, self._config()
        if problem := why_unwritable(p):
            kind = TypeError if p.is_floating_point() or p.is_complex() else RuntimeError
            raise self.refusal(kind, "parameter", problem)
        if any(size > 1 and not step for size, step in zip(p.shape, p.stride(), strict=True)):
            problem = "is expanded, so its elements share memory (use .clone())"
            raise self.refusal(RuntimeError, "parameter", problem)
        if config.state_dtype and p.is_complex():
            raise self.refusal(
                TypeError, "parameter", "is complex, so its state cannot be bfloat16 or int8"
            )
        if p.is_complex() and not self.spec.takes_complex:
            raise self.refusal(
                RuntimeError, "parameter", "is complex, which this rule does not take"
            )
        if self.state and (problem := _state.why_incomplete(self.spec, config, self.state)):
            raise self.refusal(KeyError, "parameter", problem)
        if problem := _state.why_unfit(self.spec, config, p, self.state):
            raise self.refusal(RuntimeError, "parameter", problem)

    def _check_gradient(self) -> None:
        p, grad = self.p, self.grad
        if not is_deferred(grad) and (problem := why_unreadable(grad)):
            raise self.refusal(TypeError, "gradient", problem)
        if grad.shape != p.shape:
            problem = f"has shape {tuple(grad.shape)} but its parameter has shape {tuple(p.shape)}"
            raise self.refusal(RuntimeError, "gradient", problem)
        if problem := _gradients.why_wrong_kind(self.spec, self.group, grad.is_sparse):
            raise self.refusal(RuntimeError, "gradient", problem)

    def check_indices(self) -> None:
        """Call this before torch's operations use them. The engine checks those of rows."""
        axes = zip(sparse_indices(self.grad).numpy(), self.grad.shape, strict=False)
        if any(index.size and not 0 <= index.min() <= index.max() < n for index, n in axes):
            raise self.refusal(IndexError, "gradient", "has an index out of range")

    def _fill(self, record: Record) -> None:
        config = self._config()
        state = _state.filled_in(self.spec, config, self.p, self.state, self.grad is None)
        if problem := _state.why_irreplaceable(self.state, state):
            raise self.refusal(TypeError, "parameter", problem)
        keys = [s.name for s in config.slots if s and s.extent == "element" and s.name in state]
        gradient = self.grad if self.grad is None or self.entries is not None else self._gradient()
        weight, *arrays = map(self._stepped_part, (self.p, *map(state.__getitem__, keys)))
        record.weight, record.gradient, record.state = as_real(weight), gradient, state
        record.arrays = state | self.group_state
        record.arrays.update(zip(keys, map(as_real, arrays), strict=True))
        if config.ema is not None:
            _averages.mark_as_ours(state[AVERAGE_KEY])
            record.arrays[AVERAGE_KEY] = as_real(state[AVERAGE_KEY])
            if isinstance(gradient, Rows) and not isinstance(state.get(CLOCK_KEY), Tensor):
                until = state.get(CLOCK_KEY, record.average_steps)
                state[CLOCK_KEY] = torch.full((len(self.p),), until, device="cpu")
        settings = self.spec.configure(self.group, self.p.ndim).settings
        record.settings = settings.with_rate(rate_of(self.group))

    def _config(self) -> Config:
        return self.spec.configure(self.group, self.p.ndim).config

    def _gradient(self) -> Any:
        """The gradient as the engine reads it. It may choose `entries`."""
        is_for_all_rows = _gradients.moves_all_rows(self.spec, self.group, self.grad.is_sparse)
        grad = _gradients.for_engine(self.grad, is_for_all_rows)
        if not (isinstance(grad, Tensor) and grad.is_sparse):
            return grad
        self.check_indices()
        grad = grad.to(FULL_PRECISION[self.p.dtype])
        if "sparse" not in self.spec.gradients:
            return _gradients.as_values(grad.to_dense())
        # The engine addresses rows only. Other entries are stepped in a compact copy.
        if reason := self.why_not_compact():
            raise self.refusal(RuntimeError, "gradient", f"is not sparse by rows, {reason}")
        grad = grad.coalesce()
        self.entries = grad.indices()
        return _gradients.as_values(grad.values())

    def _stepped_part(self, whole: Tensor) -> Tensor:
        if (indices := self.entries) is None:
            return whole
        if whole.is_sparse:
            return sparse_values(whole)
        if len(indices) == 1:  # Whole rows are copied far sooner than by general indexing.
            part = whole.data.index_select(0, indices[0])
            self.commits.append(partial(whole.data.index_copy_, 0, indices[0], part))
            return part
        # A leading axis of length 1 lets a tensor without sparse dimensions be indexed too.
        whole, index = whole.data[None], (indices.new_zeros(indices.shape[1]), *indices)
        part = whole[index]
        self.commits.append(partial(setitem, whole, index, part))
        return part
