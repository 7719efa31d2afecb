"""What several families use to make their rows."""

from dataclasses import replace

from benchmarks import contenders as c
from benchmarks.contenders import Contender
from benchmarks.harness.row import Row, Target
from benchmarks.workloads import Workload

MILLION = 1_000_000
LARGE = 33 * MILLION

BOTH = (c.OURS, c.PROPAGATE)  # Our step with and without its check for non-finite gradients.


def torch_forms(rule: str) -> tuple[Contender, ...]:
    """Each implementation of the rule that torch has, the fastest first."""
    if rule == "lion":
        return (replace(c.TORCH, name="torch operations"),)
    fused = rule in ("adam", "adamw", "adagrad", "momentum")
    return (c.TORCH_FUSED,) * fused + (c.TORCH_FOREACH, c.TORCH)


def dense_peers(workload: Workload) -> tuple[Contender, ...]:
    """The libraries that can take this step. DeepSpeed lacks float64, RMSprop and momentum."""
    deepspeed = workload.rule in ("adam", "adagrad") and workload.dtype != "float64"
    first, *others = torch_forms(workload.rule)
    optax = (c.OPTAX, c.OPTAX_SYNC) if workload.size < 10 * MILLION else (c.OPTAX,)
    return (c.DEEPSPEED,) * deepspeed + (first, *optax, *others, c.NUMPY_OUT, c.NUMPY)


def vector(size: int, **options: object) -> Workload:
    return Workload(((size,),), **options)


def without(row: Row, *dropped: Contender) -> Row:
    def kept(contenders: tuple[Contender, ...]) -> tuple[Contender, ...]:
        return tuple(x for x in contenders if x not in dropped)

    targets = tuple(replace(target, rivals=kept(target.rivals)) for target in row.targets)
    return replace(row, contenders=kept(row.contenders), peers=kept(row.peers), targets=targets)


def against_itself(
    name: str, title: str, workload: Workload, usual: Contender, factor: float, *others: Contender
) -> Row:
    """A row in which our step may take at most `factor` times as long as in its `usual` case."""
    target = Target(
        usual.name.removeprefix(f"{c.PROPAGATE.name}, "), (usual,), factor, at_most=True
    )
    return Row(name, title, workload, (*BOTH, usual, *others), (target,), others, repeats=2)


def whole_run(
    name: str,
    title: str,
    workload: Workload,
    before: Contender,
    *after: Contender,
    factor: float = 0.95,
    rounds: int = 7,
    lower_loss_passes: bool = False,
) -> Row:
    """A training run in which each of `after` must be `factor` times as fast as `before`."""
    before, *ours = (replace(x, own_process=True) for x in (before, *after))
    targets = tuple(Target(before.name, (before,), factor, subject=x) for x in ours)
    row = Row(f"run-{name}", title, workload, (*ours, before), targets, (before,))
    return replace(row, rounds=rounds, lower_loss_passes=lower_loss_passes)
