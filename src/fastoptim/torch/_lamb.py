"""LAMB, which torch does not have."""

from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from fastoptim import optimizers
from fastoptim.torch._adapter import Adapter
from fastoptim.torch._groups import TorchSpec


class _Arguments(optim.Optimizer):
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


class LAMB(Adapter, _Arguments):
    """Adam with each parameter's step scaled to its norm. `fastoptim.LAMB` has the formula and the
    arguments. Give biases and norms' gains a group with `"adamw": True`.

    ```python
    optimizer = fastoptim.torch.LAMB(model.parameters(), lr=1e-3, weight_decay=0.01)
    model(x).sum().backward()
    optimizer.step()
    ```

    From You et al., [Large Batch Optimization for Deep Learning: Training BERT in 76
    minutes](https://arxiv.org/abs/1904.00962).
    """

    _spec = TorchSpec(optimizers.LAMB._spec)
