"""Hosts that split a model among processes, optimizers or calls.

No host tells its optimizer what it does. So each is known by an object of its type that is running
a method further up the stack. Nothing here imports a host: one that is not loaded is not in use.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from fastoptim.torch._groups import EXTRAS, Group, TorchSpec

is_distributed = dist.is_initialized if dist.is_available() else lambda: False


class Host(NamedTuple):
    """A host that gives each step a part of the model, in plain tensors.

    Attributes:
        clipping: What to use in place of `clip_norm`, if the step cannot reach the other shares.
        flat: Whether its parameters are slices of many tensors, flattened together.
        process_group: The processes that hold the other shares, if the step can reach them.
    """

    name: str
    clipping: str = ""
    flat: bool = False
    process_group: Any = None


FSDP1 = Host("FullyShardedDataParallel", "the model's clip_grad_norm_(), or fully_shard", True)


def _frames_in(package: str) -> Iterator[FrameType]:
    """Reading a frame's locals keeps them alive, so the user's own frames are left alone."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] == package:
            yield frame


def _running(module: str, name: str) -> Any:
    """The innermost object of that class whose method is on the stack, or None."""
    if kind := getattr(sys.modules.get(module), name, None):
        for frame in _frames_in(module.partition(".")[0]):
            first = frame.f_code.co_argcount and frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, kind):
                return first
    return None


def building_host() -> Host | None:
    """The host that is constructing an optimizer now."""
    if (zero := _running("torch.distributed.optim", "ZeroRedundancyOptimizer")) is not None:
        return Host("ZeroRedundancyOptimizer", process_group=zero.process_group)
    if _running("torchao.optim", "CPUOffloadOptimizer") is not None:
        return Host("CPUOffloadOptimizer", "fully_shard's CPUOffloadPolicy")
    # This host is a function, with no public name.
    hook = getattr(sys.modules.get("torch.distributed.optim"), "_apply_optimizer_in_backward", None)
    if hook and any(frame.f_code is inspect.unwrap(hook).__code__ for frame in _frames_in("torch")):
        return Host("apply_optimizer_in_backward", "one optimizer for the whole model")
    return None


def stepping_host() -> Host | None:
    """The host that calls `step` now, having taken the parameters over since they were given."""
    # At stage 0 DeepSpeed's engine steps the model's own parameters, through no such wrapper.
    if _running("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer") is not None:
        return Host("DeepSpeed", '"gradient_clipping" in its configuration', True)
    return None


def check(host: Host, spec: TorchSpec, groups: list[Group]) -> None:
    """Refuses what would cover only this optimizer's share."""
    for group in groups:
        if name := averaging_keyword(spec, group):
            raise ValueError(
                f"{name} cannot be used under {host.name}, where the average could not be put in "
                "the whole model (use DDP or fully_shard, or torch.optim.swa_utils.AveragedModel)"
            )
        if host.process_group is None and (name := measuring_keyword(group)):
            raise ValueError(
                f"{name} cannot be used under {host.name}, which gives each step only a part of "
                f"the model (leave it out; to clip by norm, use {host.clipping})"
            )


def averaging_keyword(spec: TorchSpec, group: Group) -> str | None:
    if group["ema"] is not None:
        return "ema"
    return "a schedule-free rule" if spec.averages else None


def measuring_keyword(group: Group) -> str | None:
    return next((name for name in ("clip_norm", "nonfinite") if group[name] != EXTRAS[name]), None)
