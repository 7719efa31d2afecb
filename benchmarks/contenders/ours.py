"""fastoptim, through its public `step`."""

from typing import Any

import numpy as np

import fastoptim as fo
from benchmarks.contenders import Stepper
from benchmarks.workloads import CLIP_NORM, EMA, Array, SparseGradient, Workload, class_for


class Ours(Stepper):
    def __init__(self, workload: Workload, params: list[Array], **options: Any) -> None:
        options |= workload.hyperparameters
        if workload.clip_and_average:
            options |= {"clip_norm": CLIP_NORM, "ema": EMA}
        if workload.state_dtype:
            options["state_dtype"] = workload.state_dtype
        self.params = params
        self.optimizer = class_for(workload.rule, fo)(params, **options)
        if workload.report:
            self.step = lambda: self.optimizer.step(self.gradients, report=True)

    def feed(self, gradients: list[Any]) -> None:
        self.gradients = [fo.Rows(*g) if isinstance(g, SparseGradient) else g for g in gradients]

    def step(self) -> None:
        self.optimizer.step(self.gradients)

    def weights(self) -> list[Array]:
        return self.params

    def averages(self) -> list[Array]:
        with self.optimizer.averaged():
            return [p.copy() for p in self.params]


class WithOuter(Ours):
    takes_factors = True

    def step(self) -> None:
        self.optimizer.step([fo.Outer(*g) if isinstance(g, tuple) else g for g in self.gradients])


class AfterMatmul(Ours):
    """The product goes to a buffer that every step reuses."""

    takes_factors = True

    def __init__(self, workload: Workload, params: list[Array]) -> None:
        super().__init__(workload, params)
        self.products = [np.empty_like(p) for p in params]

    def step(self) -> None:
        for (a, b), product in zip(self.gradients, self.products, strict=True):
            np.matmul(a.T, b, out=product)
        self.optimizer.step(self.products)
