"""Lion, which torch does not have."""

from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim import optimizers
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import TorchSpec
from fastoptim.torch._tensors import as_real


class _Arguments(optim.Optimizer):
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
                weight, m, g = map(as_real, (p, state["exp_avg"], p.grad))
                g = -g if group["maximize"] else g
                weight.mul_(1 - lr * group["weight_decay"]).sub_(lr * m.lerp(g, 1 - beta1).sign_())
                m.lerp_(g, 1 - beta2)
                state["step"] += 1


class Lion(Adapter, _Arguments):
    """Steps by the sign of a blend of momentum and gradient. `fastoptim.Lion` has the formula and
    the arguments. `foreach` and `fused` change nothing.

    ```python
    optimizer = fastoptim.torch.Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
    model(x).sum().backward()
    optimizer.step()
    ```

    From Chen et al., [Symbolic Discovery of Optimization
    Algorithms](https://arxiv.org/abs/2302.06675).
    """

    _spec = TorchSpec(optimizers.Lion._spec)
