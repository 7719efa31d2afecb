"""Steps on weights, gradients or state in bfloat16 and int8."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.cases.common import BOTH, LARGE, MILLION, against_itself, vector
from benchmarks.contenders import Contender
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.report import layouts
from benchmarks.workloads import Workload


def _narrow(
    name: str, title: str, workload: Workload, factors: tuple[float, ...], *equal: Contender
) -> Row:
    """`factors` are with AVX-512 and without. `equal` store as many bytes as ours does."""
    full = {"dtype": "float32", "state_dtype": None}
    peers = tuple(p.on("float32", **full) for p in (c.DEEPSPEED, c.TORCH_FUSED, c.OPTAX))
    targets = (
        (Target("float32 peer", peers, factors[0], without_avx512=factors[1]),) if factors else ()
    )
    targets += (Target("equal storage", equal, 1),) * bool(equal)
    contenders = (*BOTH, c.LIMIT, *equal, *peers, c.PROPAGATE.on("float32", **full))
    return Row(name, title, workload, contenders, targets, (*equal, *peers), memory=True)


def _narrow_in_cache(
    name: str, title: str, factor: float, *peers: Contender, **options: object
) -> Row:
    full = c.PROPAGATE.on("float32", dtype="float32", state_dtype=None, gradient_dtype=None)
    workload = vector(MILLION, **options)
    row = against_itself(f"narrow-{name}", f"1M, {title}", workload, full, factor, *peers)
    return replace(row, targets=(*row.targets, *(Target(p.name, (p,), 15) for p in peers)))


_ROWS = (
    _narrow(
        "bf16-state", "33M, bfloat16 state", vector(LARGE, state_dtype="bfloat16"), (1.3, 1.15)
    ),
    _narrow(
        "bf16-weights",
        "33M, bfloat16 weights and gradients",
        vector(LARGE, dtype="bfloat16"),
        (),
        c.DEEPSPEED,
    ),
    _narrow(
        "bf16-all",
        "33M, all in bfloat16",
        vector(LARGE, dtype="bfloat16", state_dtype="bfloat16"),
        (1.7, 1.3),
        c.DEEPSPEED,
        c.TORCH_FUSED,
    ),
    _narrow("int8-state", "33M, int8 state", vector(LARGE, state_dtype="int8"), (1.3, 1)),
    _narrow_in_cache("state", "bfloat16 state", 1.3, state_dtype="bfloat16"),
    _narrow_in_cache("all", "all in bfloat16", 1.5, dtype="bfloat16", state_dtype="bfloat16"),
    _narrow_in_cache("gradient", "bfloat16 gradient", 1.3, gradient_dtype="bfloat16"),
    _narrow_in_cache(
        "stages",
        "bfloat16 state with decay, clipping and an average",
        1.3,
        state_dtype="bfloat16",
        rule="adamw",
        options={"weight_decay": 0.1},
        clip_and_average=True,
    ),
    _narrow_in_cache("int8", "int8 state", 2, c.BITSANDBYTES, state_dtype="int8"),
)
_MEMORY = ("large-33m", "bf16-state", "int8-state", "bf16-all", "outer-4096x4096-8")

FAMILY = Family(
    "narrow",
    _ROWS,
    (
        Table("narrow", layouts.speedups, ("bf16-state", "bf16-all", "int8-state", "narrow-int8")),
        Table("memory", layouts.memory, _MEMORY),
    ),
)
