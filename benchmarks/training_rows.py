"""The rows for whole training runs: what a user has today, and the same run with fastoptim."""

from dataclasses import replace
from typing import Any

from benchmarks import contenders as c
from benchmarks.contenders import Contender
from benchmarks.row import Row, Target
from benchmarks.workloads import Workload


def _run(
    name: str,
    title: str,
    workload: Workload,
    before: Contender,
    *after: Contender,
    factor: float = 0.95,
    rounds: int = 7,
) -> Row:
    before, *ours = (replace(x, own_process=True) for x in (before, *after))
    targets = tuple(Target(before.name, (before,), factor, subject=x) for x in ours)
    return Row(f"run-{name}", title, workload, (*ours, before), targets, (before,), rounds=rounds)


def _task(model: str, rule: str, lr: float, **budget: Any) -> Workload:
    return Workload(rule=rule, kind="training", options={"lr": lr}, model=model, **budget)


TRAINING_ROWS = (
    _run(
        "demo",
        "NumPy MLP, 1.1M weights, batch 32",
        Workload(kind="training", options={"lr": 3e-4}),
        c.NUMPY_OUT,
        c.OURS,
        c.OUTER,
    ),
    _run(
        "sklearn",
        "scikit-learn MLP, (512, 512)",
        Workload(kind="training"),
        c.SKLEARN,
        c.ESTIMATOR,
        factor=1.6,
    ),
    _run(
        "embeddings",
        "torch sparse embeddings",
        _task("embeddings", "sparseadam", 1e-2, steps=1000, batch=64),
        c.TORCH_SPARSE,
        c.ADAPTER,
    ),
    _run(
        "wide",
        "torch MLP, 8.5M weights, batch 8",
        _task("wide_mlp", "adamw", 3e-4, steps=150, batch=8),
        c.TORCH_FUSED,
        c.ADAPTER,
        c.DEFERRED,
    ),
    _run(
        "distilgpt2",
        "distilgpt2 with Adafactor",
        _task("distilgpt2", "adafactor", 1e-3, steps=10, batch=4),
        c.TORCH,
        c.ADAPTER,
        rounds=1,
    ),
    _run(
        "transformer",
        "torch transformer, 0.1M weights",
        _task("transformer", "adamw", 3e-3, steps=150, batch=8),
        c.TORCH_FUSED,
        c.ADAPTER,
    ),
)
