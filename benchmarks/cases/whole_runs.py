"""Whole training runs: what a user has today, and the same run with fastoptim."""

from typing import Any

from benchmarks import contenders as c
from benchmarks.cases.common import whole_run
from benchmarks.harness.row import Family, Row, Table
from benchmarks.report import layouts
from benchmarks.workloads import Workload


def _task(model: str, rule: str, lr: float, **budget: Any) -> Workload:
    return Workload(rule=rule, kind="training", options={"lr": lr}, model=model, **budget)


def _fit(name: str, title: str, factor: float, epochs: int, **options: Any) -> Row:
    """Left to stop by itself, a fit would end at an epoch that rounding decides."""
    workload = Workload(kind="training", options=options | {"max_iter": epochs})
    return whole_run(name, title, workload, c.SKLEARN, c.ESTIMATOR, factor=factor)


_ROWS = (
    whole_run(
        "demo",
        "NumPy MLP, 1.1M weights, batch 32",
        Workload(kind="training", options={"lr": 3e-4}),
        c.NUMPY_OUT,
        c.OURS,
        c.OUTER,
    ),
    _fit("sklearn", "scikit-learn MLP, (512, 512)", 1.6, 20, hidden_layer_sizes=(512, 512)),
    _fit("sklearn-default", "scikit-learn MLP, default layers", 1, 100),
    whole_run(
        "embeddings",
        "torch sparse embeddings",
        _task("embeddings", "sparseadam", 1e-2, steps=1000, batch=64),
        c.TORCH_SPARSE,
        c.ADAPTER,
    ),
    whole_run(
        "wide",
        "torch MLP, 8.5M weights, batch 8",
        _task("wide_mlp", "adamw", 3e-4, steps=150, batch=8),
        c.TORCH_FUSED,
        c.ADAPTER,
        c.DEFERRED,
    ),
    whole_run(
        "distilgpt2",
        "distilgpt2 with Adafactor",
        _task("distilgpt2", "adafactor", 1e-3, steps=10, batch=4),
        c.TORCH,
        c.ADAPTER,
        rounds=1,
    ),
    whole_run(
        "transformer",
        "torch transformer, 0.1M weights",
        _task("transformer", "adamw", 3e-3, steps=150, batch=8),
        c.TORCH_FUSED,
        c.ADAPTER,
    ),
)
NAMES = tuple(row.name for row in _ROWS)
_HEADLINE = ("recommender", "complex", "deblurring", "burgers", "demo", "sklearn-default")

FAMILY = Family(
    "runs",
    _ROWS,
    (
        Table("headline", layouts.headline, tuple(f"run-{name}" for name in _HEADLINE)),
        Table("training", layouts.whole_runs, NAMES),
    ),
)
