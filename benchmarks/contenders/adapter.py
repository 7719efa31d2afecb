"""fastoptim.torch in the place of torch.optim."""

from typing import Any

import torch

import fastoptim.torch
from benchmarks.contenders.with_torch import Torch
from benchmarks.workloads import class_for


class Adapter(Torch):
    def build(self, options: dict[str, Any]) -> torch.optim.Optimizer:
        return class_for(self.workload.rule, fastoptim.torch)(self.params, **options)


class Deferred(Adapter):
    def attach(self, model: torch.nn.Module) -> None:
        fastoptim.torch.defer_gradients(model)
