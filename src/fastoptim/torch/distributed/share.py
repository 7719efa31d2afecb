"""This process's share of a model, for one step."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from fastoptim._core.records import Record, Settings, needs_whole_tensors
from fastoptim._types import Array
from fastoptim.optimizers import SGD
from fastoptim.torch import _fallback
from fastoptim.torch._groups import Group
from fastoptim.torch._tensors import is_dtensor, local_of, shards
from fastoptim.torch.distributed import hosts
from fastoptim.torch.distributed._private import any_flattened, root_of, shard_of

if TYPE_CHECKING:
    from fastoptim.torch._adapter import Adapter

_MEASURING = Settings("sgd", dict.fromkeys(SGD._spec.options, 0), ())


class Share:
    """What needs the whole model, or a whole tensor, either gets it or is refused.

    Attributes:
        all_reduce: Sums over the processes that hold the other shares. None if the step needs
            none, as under DDP, where every process has all of the gradients.
    """

    def __init__(self, optimizer: "Adapter", groups: list[Group]) -> None:
        # Parameters without a gradient count too, so that every process comes to the same answer.
        params = [p for group in groups for p in group["params"]]
        one_of_each_type = {type(p): p for p in params}
        self._dtensor_types = {kind for kind, p in one_of_each_type.items() if is_dtensor(p)}
        measures = hosts.measuring_keyword(groups[0])
        host, self._spec = optimizer._host, optimizer._spec
        self._optimizer, self._groups, self._params = optimizer, groups, params
        self._gathered: dict[int, tuple[Group, Any]] = {}  # by id, each parameter with its group
        self._skipped_steps = optimizer.skipped_steps
        self._places: dict[Any, tuple[int, int]] = {}
        self._ranks, self._device = 1, "cpu"
        process_group = host.process_group if host and measures else None
        self._process_groups = [] if process_group is None else [process_group]
        if measures and self._dtensor_types:
            meshes = (p.device_mesh for p in params if type(p) in self._dtensor_types)
            self._cover(list({id(mesh): mesh for mesh in meshes}.values()))
        self.all_reduce = self._all_reduce if self._process_groups else None

    def check(self) -> None:
        """Refuses what needs more than this share, unless it can be gathered."""
        host, spec, groups = self._optimizer._host, self._spec, self._groups
        ours = [group for group in groups if _fallback.config_of(self._optimizer, group)]
        whole = [group for group in ours if needs_whole_tensors(spec.rule_of(group))]
        averages = any(hosts.averaging_keyword(spec, group) for group in groups)
        if not host and (hosts.measuring_keyword(groups[0]) or whole or averages):
            host = hosts.FSDP1 if any_flattened(self._params) else hosts.stepping_host()
        if host:
            hosts.check(host, spec, groups)
        for group in whole:
            sharded = [p for p in group["params"] if is_dtensor(p) and p.is_cpu]
            if (host and host.flat) or (sharded and group["rowwise"]):
                pieces = f"{host.name}'s flat slices" if host and host.flat else "DTensor shards"
                raise ValueError(
                    f"the rule {spec.rule_of(group)!r} needs whole tensors, and cannot step "
                    f"{pieces} (use DDP, with or without ZeroRedundancyOptimizer)"
                )
            if sharded and group["state_dtype"] == "int8":
                raise TypeError("a parameter is a DTensor, so its state cannot be int8")
            self._gathered |= {id(p): (group, p) for p in sharded if is_dtensor(p.grad)}

    def step_gathered(self) -> None:
        """After the engine's step, takes that of each DTensor whose rule needs it whole."""
        engine = self._optimizer._engine
        if engine.skipped_steps == self._skipped_steps:
            norm = engine.grad_norm
            for group, p in self._gathered.values():
                limit = group["clip_norm"]
                scale = 1.0 if limit is None or norm <= limit else limit / norm
                shards().step_gathered(self._optimizer, group, p, scale)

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

    def take_shards(self, records: list[Record]) -> None:
        """Gives each record its number of replicas, and a DTensor's record this process's shards.

        Unless all of a record's tensors are sharded alike, it keeps its DTensors for the engine to
        reject.
        """
        for record in records if self._dtensor_types else ():
            p, grad, kind = record.weight, record.gradient, type(record.weight)
            if kind not in self._dtensor_types:
                record.replicas = self._ranks
                continue
            sharding = p.device_mesh, p.placements
            record.replicas, index = self._place(*sharding)
            record.rounding_key += index << 32  # Shards round independently, and replicas alike.
            if id(p) in self._gathered:
                # Here the shard only adds to the norm and the checks, in a step with a rate of 0.
                record.settings, record.state, record.arrays = _MEASURING, {}, None
                record.weight = shard_of(p)
                record.gradient = local_of(grad.redistribute(*sharding))
                continue
            arrays = dict(record.arrays or record.state)
            keys = self._spec.elementwise.intersection(arrays)
            tensors = [arrays[key] for key in keys]
            for t in tensors if grad is None else (grad, *tensors):
                if type(t) is not kind or (t.device_mesh, t.placements) != sharding:
                    break
            else:
                arrays.update(zip(keys, map(shard_of, tensors), strict=True))
                record.weight, record.arrays = shard_of(p), arrays
                record.gradient = None if grad is None else shard_of(grad)

    def _place(self, mesh: Any, placements: Any) -> tuple[int, int]:
        """The number of processes that hold the same shard as this one, and that shard's index."""
        if (place := self._places.get(key := (id(mesh), placements))) is None:
            index, count = 0, 1
            for axis, coordinate in enumerate(mesh.get_coordinate() or ()):
                if not placements[axis].is_replicate():
                    index, count = index * mesh.size(axis) + coordinate, count * mesh.size(axis)
            place = self._places[key] = self._ranks // count, index
        return place


def _is_part_of(largest: Any, mesh: Any) -> bool:
    if mesh is largest:
        return True
    outer, inner = (set(each.mesh.flatten().tolist()) for each in (largest, mesh))
    return inner == outer or (inner < outer and root_of(mesh) == root_of(largest))
