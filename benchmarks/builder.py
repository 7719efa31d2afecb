"""Sets a contender up on a workload."""

from dataclasses import replace
from typing import Any

from benchmarks.contenders import Contender, Stepper
from benchmarks.timing import Trial
from benchmarks.training import Demo, TorchTask
from benchmarks.trials import Dense, Factored, Import, NumpyLoop, Sparse, Whole
from benchmarks.workloads import Workload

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
        trial = loaded(workload)
    elif workload.kind == "training":
        trial = (TorchTask if workload.model else Demo)(workload, factory)
    elif workload.kind == "torch loop":
        from benchmarks.torch_loops import TorchLoop  # Only these trials may need torch.

        trial = TorchLoop(workload, factory)
    else:
        trial = _TRIALS[workload.kind](workload, factory)
    trial.check()
    return trial
