"""The state behind `ema=`.

A group's "ema_steps" counts its steps, and a parameter's "average" advances at each of them. Only
that of a table with sparse gradients waits: "average_until" then has the count at which each row's
was last current, and the steps put off are those of the group's "last_ema".
"""

import torch
from torch import Tensor

from fastoptim._core.records import AVERAGE_KEY, CLOCK_KEY
from fastoptim.torch._groups import Group, State
from fastoptim.torch._private import version_of
from fastoptim.torch._tensors import why_unreadable

PROGRESS_KEYS = ("ema_steps", "last_ema")


def saved(p: Tensor, state: State, group: Group) -> State:
    """A state dict always has the clock, as a tensor, so that its keys never vary."""
    start_new_rows(p, state[AVERAGE_KEY])
    until = state.get(CLOCK_KEY, group.get("ema_steps", 0))
    if isinstance(until, Tensor):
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
    vars(average)["as_last_seen"] = average.shape, version_of(average)


def start_new_rows(p: Tensor, average: Tensor | None) -> None:
    """Code that appends or resets rows gives them zeros in every tensor of the state. In an average
    that someone else has made or edited, a zero therefore starts at its weight."""
    if type(average) is not Tensor:
        return
    if vars(average).get("as_last_seen") == (average.shape, version_of(average)):
        return
    if average.shape == p.shape and not (why_unreadable(p) or why_unreadable(average)):
        with torch.inference_mode():
            average.copy_(average.where(average != 0, p.detach()))
        mark_as_ours(average)
