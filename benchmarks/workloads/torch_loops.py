"""Real forward and backward passes in torch, for timing a step where it is used."""

import copy
import itertools

import torch
from torch import nn

from benchmarks.contenders.with_torch import as_array
from benchmarks.workloads import Array, Workload
from benchmarks.workloads.steps import BATCHES, Factory, Stepping


class Residual(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * torch.tanh(super().forward(x))


def _transformer() -> nn.Module:
    blocks = (
        nn.TransformerEncoderLayer(128, 4, 512, dropout=0, activation="gelu", batch_first=True)
        for _ in range(4)
    )
    return nn.Sequential(*blocks, nn.Linear(128, 128))


def _three_layers(width: int) -> nn.Module:
    first, second, third = (nn.Linear(width, width) for _ in range(3))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


# Each model, and the shape of one of its inputs and of one of its targets.
MODELS = {
    "layer": (lambda: nn.Linear(1024, 1024), (1024,)),
    "transformer": (_transformer, (32, 128)),
    "deep": (lambda: nn.Sequential(*(Residual(32, 32, False) for _ in range(200))), (32,)),
    "three of 2048": (lambda: _three_layers(2048), (2048,)),
    "three of 4096": (lambda: _three_layers(4096), (4096,)),
}


class TorchLoop(Stepping):
    def __init__(self, workload: Workload, factory: Factory) -> None:
        torch.manual_seed(0)
        make, shape = MODELS[workload.model]
        self.model = make()
        batches = [torch.randn(2, workload.batch, *shape).unbind() for _ in range(BATCHES)]
        self.batches = itertools.cycle(batches)
        super().__init__(workload, factory(workload, list(self.model.parameters())))
        # The check takes its gradients from a twin that shares the weights, because reading a
        # deferred `.grad` would send the step down the ordinary path.
        shared = {id(p): nn.Parameter(p.detach()) for p in self.model.parameters()}
        self.twin = copy.deepcopy(self.model, shared)
        if sum(p.numel() for p in self.model.parameters()) > 10**7:
            self.checked_steps = 2  # As for a large step alone. More would outlast the timing.
        self.stepper.attach(self.model)

    def prepare(self) -> None:
        x, target = self.batch = next(self.batches)
        self.stepper.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(x), target).backward()

    def next_gradients(self, step: int) -> list[Array]:
        self.prepare()
        x, target = self.batch
        loss = nn.functional.mse_loss(self.twin(x), target)
        return [as_array(g) for g in torch.autograd.grad(loss, list(self.twin.parameters()))]
