"""The adapter's side of `averaged()`: which weights to swap, and where to put them back."""

from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastoptim._core.averaged import Averaged
from fastoptim._core.records import AVERAGE_KEY, CLOCK_KEY, Record
from fastoptim._core.tree import subject
from fastoptim.torch import _averages, _groups, _private, _state, _threads
from fastoptim.torch._groups import as_python
from fastoptim.torch._records import RecordList
from fastoptim.torch._tensors import as_real, drop_gathered_weights, local_of

if TYPE_CHECKING:
    from fastoptim.torch._adapter import Adapter


def swapped(optimizer: "Adapter") -> AbstractContextManager[None]:
    params: list[Tensor] = []
    on_entry: list[tuple[Tensor, str]] = []  # for each of them: its memory, and what to call it

    def read() -> list[Record]:
        groups = [*map(optimizer._hyperparameters, optimizer.param_groups)]
        if all(group["ema"] is None for group in groups):
            raise RuntimeError("averaged() needs an optimizer or a group with ema=")
        listing, params[:], on_entry[:] = RecordList(optimizer, groups), [], []
        drop_gathered_weights([p for _, p in listing.members])
        for position, (g, p) in enumerate(listing.members):
            group, state = groups[g], optimizer.state.get(p, {})
            if group["ema"] is None or AVERAGE_KEY not in state:
                continue
            record = Record(position, p, None, state, optimizer._spec.configure(group).settings)
            record.average_steps = group.get("ema_steps", 0)
            record.last_ema = group.get("last_ema", as_python(group["ema"]))
            with _threads.fork_safe():
                _averages.start_new_rows(p, state[AVERAGE_KEY])
                if CLOCK_KEY in state or not _state.are_like(p, state, (AVERAGE_KEY,)):
                    listing.set_up(record)
            record.name, record.weight = listing.name_of(position), record.weight.detach()
            listing.records.append(record)
            params.append(p)
            on_entry.append((record.weight, record.name))
        return listing.records

    def follow_replaced_memory() -> str | None:
        lost = None
        for p, (weights, name) in zip(params, on_entry, strict=True):
            now = as_real(local_of(p).detach())
            if now.shape != weights.shape:
                lost = lost or subject("parameter", name)
            elif not (now.is_cpu and now.dtype is weights.dtype and now.is_set_to(weights)):
                with torch.inference_mode(), _threads.fork_safe():
                    now.copy_(weights.clone())
        drop_gathered_weights(params)
        return lost

    on_write = partial(_private.increment_versions, params)
    options = _groups.unchecked_options()
    return Averaged(optimizer._engine, options, read, on_write, follow_replaced_memory)
