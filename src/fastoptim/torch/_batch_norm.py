"""Running statistics for the averaged weights, for the length of a `with` block."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn import Module

from fastoptim._core.runtime import uninterrupted


@contextmanager
def remeasured(
    averaged: AbstractContextManager[None], model: Module, batches: Iterable[Any]
) -> Iterator[None]:
    """torch's `update_bn` would overwrite the statistics, and measure them under dropout."""
    modes = [(module, module.training) for module in model.modules()]
    norms: list[Any] = [m for m in model.modules() if getattr(m, "track_running_stats", False)]
    momenta = [(norm, norm.momentum) for norm in norms]
    buffers = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]

    def restore() -> None:
        with torch.inference_mode():
            for buffer, saved in buffers:
                buffer.copy_(saved)
        for module, training in modes:
            module.training = training
        for norm, momentum in momenta:
            norm.momentum = momentum

    try:
        with averaged:
            # A layer that is in evaluation mode while others train has been frozen on purpose.
            _measure(model, [norm for norm in norms if norm.training] or norms, batches)
            for norm, momentum in momenta:
                norm.momentum = momentum
            yield
    finally:
        uninterrupted(restore)


@torch.no_grad()
def _measure(model: Module, norms: list[Any], batches: Iterable[Any]) -> None:
    """Leaves the model in evaluation mode, and each of `norms` with its mean over the batches."""
    model.eval()
    if not norms:
        return
    count = 0
    for count, batch in enumerate(batches, 1):
        for norm in norms:
            norm.training, norm.momentum = True, 1 / count
        if isinstance(batch, Mapping):
            model(**batch)
        else:
            model(batch[0] if isinstance(batch, tuple | list) else batch)
    if not count:
        raise ValueError("batches is empty; an iterator is used up after one pass")
    model.eval()
