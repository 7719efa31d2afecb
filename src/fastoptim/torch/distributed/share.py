"""This process's share of a model, for one step."""

from typing import Any

import torch
import torch.distributed as dist

from fastoptim._core.records import Record, needs_whole_tensors
from fastoptim._types import Array
from fastoptim.torch._fallback import takes_all
from fastoptim.torch._groups import Group, TorchSpec
from fastoptim.torch._tensors import is_dtensor
from fastoptim.torch.distributed import hosts
from fastoptim.torch.distributed._private import any_flattened, root_of, shard_of
from fastoptim.torch.distributed.hosts import Host


class Share:
    """What needs the whole model, or a whole tensor, either gets it or is refused.

    Attributes:
        all_reduce: Sums over the processes that hold the other shares. None if the step needs
            none, as under DDP, where every process has all of the gradients.
    """

    def __init__(self, host: Host | None, spec: TorchSpec, groups: list[Group]) -> None:
        # Parameters without a gradient count too, so that every process comes to the same answer.
        params = [p for group in groups for p in group["params"]]
        one_of_each_type = {type(p): p for p in params}
        self._dtensor_types = {kind for kind, p in one_of_each_type.items() if is_dtensor(p)}
        measures = hosts.measuring_keyword(groups[0])
        self._host, self._spec, self._groups, self._params = host, spec, groups, params
        self._places: dict[Any, tuple[int, int]] = {}
        self._ranks, self._device = 1, "cpu"
        process_group = host.process_group if host and measures else None
        self._process_groups = [] if process_group is None else [process_group]
        if measures and self._dtensor_types:
            meshes = (p.device_mesh for p in params if type(p) in self._dtensor_types)
            self._cover(list({id(mesh): mesh for mesh in meshes}.values()))
        self.all_reduce = self._all_reduce if self._process_groups else None

    def check(self) -> None:
        """Refuses what needs more than this share."""
        host, spec, groups = self._host, self._spec, self._groups
        ours = [group for group in groups if not takes_all(group)]
        whole = [group for group in ours if needs_whole_tensors(spec.rule_of(group))]
        averages = any(hosts.averaging_keyword(spec, group) for group in groups)
        if not host and (hosts.measuring_keyword(groups[0]) or whole or averages):
            host = hosts.FSDP1 if any_flattened(self._params) else hosts.stepping_host()
        if host:
            hosts.check(host, spec, groups)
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
            record.key += index << 32  # Shards round independently, and replicas alike.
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
