"""The state behind `ema=`.

A group's "ema_steps" counts its steps, and a parameter's "average" advances at each of them. Only
that of a table with sparse gradients waits: "average_until" then has the count at which each row's
was last current, and the steps put off are those of the group's "last_ema".
"""

import torch
from torch import Tensor

from fastoptim._core.records import AVERAGE_KEY, CLOCK_KEY
from fastoptim.torch._groups import Group, State
from fastoptim.torch._tensors import why_unreadable

PROGRESS_KEYS = ("ema_steps", "last_ema")


def saved(state: State, group: Group) -> State:
    """A state dict always has the clock, as a tensor, so that its keys never vary."""
    until = state.get(CLOCK_KEY, group.get("ema_steps", 0))
    if AVERAGE_KEY not in state or isinstance(until, Tensor):
        return state
    return state | {CLOCK_KEY: torch.tensor(until, device="cpu")}


def after_load(state: State, group: Group) -> None:
    until, steps = state.get(CLOCK_KEY), group.get("ema_steps", 0)
    if isinstance(until, Tensor) and until.is_floating_point():
        # torch's own load casts the clock to the parameter's dtype, which may round it up.
        until = state[CLOCK_KEY] = until.long().clamp_(max=steps)
    if isinstance(until, Tensor) and not until.ndim and until == steps:
        del state[CLOCK_KEY]
    if AVERAGE_KEY in state:
        mark_as_ours(state[AVERAGE_KEY])


def mark_as_ours(average: Tensor) -> None:
    vars(average)["averaged_shape"] = tuple(average.shape)


def start_new_rows(p: Tensor, average: Tensor) -> None:
    """Code that prunes and appends rows rebuilds every tensor of the state, with zeros for the new
    rows. In an average that we did not make, such a row starts at its weights."""
    if type(average) is not Tensor or vars(average).get("averaged_shape") == average.shape:
        return
    if average.shape == p.shape and p.ndim and not (why_unreadable(p) or why_unreadable(average)):
        is_new = ~average.reshape(len(p), p.numel() // max(len(p), 1)).any(1)
        with torch.inference_mode():
            average[is_new] = p.detach()[is_new].to(average.dtype)
        mark_as_ours(average)
