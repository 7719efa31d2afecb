"""The adapter's step inside a torch training loop."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.cases.common import torch_forms
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.report import layouts
from benchmarks.workloads import Workload


def _torch_loop(name: str, title: str, model: str, factor: float, **options: object) -> Row:
    workload = Workload(kind="torch loop", model=model, **options)
    torch = torch_forms(workload.rule)
    peers = (*torch, c.DEEPSPEED) if workload.rule == "adam" else torch
    step = Target("torch", torch, factor, subject=c.ADAPTER)
    targets = (step, replace(step, factor=1, measure="iteration"))
    title = f"step in torch, {title}"
    row = Row(f"torch-{name}", title, workload, (c.ADAPTER, *peers), targets, peers)
    return replace(row, seconds=0.06 if model == "layer" else 0.1)


_ROWS = (
    _torch_loop("layer", "1024² layer", "layer", 1),
    _torch_loop("transformer", "small transformer", "transformer", 1.5, batch=4),
    _torch_loop("many", "200 tensors of 32²", "deep", 3),
    *(
        _torch_loop(rule.lower(), f"{rule} on 1024²", "layer", 1, rule=rule.lower())
        for rule in ("RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta", "Lion")
    ),
)
_PUBLISHED = ("torch-layer", "torch-transformer", "torch-many", "fsdp2-512", "fsdp2-512-clip")

FAMILY = Family("torch", _ROWS, (Table("torch", layouts.speedups, _PUBLISHED),))
