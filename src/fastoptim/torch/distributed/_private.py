"""The private names of torch that sharding uses. Look here first when torch changes.

The public conversions of a DTensor go through autograd, and move offloaded shards to the mesh's
device, so they cannot serve a step.
"""

import dataclasses
import sys
from operator import attrgetter
from typing import Any

from torch import Tensor

# A DTensor's shard, which may still be waiting for communication.
shard_of = attrgetter("_local_tensor")


def sharded_like(dtensor: Any, local: Tensor) -> Any:
    meta = dtensor._spec.tensor_meta._replace(dtype=local.dtype)
    spec = dataclasses.replace(dtensor._spec, tensor_meta=meta)
    return type(dtensor)(local, spec, requires_grad=False)


def root_of(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def any_flattened(params: list[Tensor]) -> bool:
    """Whether FullyShardedDataParallel has made any of them a flat shard, or a piece of one."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return bool(fsdp and any(map(fsdp._common_utils._is_fsdp_flattened, params)))


def drop_gathered_weights() -> None:
    """After a forward pass with no backward, `fully_shard` keeps some weights gathered, and would
    not see a change of their shards."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(
            sys.modules["torch.distributed._composable_state"]._module_state_mapping
        ):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
