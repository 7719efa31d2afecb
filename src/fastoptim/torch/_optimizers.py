"""The replacements. torch's classes supply the signatures, the defaults and their checks."""

from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim import _checks, optimizers
from fastoptim.optimizers.muon import MATRIX_SPEC
from fastoptim.torch import _momentum
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import TorchSpec
from fastoptim.torch._tensors import as_plain
from fastoptim.torch._update import Update


class SGD(Adapter, optim.SGD):
    """`torch.optim.SGD` as one compiled pass."""

    _spec = TorchSpec(
        optimizers.SGD._spec._replace(variant=_momentum.variant),
        count="none",
        gradients=("dense", "sparse"),
        lr_in_velocity=False,
    )

    def _prepare(self, update: Update) -> None:
        if update.group["momentum"]:
            _momentum.prepare(update)


class RMSprop(Adapter, optim.RMSprop):
    """`torch.optim.RMSprop` as one compiled pass."""

    _spec = TorchSpec(optimizers.RMSprop._spec, eps_mode="outside")


class Adam(Adapter, optim.Adam):
    """`torch.optim.Adam` as one compiled pass."""

    _spec = TorchSpec(
        optimizers.Adam._spec._replace(
            options={**optimizers.Adam._spec.options, "decoupled_weight_decay": _checks.flag},
            decoupled="decoupled_weight_decay",
        ),
        bias_correction=True,
        eps_mode="outside",
    )


class AdamW(Adam, optim.AdamW):
    """`torch.optim.AdamW` as one compiled pass."""

    _spec = Adam._spec


class SparseAdam(Adapter, optim.SparseAdam):
    """`torch.optim.SparseAdam` as one compiled pass over the rows that have a gradient."""

    _spec = TorchSpec(
        optimizers.Adam._spec,
        count="int",
        gradients=("sparse",),
        amsgrad=False,
        bias_correction=True,
        eps_mode="uncorrected",
    )


class Adamax(Adapter, optim.Adamax):
    """`torch.optim.Adamax` as one compiled pass."""

    _spec = TorchSpec(optimizers.Adamax._spec)


class NAdam(Adapter, optim.NAdam):
    """`torch.optim.NAdam` as one compiled pass."""

    _spec = TorchSpec(optimizers.NAdam._spec)


class RAdam(Adapter, optim.RAdam):
    """`torch.optim.RAdam` as one compiled pass."""

    _spec = TorchSpec(optimizers.RAdam._spec)


class Adadelta(Adapter, optim.Adadelta):
    """`torch.optim.Adadelta` as one compiled pass."""

    _spec = TorchSpec(optimizers.Adadelta._spec)


class Adafactor(Adapter, optim.Adafactor):
    """`torch.optim.Adafactor`, with no temporary of the parameter's size."""

    _spec = TorchSpec(optimizers.Adafactor._spec)


class Muon(Adapter, optim.Muon):
    """`torch.optim.Muon`, with its products in float32, or float64 for float64 weights."""

    _spec = TorchSpec(MATRIX_SPEC, count="none")


class _LAMBArguments(optim.Optimizer):
    """Stands in for the class that torch does not have."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"maximize": maximize})


class LAMB(Adapter, _LAMBArguments):
    """`fastoptim.LAMB` for tensors: Adam with each parameter's step scaled to its norm."""

    _spec = TorchSpec(optimizers.LAMB._spec)


class _LionArguments(optim.Optimizer):
    """Stands in for the class that torch does not have."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        own = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, own | {"foreach": foreach, "fused": fused})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """For parameters on other devices."""
        for group in self.param_groups:
            (beta1, beta2), lr = group["betas"], group["lr"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=torch.tensor(0.0, device="cpu"), exp_avg=torch.zeros_like(p))
                weight, m, g = map(as_plain, (p, state["exp_avg"], p.grad))
                g = -g if group["maximize"] else g
                weight.mul_(1 - lr * group["weight_decay"]).sub_(lr * m.lerp(g, 1 - beta1).sign_())
                m.lerp_(g, 1 - beta2)
                state["step"] += 1


class Lion(Adapter, _LionArguments):
    """`fastoptim.Lion` for tensors: the sign of a blend of momentum and gradient, with decoupled
    weight decay."""

    _spec = TorchSpec(optimizers.Lion._spec)
