"""Steps on a few rows of a table."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.cases.common import BOTH
from benchmarks.harness.row import Family, Row, Target
from benchmarks.workloads import Workload


def _sparse(rule: str) -> tuple[Row, Row]:
    peers = (c.NUMPY_SPARSE, c.TORCH_SPARSE)
    targets = (Target("NumPy", (c.NUMPY_SPARSE,), 10), Target("torch", (c.TORCH_SPARSE,), 5))
    workload = Workload(((60_000, 32),), rule, "sparse")
    name, title = f"sparse-{rule}", f"sparse {rule.title()}, 256 ids in"
    tall = replace(workload, shapes=((600_000, 32),))
    short = c.PROPAGATE.on("60,000 rows", shapes=workload.shapes)
    return (
        Row(name, f"{title} 60,000 x 32", workload, (*BOTH, *peers), targets, peers),
        Row(f"{name}-tall", f"{title} 600,000 x 32", tall, (*BOTH, short, *peers), (), peers),
    )


FAMILY = Family("sparse", (*_sparse("adagrad"), *_sparse("adam")))
