"""The contenders. A module here imports one library, and runs in a process of its own."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.workloads import Array


class Stepper:
    """One library's optimizer, built from a workload and the first weights, which it may keep."""

    step: Callable[[], object]
    eps_mode: str | None = None  # Set where the library's formula is not the reference's default.
    formula: Callable[..., None] | None = None  # Replaces the reference, where no option fits.
    tolerance: float | None = None  # As a share of the typical move, for narrow arithmetic.
    takes_factors = False  # Whether a NumPy loop leaves the gradient's product to the step.

    def attach(self, model: Any) -> None:
        """Is given the model of a torch loop, before its first forward pass."""

    def feed(self, gradients: list[Any]) -> None:
        """Sets the gradients of the steps that follow."""
        raise NotImplementedError

    def weights(self) -> list[Array]:
        raise NotImplementedError

    def averages(self) -> list[Array]:
        """The bias-corrected average of the weights, if the workload keeps one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Contender:
    """Names a class for a worker to build: a `Stepper`, or a `Trial` that checks its own result.

    A stepper is given the workload, the weights and `options`; a trial the workload and `options`.
    """

    name: str
    module: str
    factory: str
    options: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)  # To the row's workload.
    # A new process for each row, so that variants of ours, which are compared to within a few
    # percent, have the same history of allocations. The others share one for each module.
    own_process: bool = False
    tunes_itself: bool = False  # Its set-up times things, so nothing may run beside it.
    threads: int | None = None  # fastoptim's, in its own process. None is the run's count.
    install: str | None = None  # A folder with another fastoptim, to import in place of this one.
    environment: dict[str, str] = field(default_factory=dict)  # Variables for its process.

    @classmethod
    def of(cls, name: str, factory: type, **options: Any) -> "Contender":
        """A contender for a class that is defined beside its rows."""
        return cls(name, factory.__module__, factory.__name__, options)

    def on(self, label: str, **changes: Any) -> "Contender":
        """The same contender on a variant of the row's workload."""
        return replace(self, name=f"{self.name}, {label}", changes=changes)

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module), self.factory)


def _in(module: str) -> str:
    return f"{__name__}.{module}"


OURS = Contender("fastoptim", _in("ours"), "Ours", own_process=True)
PROPAGATE = replace(OURS, name="fastoptim, propagate", options={"nonfinite": "propagate"})
ONE_THREAD = replace(PROPAGATE, name="fastoptim, propagate, 1 thread", threads=1)
OUTER = replace(OURS, name="fo.Outer", factory="WithOuter")
MATMUL = replace(OURS, name="matmul + our step", factory="AfterMatmul")
ADAPTER = Contender("fastoptim.torch", _in("adapter"), "Adapter")
DEFERRED = replace(ADAPTER, name="defer_gradients", factory="Deferred")
ESTIMATOR = Contender("fastoptim.sklearn", _in("with_sklearn"), "Ours", own_process=True)
SKLEARN = replace(ESTIMATOR, name="scikit-learn", factory="Theirs")
LIMIT = Contender("limit", _in("limit"), "Limit", tunes_itself=True)
PYTHON = Contender("pure Python", _in("pure_python"), "PurePython")
REFERENCE = Contender("fo.reference", _in("with_numpy"), "Reference")
NUMPY = Contender("NumPy", _in("with_numpy"), "Textbook")
NUMPY_OUT = Contender("NumPy out=", _in("with_numpy"), "InPlace")
NUMPY_SPARSE = Contender("NumPy add.at", _in("with_numpy"), "Sparse")
NUMBA = Contender("numba", _in("with_numba"), "Numba")
TORCH = Contender("torch default", _in("with_torch"), "Torch")
TORCH_FOREACH = replace(TORCH, name="torch foreach", options={"foreach": True})
TORCH_FUSED = replace(TORCH, name="torch fused", options={"fused": True})
TORCH_CHECKED = replace(TORCH, name="torch check + fused", factory="Checked")
TORCH_SPARSE = replace(TORCH, name="torch sparse")
TORCH_MUON = replace(TORCH, name="torch (bfloat16)", factory="NarrowMuon")
TORCH_FLOAT32_MUON = replace(TORCH, name="torch operations", factory="Float32Muon")
SCHEDULEFREE = replace(TORCH, name="schedulefree", factory="ScheduleFree")
SCHEDULEFREE_LOOP = replace(SCHEDULEFREE, name="schedulefree loop", options={"foreach": False})
OPTAX = Contender("optax", _in("with_optax"), "Optax")
OPTAX_SYNC = Contender("optax sync", _in("with_optax_sync"), "Optax")
OPTAX_CHECKED = replace(OPTAX_SYNC, name="optax.apply_if_finite", options={"checks": True})
BITSANDBYTES = Contender("bitsandbytes", _in("with_bitsandbytes"), "Bitsandbytes")
DEEPSPEED = Contender("DeepSpeed", _in("with_deepspeed"), "DeepSpeed")
