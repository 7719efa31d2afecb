"""Real forward and backward passes in torch, for timing a step where it is used."""

import itertools

import torch
from torch import nn

from benchmarks.contenders.with_torch import as_array
from benchmarks.trials import BATCHES, Factory, Stepping
from benchmarks.workloads import Array, Workload


class Residual(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * torch.tanh(super().forward(x))


def _transformer() -> nn.Module:
    blocks = (
        nn.TransformerEncoderLayer(128, 4, 512, dropout=0, activation="gelu", batch_first=True)
        for _ in range(4)
    )
    return nn.Sequential(*blocks, nn.Linear(128, 128))


# Each model, and the shape of one of its inputs and of one of its targets.
MODELS = {
    "layer": (lambda: nn.Linear(1024, 1024), (1024,)),
    "transformer": (_transformer, (32, 128)),
    "deep": (lambda: nn.Sequential(*(Residual(32, 32, False) for _ in range(200))), (32,)),
}


class TorchLoop(Stepping):
    def __init__(self, workload: Workload, factory: Factory) -> None:
        torch.manual_seed(0)
        make, shape = MODELS[workload.model]
        self.model = make()
        batches = [torch.randn(2, workload.batch, *shape).unbind() for _ in range(BATCHES)]
        self.batches = itertools.cycle(batches)
        super().__init__(workload, factory(workload, list(self.model.parameters())))

    def prepare(self) -> None:
        x, target = next(self.batches)
        self.stepper.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(x), target).backward()

    def next_gradients(self, step: int) -> list[Array]:
        self.prepare()
        return [as_array(p.grad) for p in self.model.parameters()]
