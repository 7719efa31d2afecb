"""The step under FSDP2. Each contender needs two processes, so a program of its own times it."""

from benchmarks import contenders as c
from benchmarks.harness.row import Family, Row, Target
from benchmarks.workloads import Workload


def _fsdp2(width: int, clips: bool) -> Row:
    """The program adds the number of weights to the title."""
    name, title = f"fsdp2-{width}{'-clip' * clips}", "step under FSDP2"
    workload = Workload(options={"width": width, "clips": clips})
    target = Target("torch fused", (c.TORCH_FUSED,), 1.3 if clips else 1, subject=c.ADAPTER)
    return Row(name, title, workload, (c.ADAPTER, c.TORCH_FUSED), (target,), (c.TORCH_FUSED,))


FAMILY = Family(
    "sharded",
    tuple(_fsdp2(width, clips) for width in (128, 512) for clips in (False, True)),
    program="benchmarks.workloads.sharded",
)
