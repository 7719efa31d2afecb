"""The rows of the comparison, in the order of the tables."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.contenders import Contender
from benchmarks.row import Row, Target
from benchmarks.rule_rows import RULE_ROWS
from benchmarks.training_rows import TRAINING_ROWS
from benchmarks.workloads import Workload, gpt2_small, mlp

MILLION = 1_000_000
LARGE = 33 * MILLION

_BOTH = (c.OURS, c.PROPAGATE)
_COST_OF_CHECKING = Target('"propagate"', (c.PROPAGATE,), 1.25, at_most=True, subject=c.OURS)


def _torch(rule: str) -> tuple[Contender, ...]:
    if rule == "lion":
        return (replace(c.TORCH, name="torch operations"),)
    fused = rule in ("adam", "adamw", "adagrad", "momentum")
    return (c.TORCH_FUSED,) * fused + (c.TORCH_FOREACH, c.TORCH)


def _peers(workload: Workload) -> tuple[Contender, ...]:
    """DeepSpeed has no float64, no RMSprop and no momentum."""
    deepspeed = workload.rule in ("adam", "adagrad") and workload.dtype != "float64"
    first, *others = _torch(workload.rule)
    optax = (c.OPTAX, c.OPTAX_SYNC) if workload.size < 10 * MILLION else (c.OPTAX,)
    return (c.DEEPSPEED,) * deepspeed + (first, *optax, *others, c.NUMPY_OUT, c.NUMPY)


def _flat(size: int, **options: object) -> Workload:
    return Workload(((size,),), **options)


def _dense(name: str, title: str, workload: Workload, factor: float | None = None) -> Row:
    peers = _peers(workload)
    python = (c.PYTHON,) * (workload == Workload(workload.shapes) and workload.size <= MILLION)
    contenders = (*_BOTH, c.LIMIT, *peers, c.NUMBA, c.ONE_THREAD, *python)
    targets = (Target("peer", peers, factor), _COST_OF_CHECKING) if factor else ()
    return Row(name, title, workload, contenders, targets, peers)


def _million(name: str, title: str, factor: float, **options: object) -> Row:
    row = _dense(f"1m-{name}", title, _flat(MILLION, **options), factor)
    return replace(row, targets=(*row.targets, Target("peer", row.peers, 1.1, subject=c.OURS)))


def _million_beside_python() -> Row:
    row = _million("adam", "1M", 1.3)
    targets = (Target("pure Python", (c.PYTHON,), 300), Target("textbook NumPy", (c.NUMPY,), 15))
    return replace(row, targets=(*row.targets, *targets))


def _without(row: Row, *dropped: Contender) -> Row:
    def kept(contenders: tuple[Contender, ...]) -> tuple[Contender, ...]:
        return tuple(x for x in contenders if x not in dropped)

    targets = tuple(replace(target, rivals=kept(target.rivals)) for target in row.targets)
    return replace(row, contenders=kept(row.contenders), peers=kept(row.peers), targets=targets)


# The slower forms of torch and NumPy. On a large row they would take most of the time.
_MANY_PASSES = (c.TORCH_FOREACH, c.TORCH, c.NUMPY)


def _past_cache(name: str, title: str, workload: Workload, memory: bool = False) -> Row:
    """Only the row that measures memory keeps the peers that make many passes."""
    row = _dense(name, title, workload, 1)
    near_limit = Target("limit", (c.LIMIT,), 1.1, at_most=True)
    row = replace(row, targets=(*row.targets, near_limit), memory=memory)
    return row if memory else _without(row, *_MANY_PASSES, c.NUMPY_OUT, c.ONE_THREAD)


def _clip_and_average() -> Row:
    workload = _flat(LARGE, rule="adamw", options={"weight_decay": 0.1}, clip_and_average=True)
    peers = (c.DEEPSPEED, c.OPTAX, *_torch("adamw"))
    target = Target("torch", _torch("adamw"), 1)
    title = "clip_norm + AdamW + ema on 33M"
    return Row("clip-adamw-ema", title, workload, (*_BOTH, *peers), (target,), peers)


def _numpy_loop(width: int, factor: float | None = None) -> Row:
    workload = Workload(((width, width),), kind="numpy loop")
    peers = _peers(workload)
    targets = (Target("peer", peers, factor, measure="iteration"),) if factor else ()
    targets += (Target("1 thread", (c.ONE_THREAD,), 1.05, at_most=True, measure="iteration"),)
    contenders = (*_BOTH, c.ONE_THREAD, *(*peers, c.NUMBA) * bool(factor))
    name, title = f"iteration-{width}", f"NumPy iteration, {width}²"
    row = Row(name, title, workload, contenders, targets, peers, "iteration", "mean")
    return replace(row, seconds=0.06, repeats=2 if factor else 3)


def _against_itself(
    name: str, title: str, workload: Workload, usual: Contender, factor: float, *others: Contender
) -> Row:
    target = Target(
        usual.name.removeprefix(f"{c.PROPAGATE.name}, "), (usual,), factor, at_most=True
    )
    return Row(name, title, workload, (*_BOTH, usual, *others), (target,), others, repeats=2)


def _sparse(rule: str) -> tuple[Row, Row]:
    peers = (c.NUMPY_SPARSE, c.TORCH_SPARSE)
    targets = (Target("NumPy", (c.NUMPY_SPARSE,), 10), Target("torch", (c.TORCH_SPARSE,), 5))
    workload = Workload(((60_000, 32),), rule, "sparse")
    name, title = f"sparse-{rule}", f"sparse {rule.title()}, 256 ids in"
    tall = replace(workload, shapes=((600_000, 32),))
    short = c.PROPAGATE.on("60,000 rows", shapes=workload.shapes)
    return (
        Row(name, f"{title} 60,000 x 32", workload, (*_BOTH, *peers), targets, peers),
        Row(f"{name}-tall", f"{title} 600,000 x 32", tall, (*_BOTH, short, *peers), (), peers),
    )


def _torch_loop(name: str, title: str, model: str, factor: float, **options: object) -> Row:
    workload = Workload(kind="torch loop", model=model, **options)
    torch = _torch(workload.rule)
    peers = (*torch, c.DEEPSPEED) if workload.rule == "adam" else torch
    step = Target("torch", torch, factor, subject=c.ADAPTER)
    targets = (step, replace(step, factor=1, measure="iteration"))
    title = f"step in torch, {title}"
    row = Row(f"torch-{name}", title, workload, (c.ADAPTER, *peers), targets, peers)
    return replace(row, seconds=0.06 if model == "layer" else 0.1)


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
    contenders = (*_BOTH, c.LIMIT, *equal, *peers, c.PROPAGATE.on("float32", **full))
    return Row(name, title, workload, contenders, targets, (*equal, *peers), memory=True)


def _narrow_in_cache(
    name: str, title: str, factor: float, *peers: Contender, **options: object
) -> Row:
    full = c.PROPAGATE.on("float32", dtype="float32", state_dtype=None, gradient_dtype=None)
    workload = _flat(MILLION, **options)
    row = _against_itself(f"narrow-{name}", f"1M, {title}", workload, full, factor, *peers)
    return replace(row, targets=(*row.targets, *(Target(p.name, (p,), 15) for p in peers)))


def _outer(m: int, n: int, batch: int, factor: float, memory: bool = False) -> Row:
    workload = Workload(((m, n),), kind="factors", batch=batch)
    target = Target("matmul and the step", (c.MATMUL,), factor, subject=c.OUTER)
    name, title = f"outer-{m}x{n}-{batch}", f"Outer, {m} x {n}, batch {batch}"
    return Row(name, title, workload, (c.OUTER, c.MATMUL), (target,), memory=memory)


def _outer_loop() -> Row:
    workload = Workload(((1024, 1024),), kind="numpy loop", batch=16)
    peers = _peers(workload)
    target = Target("peer", peers, 2, measure="iteration", subject=c.OUTER)
    contenders, title = (c.OUTER, c.OURS, *peers), "NumPy iteration with Outer, 1024², batch 16"
    row = Row("loop-outer", title, workload, contenders, (target,), peers, "iteration", "mean")
    return replace(_without(row, c.TORCH_FOREACH, c.TORCH), seconds=0.06)


def _deferred(width: int, factor: float) -> Row:
    workload = Workload(rule="adamw", kind="torch loop", model=f"three of {width}", batch=8)
    peers = (c.TORCH_FUSED,)
    target = Target("torch fused", peers, factor, measure="iteration", subject=c.DEFERRED)
    name, title = f"deferred-{width}", f"torch iteration, three layers of {width}, batch 8"
    contenders = (c.DEFERRED, c.ADAPTER, *peers)
    return Row(name, title, workload, contenders, (target,), peers, "iteration", seconds=0.1)


_IMPORTS = (
    (c.OURS, "fastoptim"),
    (c.NUMPY, "numpy"),
    (replace(c.TORCH, name="torch"), "torch"),
)

ROWS = (
    *TRAINING_ROWS,
    _dense("tiny", "4 tensors, 2,400 weights", Workload(mlp(64, 28, 20)), 10),
    _dense("many", "200 tensors of 1,000", Workload(((1000,),) * 200), 12),
    _dense("mlp", "MLP 784-256-128-10", Workload(mlp(784, 256, 128, 10)), 2),
    _million_beside_python(),
    _million("float64", "1M, float64", 1.3, dtype="float64"),
    _million("momentum", "Momentum on 1M", 1.3, rule="momentum"),
    _million("adagrad", "Adagrad on 1M", 1.3, rule="adagrad"),
    _million("rmsprop", "RMSprop on 1M", 1.3, rule="rmsprop"),
    _past_cache("large-2p25", "2^25 weights", _flat(2**25)),
    _past_cache("large-33m", "33M", _flat(LARGE), memory=True),
    _past_cache("large-gpt2", "GPT-2 small, 124M in 148 tensors", Workload(gpt2_small())),
    _clip_and_average(),
    _narrow("bf16-state", "33M, bfloat16 state", _flat(LARGE, state_dtype="bfloat16"), (1.3, 1.15)),
    _narrow(
        "bf16-weights",
        "33M, bfloat16 weights and gradients",
        _flat(LARGE, dtype="bfloat16"),
        (),
        c.DEEPSPEED,
    ),
    _narrow(
        "bf16-all",
        "33M, all in bfloat16",
        _flat(LARGE, dtype="bfloat16", state_dtype="bfloat16"),
        (1.7, 1.3),
        c.DEEPSPEED,
        c.TORCH_FUSED,
    ),
    _narrow("int8-state", "33M, int8 state", _flat(LARGE, state_dtype="int8"), (1.3, 1)),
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
    *_sparse("adagrad"),
    *_sparse("adam"),
    *(_numpy_loop(n, 1 if n in (512, 1024) else None) for n in (256, 384, 512, 1024, 2048)),
    _torch_loop("layer", "1024² layer", "layer", 1),
    _torch_loop("transformer", "small transformer", "transformer", 1.5, batch=4),
    _torch_loop("many", "200 tensors of 32²", "deep", 3),
    *(
        _torch_loop(rule.lower(), f"{rule} on 1024²", "layer", 1, rule=rule.lower())
        for rule in ("RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta", "Lion")
    ),
    _outer(1024, 1024, 1, 5),
    _outer(1024, 1024, 8, 1.8),
    _outer(1024, 1024, 32, 1.3),
    _outer(4096, 4096, 8, 2.2, memory=True),
    _outer(4096, 4096, 32, 1.9),
    _outer(1024, 1024, 256, 0.95),
    _outer(1024, 1024, 1024, 0.95),
    _outer(1001, 777, 100, 0.95),
    _outer(4099, 10, 64, 0.95),
    _outer(13, 5003, 257, 0.95),
    _outer(64, 28, 32, 0.95),
    _outer_loop(),
    _deferred(2048, 1.35),
    _deferred(4096, 2),
    *RULE_ROWS,
    _against_itself(
        "aged",
        "1M, after 2,000 zero gradients",
        _flat(MILLION, zero_gradients=2000),
        c.PROPAGATE.on("fresh state", zero_gradients=0),
        1.1,
        c.DEEPSPEED,
        c.TORCH_FUSED,
        c.OPTAX,
    ),
    _against_itself(
        "gradient-fortran",
        "1024², Fortran-order gradient",
        Workload(((1024, 1024),), gradient_order="F"),
        c.PROPAGATE.on("matching gradient", gradient_order="C"),
        2,
    ),
    _against_itself(
        "gradient-float64",
        "1M, float64 gradient",
        _flat(MILLION, gradient_dtype="float64"),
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
