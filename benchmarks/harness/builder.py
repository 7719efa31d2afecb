"""Sets a contender up on a workload."""

from dataclasses import replace
from typing import Any

from benchmarks.contenders import Contender, Stepper
from benchmarks.harness.timing import Trial
from benchmarks.workloads import Workload
from benchmarks.workloads.steps import Dense, Factored, Import, NumpyLoop, Sparse, Whole
from benchmarks.workloads.training import Demo, TorchTask

_TRIALS = {
    "dense": Dense,
    "whole": Whole,
    "sparse": Sparse,
    "factors": Factored,
    "numpy loop": NumpyLoop,
}


def build(contender: Contender, workload: Workload) -> Trial:
    """Returns a trial whose result has been checked."""
    workload, loaded = replace(workload, **contender.changes), contender.load()

    def factory(workload: Workload, params: list[Any]) -> Stepper:
        return loaded(workload, params, **contender.options)

    trial: Trial
    if workload.kind == "import":
        trial = Import(workload, contender.options["module"])
    elif issubclass(loaded, Trial):
        trial = loaded(workload, **contender.options)
    elif workload.kind == "training":
        trial = (TorchTask if workload.model else Demo)(workload, factory)
    elif workload.kind == "torch loop":
        from benchmarks.workloads.torch_loops import TorchLoop  # Only these trials may need torch.

        trial = TorchLoop(workload, factory)
    else:
        trial = _TRIALS[workload.kind](workload, factory)
    trial.check()
    return trial
