"""The dense step alone, from a few small tensors to more weights than any cache holds."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.cases.common import (
    BOTH,
    LARGE,
    MILLION,
    against_itself,
    dense_peers,
    torch_forms,
    vector,
    without,
)
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.report import layouts
from benchmarks.workloads import Workload, gpt2_small, mlp

_COST_OF_CHECKING = Target('"propagate"', (c.PROPAGATE,), 1.25, at_most=True, subject=c.OURS)


def _dense(name: str, title: str, workload: Workload, factor: float | None = None) -> Row:
    peers = dense_peers(workload)
    python = (c.PYTHON,) * (workload == Workload(workload.shapes) and workload.size <= MILLION)
    contenders = (*BOTH, c.LIMIT, *peers, c.NUMBA, c.ONE_THREAD, *python)
    targets = (Target("peer", peers, factor), _COST_OF_CHECKING) if factor else ()
    return Row(name, title, workload, contenders, targets, peers)


def _million(name: str, title: str, factor: float, **options: object) -> Row:
    row = _dense(f"1m-{name}", title, vector(MILLION, **options), factor)
    return replace(row, targets=(*row.targets, Target("peer", row.peers, 1.1, subject=c.OURS)))


def _million_beside_python() -> Row:
    row = _million("adam", "1M", 1.3)
    targets = (Target("pure Python", (c.PYTHON,), 300), Target("textbook NumPy", (c.NUMPY,), 15))
    return replace(row, targets=(*row.targets, *targets))


def _checked(name: str, title: str, size: int, *targets: Target) -> Row:
    """Beside the peers that also write nothing if a gradient is not finite."""
    peers = (c.TORCH_CHECKED, c.OPTAX_CHECKED)
    targets += (Target("peer that checks", peers, 1, subject=c.OURS),)
    title = f"{title}, beside peers that check"
    return Row(f"checked-{name}", title, vector(size), (*BOTH, *peers), targets, peers, repeats=2)


# The slower forms of torch and NumPy. On a large row they would take most of the time.
_MANY_PASSES = (c.TORCH_FOREACH, c.TORCH, c.NUMPY)


def _past_cache(name: str, title: str, workload: Workload, memory: bool = False) -> Row:
    """Only the row that measures memory keeps the peers that make many passes."""
    row = _dense(name, title, workload, 1)
    near_limit = Target("limit", (c.LIMIT,), 1.1, at_most=True)
    row = replace(row, targets=(*row.targets, near_limit), memory=memory)
    return row if memory else without(row, *_MANY_PASSES, c.NUMPY_OUT, c.ONE_THREAD)


def _clip_and_average() -> Row:
    workload = vector(LARGE, rule="adamw", options={"weight_decay": 0.1}, clip_and_average=True)
    peers = (c.DEEPSPEED, c.OPTAX, *torch_forms("adamw"))
    target = Target("torch", torch_forms("adamw"), 1)
    title = "clip_norm + AdamW + ema on 33M"
    return Row("clip-adamw-ema", title, workload, (*BOTH, *peers), (target,), peers)


_IMPORTS = (
    (c.OURS, "fastoptim"),
    (c.NUMPY, "numpy"),
    (replace(c.TORCH, name="torch"), "torch"),
)

_ROWS = (
    _dense("tiny", "4 tensors, 2,400 weights", Workload(mlp(64, 28, 20)), 10),
    _dense("many", "200 tensors of 1,000", Workload(((1000,),) * 200), 12),
    _dense("mlp", "MLP 784-256-128-10", Workload(mlp(784, 256, 128, 10)), 2),
    _million_beside_python(),
    _million("float64", "1M, float64", 1.3, dtype="float64"),
    _million("momentum", "Momentum on 1M", 1.3, rule="momentum"),
    _million("adagrad", "Adagrad on 1M", 1.3, rule="adagrad"),
    _million("rmsprop", "RMSprop on 1M", 1.3, rule="rmsprop"),
    _past_cache("large-2p25", "2^25 weights", vector(2**25)),
    _past_cache("large-33m", "33M", vector(LARGE), memory=True),
    _past_cache("large-gpt2", "GPT-2 small, 124M in 148 tensors", Workload(gpt2_small())),
    _checked("1m", "1M", MILLION, replace(_COST_OF_CHECKING, factor=1.2)),
    _checked("33m", "33M", LARGE),
    _clip_and_average(),
    against_itself(
        "aged",
        "1M, after 2,000 zero gradients",
        vector(MILLION, zero_gradients=2000),
        c.PROPAGATE.on("fresh state", zero_gradients=0),
        1.1,
        c.DEEPSPEED,
        c.TORCH_FUSED,
        c.OPTAX,
    ),
    against_itself(
        "gradient-fortran",
        "1024², Fortran-order gradient",
        Workload(((1024, 1024),), gradient_order="F"),
        c.PROPAGATE.on("matching gradient", gradient_order="C"),
        2,
    ),
    against_itself(
        "gradient-float64",
        "1M, float64 gradient",
        vector(MILLION, gradient_dtype="float64"),
        c.PROPAGATE.on("matching gradient", gradient_dtype=None),
        1.5,
    ),
    Row(
        "import",
        "start Python and import",
        Workload(kind="import"),
        tuple(replace(contender, options={"module": name}) for contender, name in _IMPORTS),
    ),
)

HEADLINE = ("tiny", "many", "mlp", "1m-adam", "large-33m")
_OTHERS = (
    "checked-1m",
    "checked-33m",
    "1m-momentum",
    "1m-rmsprop",
    "clip-adamw-ema",
    "sparse-adam",
)
_CHECKS = ("1m-adam", "large-33m")
_OPTIONS = ("option-bounds", "option-report", "narrow-state", "narrow-all", "narrow-int8")

FAMILY = Family(
    "dense",
    _ROWS,
    (
        Table("bounds", layouts.bounds, HEADLINE),
        Table("dense", layouts.speedups, HEADLINE + _OTHERS),
        Table("costs", layouts.costs, _CHECKS + _OPTIONS),
    ),
)
