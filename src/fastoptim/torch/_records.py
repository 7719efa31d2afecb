"""Reading a torch optimizer's groups and state into the engine's records."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastoptim._core.records import AVERAGE_KEY, CLOCK_KEY, Record
from fastoptim._core.tree import subject
from fastoptim.optimizers.spec import Config
from fastoptim.torch import (
    _averages,
    _fallback,
    _gradients,
    _groups,
    _momentum,
    _private,
    _state,
)
from fastoptim.torch._groups import Group, State, TorchSpec, as_python, rate_of
from fastoptim.torch._setup import Commit, Setup
from fastoptim.torch._tensors import (
    is_deferred,
    local_of,
    why_unreadable,
    why_unwritable,
)

if TYPE_CHECKING:
    from fastoptim.torch._adapter import Adapter
    from fastoptim.torch.distributed.share import Share

_NO_STATE: State = {}  # It is never written, since only `set_up` adds to a state.


class RecordList:
    """The records for one call of the engine. Each is named by its parameter's position.

    Attributes:
        commits: What to do once the engine has written.
        written: The parameters that it writes, of which autograd must be told.
        for_torch: The parameters that torch's own implementation steps.
    """

    def __init__(self, optimizer: "Adapter", groups: list[Group]) -> None:
        self.optimizer, self.groups = optimizer, groups
        self.records: list[Record] = []
        self.written: list[Tensor] = []
        self.for_torch: list[Tensor] = []
        self._first_states: dict[Tensor, State] = {}
        self.commits: list[Commit] = [
            partial(_private.increment_versions, self.written),
            partial(optimizer.state.update, self._first_states),
        ]
        self.name_of = partial(_groups.name_of, groups)
        self._group_states: list[State] | None = None

    @cached_property
    def members(self) -> list[tuple[int, Tensor]]:
        """By position, each parameter with the index of its group."""
        return [(g, p) for g, group in enumerate(self.groups) for p in group["params"]]

    def read_gradients(self, share: "Share | None") -> None:
        """Takes each tensor as it is. The engine checks them, and rejects what needs `set_up`."""
        optimizer, start = self.optimizer, 0
        spec, state_of, written = optimizer._spec, optimizer.state.get, self.written
        has_state = bool(optimizer.state)  # A look-up calls Python code to hash the tensor.
        usual_type = Tensor if "dense" in spec.gradients else None
        if share:
            share.check()
        self._group_states = optimizer._group_states(self.groups, self.commits)
        for g, group in enumerate(self.groups):
            params, first, start = group["params"], start, start + len(group["params"])
            if not (config := _fallback.config_of(optimizer, group)):
                self.for_torch += (p for p in params if p.grad is not None)
                continue
            rate = rate_of(group)
            settings, records, unusual, new = config.settings.with_rate(rate), [], [], []
            has_slots = bool(config.config.state)
            for position, p in enumerate(params, first):
                if (grad := p.grad) is not None:
                    state = state_of(p, _NO_STATE) if has_state else _NO_STATE
                    records.append(record := Record(position, p, grad, state, settings))
                    written.append(p)
                    if type(grad) is not usual_type or grad.is_sparse:
                        unusual.append(record)
                    elif has_slots and state is _NO_STATE:
                        new.append(record)

            if len(new) > 1 and not (share or spec.by_rank) and _state.starts_alike(config.config):
                self._start_together(new, group)
            if group["ema"] is not None:
                records = self._with_averages(g, first, records, settings)
            if spec.by_rank:
                for_vectors = spec.configure(group, 1).settings.with_rate(rate)
                for record in records:
                    record.settings = for_vectors if record.weight.ndim < 2 else settings
            for record in records if self._group_states else ():
                record.arrays = {**record.state, **self._group_states[g]}  # type: ignore[index]
            if share:
                share.take_shards(records)
            for record in unusual:
                self._convert_gradient(record, group, config.config)
            self.records += records

    def _start_together(self, records: list[Record], group: Group) -> None:
        """Gives ordinary parameters their first state, far sooner than `set_up` would."""
        spec, params = self.optimizer._spec, [record.weight for record in records]
        config, settings = spec.configure(group | spec.first_step)
        settings = settings.with_rate(rate_of(group))
        states = _state.start_alike(spec, config, params)
        for record, state in zip(records, states, strict=True):
            record.state, record.settings, record.has_new_state = state, settings, True
        # Empty ones enter too, so that the optimizer's state is in the parameters' order.
        self._first_states.update(zip(params, states, strict=True))

    def _convert_gradient(self, record: Record, group: Group, config: Config) -> None:
        """For a gradient that is not a dense `Tensor`, or a class that takes no such gradient."""
        spec, grad = self.optimizer._spec, record.gradient
        if _gradients.why_wrong_kind(spec, group, is_sparse := grad.is_sparse):
            self.set_up_for_step(record)
        elif is_sparse or is_deferred(grad):  # The engine judges other tensors by itself.
            is_for_all_rows = _gradients.moves_all_rows(spec, group, is_sparse)
            takes_rows = not is_sparse or _takes_rows(spec, record, is_for_all_rows)
            if is_sparse and _gradients.MOVES_ALL_ROWS in (notes := vars(record.weight)):
                notes[_gradients.MOVES_ALL_ROWS] = is_for_all_rows and takes_rows
            if not takes_rows:
                self.set_up_for_step(record)
                return
            if (is_for_all_rows or not is_sparse) and is_deferred(grad) and record.arrays is None:
                self.commits += grad.let_rows_wait(record, config)
            record.gradient = _gradients.for_engine(grad, is_for_all_rows)

    def _with_averages(
        self, g: int, first: int, records: list[Record], settings: Any
    ) -> list[Record]:
        """Adds the idle parameters, whose averages advance too, and gives each record its clock."""
        group, with_gradient = self.groups[g], {record.name: record for record in records}
        steps, ema, records = group.get("ema_steps", 0), as_python(group["ema"]), []
        for position, p in enumerate(group["params"], first):
            if (record := with_gradient.get(position)) is None:
                record = Record(position, p, None, self.optimizer.state.get(p, _NO_STATE), settings)
            record.average_steps, record.last_ema = steps, group.get("last_ema", ema)
            _averages.start_new_rows(p, record.state.get(AVERAGE_KEY))
            records.append(record)
        original = self.optimizer.param_groups[g]
        self.commits.append(partial(original.update, ema_steps=steps + 1, last_ema=ema))
        return records

    def set_up_for_step(self, record: Record) -> None:
        g, p = self.members[record.name]
        if p.grad is None and (torch.nn.parameter.is_lazy(p) or why_unwritable(local_of(p))):
            # An idle parameter may be of any kind. Its average waits until it can be read again.
            if AVERAGE_KEY in record.state:
                self.commits.append(
                    partial(record.state.setdefault, CLOCK_KEY, record.average_steps)
                )
            record.weight = None
        elif reason := _fallback.why_parameter(self.optimizer, self.groups[g], p):
            self.hand_to_torch(record, reason)
        else:
            self.set_up(record, p.grad)

    def hand_to_torch(self, record: Record, reason: str) -> None:
        g, p = self.members[record.name]
        about = f"{subject('parameter', self.name_of(record.name))} {reason}"
        _fallback.check(self.optimizer, self.groups[g], about)
        self.for_torch.append(p)
        self._first_states.pop(p, None)
        record.weight = record.gradient = None

    def set_up(self, record: Record, grad: Any = None, stand_in: Tensor | None = None) -> None:
        """Fills the record in again, from its parameter or from a plain tensor that stands in."""
        optimizer, (g, p) = self.optimizer, self.members[record.name]
        state, record.waiting = optimizer.state.get(p, {}), None
        Setup(
            optimizer._spec,
            self.groups[g] | optimizer._spec.fixed,
            p if stand_in is None else stand_in,
            grad,
            dict(state),
            partial(self.name_of, record.name),
            self.commits,
            self._group_states[g] if self._group_states else {},
        ).fill(record, optimizer._prepare)
        if record.state:
            store = partial(optimizer.state.update, {p: state})
            self.commits += state.clear, partial(state.update, record.state), store


def _takes_rows(spec: TorchSpec, record: Record, is_for_all_rows: bool) -> bool:
    """Whether the engine can take a record's sparse gradient without `set_up`."""
    grad = record.gradient
    if is_for_all_rows and "sparse" in spec.gradients and not _momentum.is_dense(record.state):
        return False
    if not is_deferred(grad) and (why_unreadable(grad) or grad.shape != record.weight.shape):
        return False
    return bool(grad.sparse_dim() == 1)
