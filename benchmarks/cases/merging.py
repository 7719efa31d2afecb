"""Sparse gradients with many ids: narrow rows, pooled bags, and a linear model on CSR batches."""

from dataclasses import replace

from benchmarks.cases.common import MILLION, whole_run
from benchmarks.contenders import Contender
from benchmarks.harness.row import Family, Row, Table, Target
from benchmarks.report import layouts
from benchmarks.workloads import Workload


def _in(module: str, name: str, factory: str, **options: bool) -> Contender:
    return Contender(name, f"benchmarks.workloads.{module}", factory, options)


_OURS = _in("merging", "fastoptim", "Ours")
_BORROWING = _in("merging", "copy=False", "Ours", copy=False)
_NUMBA = _in("merging", "numba", "Numba")
_PLAIN = (_in("merging", "np.unique", "Unique"), _in("merging", "dense step", "DenseStep"))
_ADD_AT = _in("merging", "np.add.at", "AddAt")

_HEIGHTS = {1: MILLION, 8: MILLION, 64: 250_000}
_COUNTS = {"1k": 1000, "30k": 30_000, "1m": MILLION}
_SPREADS = ("uniform", "skewed")


def _merging(rule: str, width: int, count: str, spread: str) -> Row:
    shape = (_HEIGHTS[width], width)[: 1 + (width > 1)]
    workload = Workload((shape,), rule, "custom", {"is_skewed": spread == "skewed"})
    if rule == "sgd":
        target = Target(_ADD_AT.name, (_ADD_AT,), 2.5, at_most=True, subject=_OURS)
    else:
        target = Target("the plain way", _PLAIN, 2 if count == "1m" else 1.3, subject=_OURS)
    return Row(
        f"ids-{rule}-{width}-{count}-{spread}",
        f"{'SGD' if rule == 'sgd' else 'Adagrad'}, {_COUNTS[count]:,} {spread} ids in "
        + " x ".join(f"{length:,}" for length in shape),
        replace(workload, batch=_COUNTS[count]),
        (_OURS, _BORROWING, *target.rivals, _NUMBA),
        (target,),
        target.rivals,
        seconds=0.02,
        rounds=5,
    )


def _bags(batch: int, spread: str) -> Row:
    ours = _in("bags", "defer_gradients", "Ours")
    undeferred = _in("bags", "fastoptim.torch", "Ours", defers=False)
    peer = replace(_in("bags", "FBGEMM", "Fbgemm"), own_process=True)
    options = {"is_skewed": spread == "skewed"}
    return Row(
        f"bags-{batch}-{spread}",
        f"torch iteration, {batch:,} bags of 20 {spread} ids in 1M x 64",
        Workload(((MILLION, 64),), "adagrad", "custom", options, batch=batch),
        (ours, peer, undeferred),
        (Target(peer.name, (peer,), 1, subject=ours),),
        (peer,),
    )


def _linear_model() -> Row:
    row = whole_run(
        "ftrl",
        "L1 logistic regression, 100,000 x 262,144 CSR",
        Workload(rule="ftrl", kind="training"),
        _in("sparse_linear", "SGDClassifier", "Sklearn"),
        _in("sparse_linear", "fastoptim", "Ours"),
        factor=1.5,
        lower_loss_passes=True,
    )
    return replace(row, contenders=(*row.contenders, _in("sparse_linear", "numba", "Numba")))


_ROWS = (
    *(_merging("adagrad", w, n, s) for w in _HEIGHTS for n in _COUNTS for s in _SPREADS),
    *(_merging("sgd", 1, n, s) for n in _COUNTS for s in _SPREADS),
    *(_bags(batch, spread) for batch in (512, 2048) for spread in _SPREADS),
    _linear_model(),
)
_PUBLISHED = (
    *("ids-adagrad-1-1k-uniform", "ids-adagrad-1-30k-skewed", "ids-adagrad-1-1m-uniform"),
    *("ids-adagrad-8-30k-skewed", "ids-adagrad-64-30k-skewed", "ids-sgd-1-30k-uniform"),
    *("bags-512-uniform", "bags-2048-skewed", "run-ftrl"),
)

FAMILY = Family("merging", _ROWS, (Table("merging", layouts.beside_numba, _PUBLISHED),))
