"""Hosts that split a model among processes, optimizers or calls.

What needs the whole model, or a whole tensor, either gets it or is refused. No host tells its
optimizer what it does, so each is known by its frame on the stack, or by its mark on a parameter.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastoptim._types import Array
from fastoptim.torch._fallback import takes_all
from fastoptim.torch._groups import EXTRAS, Group, TorchSpec
from fastoptim.torch._private import (
    is_dtensor,
    is_flattened,
    root_of,
    sharding_of,
    shards_of,
    zero_building_in,
)

_NEED_WHOLE_TENSORS = ("adafactor", "lamb", "muon", "rowwise_adagrad")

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


_FSDP1 = Host("FullyShardedDataParallel", "the model's clip_grad_norm_(), or fully_shard", True)
_DEEPSPEED = Host("DeepSpeed", '"gradient_clipping" in its configuration', True)
_BUILDERS = {
    "torchao.optim.cpu_offload": Host("CPUOffloadOptimizer", "fully_shard's CPUOffloadPolicy"),
    "torch.distributed.optim.apply_optimizer_in_backward": Host(
        "apply_optimizer_in_backward", "one optimizer for the whole model"
    ),
}


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", ""), frame


def builder() -> Host | None:
    """The host that is constructing an optimizer now."""
    for module, frame in _callers():
        if (zero := zero_building_in(frame)) is not None:
            return Host("ZeroRedundancyOptimizer", process_group=zero.process_group)
        if module in _BUILDERS:
            return _BUILDERS[module]
    return None


def _flattener(params: list[Tensor]) -> Host | None:
    """The host that has taken the parameters over since the optimizer was built."""
    if any(map(is_flattened, params)):
        return _FSDP1
    # The engine alone, at stage 0, steps the model's own parameters in one call.
    modules = {module for module, _ in _callers() if module.startswith("deepspeed.runtime.")}
    return _DEEPSPEED if modules - {"deepspeed.runtime.engine"} else None


def check(host: Host, spec: TorchSpec, groups: list[Group]) -> None:
    """Refuses what would cover only this optimizer's share."""
    for group in groups:
        if name := _averaging(spec, group):
            raise ValueError(
                f"{name} cannot be used under {host.name}, where the average could not be put in "
                "the whole model (use DDP or fully_shard, or torch.optim.swa_utils.AveragedModel)"
            )
        if host.process_group is None and (name := _measuring(group)):
            raise ValueError(
                f"{name} cannot be used under {host.name}, which gives each step only a part of "
                f"the model (leave it out; to clip by norm, use {host.clipping})"
            )


def _averaging(spec: TorchSpec, group: Group) -> str | None:
    if group["ema"] is not None:
        return "ema"
    return "a schedule-free rule" if _rule(spec, group) == "schedule_free_adamw" else None


def _rule(spec: TorchSpec, group: Group) -> str | None:
    return None if takes_all(group) else spec.rule_of(group)


def _measuring(group: Group) -> str | None:
    return next((name for name in ("clip_norm", "nonfinite") if group[name] != EXTRAS[name]), None)


class Share:
    """This process's share of the model, for one step.

    Attributes:
        all_reduce: Sums over the processes that hold the other shares. None if the step needs
            none, as under DDP, where every process has all of the gradients.
        shard_of: For the engine. None without DTensors.
    """

    def __init__(
        self, host: Host | None, spec: TorchSpec, groups: list[Group], states: Mapping[Any, Any]
    ) -> None:
        # Parameters without a gradient count too, so that every process comes to the same answer.
        params = [p for group in groups for p in group["params"]]
        has_dtensors = any(map(is_dtensor, {type(p): p for p in params}.values()))
        measures = _measuring(groups[0])
        self._spec, self._states = spec, states
        self._host, self._groups, self._params = host, groups, params
        self._places: dict[Any, tuple[int, int]] = {}
        self._ranks, self._device = 1, "cpu"
        process_group = host.process_group if host and measures else None
        self._process_groups = [] if process_group is None else [process_group]
        if measures and has_dtensors:
            meshes = (sharding_of(p)[0] for p in params if is_dtensor(p))
            self._cover(list({id(mesh): mesh for mesh in meshes}.values()))
        self.all_reduce = self._all_reduce if self._process_groups else None
        self.shard_of = self._shard_of if has_dtensors else None

    def check(self) -> None:
        """Refuses what needs more than this share."""
        host, spec, groups = self._host, self._spec, self._groups
        whole = [group for group in groups if _rule(spec, group) in _NEED_WHOLE_TENSORS]
        if _measuring(groups[0]) or whole or any(_averaging(spec, group) for group in groups):
            host = host or _flattener(self._params)
        if host:
            check(host, spec, groups)
        for group in whole:
            if (host and host.flat) or any(is_dtensor(p) and p.is_cpu for p in group["params"]):
                pieces = f"{host.name}'s flat slices" if host and host.flat else "DTensor shards"
                raise ValueError(
                    f"the rule {spec.rule_of(group)!r} needs whole tensors, and cannot step "
                    f"{pieces} (use DDP, with or without ZeroRedundancyOptimizer)"
                )

    def _cover(self, meshes: list[Any]) -> None:
        """The model lies on the largest mesh. What is on a slice of it, or on none, is repeated."""
        largest = max(meshes, key=lambda mesh: (mesh.size(), mesh.ndim))
        if self._process_groups or not all(_is_part_of(largest, mesh) for mesh in meshes):
            raise ValueError(
                "clip_norm and nonfinite need the model to be split over one device mesh and its "
                "slices, and in no other way (use torch.nn.utils.clip_grads_with_norm_)"
            )
        if largest.get_coordinate() is not None:
            self._ranks, self._device = largest.size(), largest.device_type
            is_world = largest.ndim > 1 and self._ranks == dist.get_world_size()
            self._process_groups = [dist.group.WORLD] if is_world else largest.get_all_groups()

    def _all_reduce(self, values: Array) -> None:
        # Offloaded shards are on the CPU, but their mesh's backend may take only its own device.
        here = torch.from_numpy(values)
        there = here.to(self._device)
        for process_group in self._process_groups:
            dist.all_reduce(there, group=process_group)
        here.copy_(there)

    def _shard_of(self, p: Tensor, grad: Tensor) -> tuple[Any, ...]:
        state = self._states.get(p, {})
        if not is_dtensor(p):
            return p, grad, state, self._ranks, 0
        mesh, placements = sharding_of(p)
        if (place := self._places.get(key := (id(mesh), placements))) is None:
            index, count = 0, 1
            for axis, coordinate in enumerate(mesh.get_coordinate() or ()):
                if not placements[axis].is_replicate():
                    index, count = index * mesh.size(axis) + coordinate, count * mesh.size(axis)
            place = self._places[key] = self._ranks // count, index
        # The engine sends what is still a DTensor to the general path.
        return (shards_of(p, grad, state, self._spec.elementwise) or (p, grad, state)) + place


def _is_part_of(largest: Any, mesh: Any) -> bool:
    if mesh is largest:
        return True
    outer, inner = (set(each.mesh.flatten().tolist()) for each in (largest, mesh))
    return inner == outer or (inner < outer and root_of(mesh) == root_of(largest))
