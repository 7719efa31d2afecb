"""torch.optim, on tensors that torch allocates, or on NumPy's memory inside a NumPy loop."""

import math
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import Stepper
from benchmarks.contenders.with_numpy import MUON_COEFFICIENTS
from benchmarks.workloads import CLIP_NORM, EMA, Array, SparseGradient, Workload, class_for

torch.sparse.check_sparse_tensor_invariants.disable()  # The default; saying so ends a warning.


def as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view("bfloat16")
    return tensor.detach().numpy()


def _shared(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Lion(torch.optim.Optimizer):
    """torch has no Lion, so this is the rule in torch's in-place operations."""

    def __init__(self, params: list[torch.Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})
        self.state.update({p: {"m": torch.zeros_like(p)} for p in params})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p]["m"]
                p.sub_(m.lerp(p.grad, 0.1).sign_(), alpha=group["lr"])
                m.lerp_(p.grad, 0.01)


class Torch(Stepper):
    """`params` are NumPy arrays, or the parameters of a model."""

    def __init__(self, workload: Workload, params: list[Any], **options: Any) -> None:
        self.workload = workload
        self.params = [
            p if torch.is_tensor(p) else torch.nn.Parameter(self._tensor(p)) for p in params
        ]
        self.optimizer = self.build(workload.hyperparameters | options)
        self.step = self.optimizer.step
        if workload.clip_and_average:
            self.sums = [torch.zeros_like(p) for p in self.params]
            self.count = 0
            self.step = self._clip_step_average

    def build(self, options: dict[str, Any]) -> torch.optim.Optimizer:
        rule = self.workload.rule
        if rule == "momentum":  # The same path as the averaged form, with the rate rescaled.
            return torch.optim.SGD(
                self.params, **options | {"lr": options["lr"] * 0.1}, momentum=0.9
            )
        if rule == "lion":
            return Lion(self.params, **options)
        if rule == "adam" and self.workload.kind == "sparse":
            self.eps_mode = "uncorrected"
            rule = "sparseadam"
        return class_for(rule, torch.optim)(self.params, **options)

    def _tensor(self, array: Array) -> torch.Tensor:
        return _shared(array) if self.workload.kind == "numpy loop" else _shared(array).clone()

    def feed(self, gradients: list[Any]) -> None:
        for p, g in zip(self.params, gradients, strict=True):
            if isinstance(g, SparseGradient):  # Uncoalesced, as an embedding's backward gives it.
                p.grad = torch.sparse_coo_tensor(_shared(g.ids)[None], _shared(g.values), p.shape)
            else:
                p.grad = self._tensor(g)

    def clipped_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.params, CLIP_NORM)
        self.optimizer.step()

    @torch.no_grad()
    def _clip_step_average(self) -> None:
        self.clipped_step()
        torch._foreach_lerp_(self.sums, self.params, 1 - EMA)  # As in swa_utils.AveragedModel.
        self.count += 1

    def weights(self) -> list[Array]:
        return [as_array(p) for p in self.params]

    def averages(self) -> list[Array]:
        return [as_array(total / (1 - EMA**self.count)) for total in self.sums]


class Checked(Torch):
    """The check of `GradScaler`, whose finding makes the fused step write nothing."""

    def __init__(self, workload: Workload, params: list[Any]) -> None:
        super().__init__(workload, params, fused=True)
        self.optimizer.found_inf, self.scale = torch.zeros(()), torch.ones(())
        self.step = self._step

    def _step(self) -> None:
        gradients, found = [p.grad for p in self.params], self.optimizer.found_inf.zero_()
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, self.scale)
        self.optimizer.step()


class NarrowMuon(Torch):
    """torch's own class, which always multiplies in bfloat16."""

    tolerance = 0.2


class Float32Muon(Torch):
    """The same operations in float32."""

    def __init__(self, workload: Workload, params: list[Any]) -> None:
        super().__init__(workload, params)
        self.momenta = [torch.zeros_like(p) for p in self.params]
        self.lr, self.step = workload.hyperparameters["lr"], self._step

    @torch.no_grad()
    def _step(self) -> None:
        a, b, c = MUON_COEFFICIENTS
        for p, m in zip(self.params, self.momenta, strict=True):
            x = p.grad.lerp(m.lerp_(p.grad, 0.05), 0.95)
            x /= x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            p.mul_(1 - self.lr * 0.1).sub_(x, alpha=self.lr * 0.2 * math.sqrt(max(p.shape)))


class ScheduleFree(Torch):
    """It normalizes `.grad` in place, so each timed step takes what the last one left there."""

    def build(self, options: dict[str, Any]) -> torch.optim.Optimizer:
        from schedulefree import AdamWScheduleFree  # The other contenders here do not need it.

        optimizer = AdamWScheduleFree(self.params, **options)
        optimizer.train()
        return optimizer
