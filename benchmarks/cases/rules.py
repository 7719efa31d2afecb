"""Rules that take sums or products over a tensor, and the options of a step."""

from dataclasses import replace
from typing import Any

from benchmarks import contenders as c
from benchmarks.cases.common import BOTH
from benchmarks.contenders import Contender
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.report import layouts
from benchmarks.workloads import Workload, gpt2_block

_SQUARE = ((1024, 1024),)


def _against_peers(title: str, workload: Workload, factor: float, *others: Contender) -> list[Row]:
    peers = (c.OPTAX, c.OPTAX_SYNC, *others)
    return [
        Row(
            f"{title.lower()}-{name}",
            f"{title} on {where}",
            replace(workload, shapes=shapes),
            (*BOTH, *peers),
            (Target("peer", peers, factor),),
            peers,
        )
        for name, where, shapes in (
            ("1024", "1024²", _SQUARE),
            ("block", "a GPT-2 block", gpt2_block()),
        )
    ]


def _muon(m: int, n: int, factor: float) -> Row:
    """The peers' plain iterations need `m <= n`. This scaling is the one that optax has too."""
    workload = Workload(((m, n),), "muon", "whole", {"adjust_lr_fn": "match_rms_adamw"})
    float32 = (c.OPTAX, c.NUMPY, c.TORCH_FLOAT32_MUON)
    targets = (
        Target("float32 peer", float32, factor),
        Target("torch's class", (c.TORCH_MUON,), 1, without_bfloat16=20),
    )
    peers = (*float32, c.TORCH_MUON)
    return Row(f"muon-{m}x{n}", f"Muon on {m} x {n}", workload, (*BOTH, *peers), targets, peers)


def _rowwise(name: str, title: str, workload: Workload) -> Row:
    usual = c.PROPAGATE.on("elementwise", options={})
    workload = replace(workload, rule="adagrad", options={"rowwise": True})
    target = Target("elementwise", (usual,), 1, at_most=True)
    return Row(f"rowwise-{name}", f"row-wise Adagrad, {title}", workload, (*BOTH, usual), (target,))


def _option(name: str, title: str, factor: float, **changes: Any) -> Row:
    """With and without the check, since an option may share its pass over the gradients."""
    plain = Workload(_SQUARE)
    usual = [x.on("without", **{key: getattr(plain, key) for key in changes}) for x in BOTH]
    targets = tuple(
        Target("the plain step", (rival,), factor, at_most=True, subject=subject)
        for subject, rival in zip(BOTH, usual, strict=True)
    )
    workload = replace(plain, **changes)
    return Row(f"option-{name}", f"1024², {title}", workload, (*BOTH, *usual), targets, repeats=2)


_ROWS = (
    # At its default rate, thousands of steps on one gradient would overflow the weights' squares.
    *_against_peers(
        "Adafactor",
        Workload(rule="adafactor", kind="whole", options={"lr": 1e-3}),
        3,
        c.TORCH,
        c.TORCH_FOREACH,
    ),
    *_against_peers(
        "Schedule-free", Workload(rule="schedulefreeadamw"), 3, c.SCHEDULEFREE, c.SCHEDULEFREE_LOOP
    ),
    *_against_peers("LAMB", Workload(rule="lamb", kind="whole"), 2.5),
    _muon(384, 1536, 1.5),
    _muon(512, 512, 1.15),
    _rowwise("dense", "16,384 x 64", Workload(((16_384, 64),), kind="whole")),
    _rowwise("sparse", "256 ids in 60,000 x 32", Workload(((60_000, 32),), kind="sparse")),
    _option("bounds", "bounds", 1.05, options={"bounds": (-0.1, 0.1)}),
    _option("report", "report=True", 1.25, report=True),
)
_PUBLISHED = (
    *(f"{rule}-block" for rule in ("adafactor", "schedule-free", "lamb")),
    *("muon-384x1536", "muon-512x512"),
)

FAMILY = Family("rules", _ROWS, (Table("rules", layouts.speedups, _PUBLISHED),))
