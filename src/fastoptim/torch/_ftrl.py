"""FTRL-Proximal, which torch does not have."""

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
        lr: float | Tensor = 0.1,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        own = {"lr": lr, "beta": beta, "l1": l1, "l2": l2, "weight_decay": weight_decay}
        super().__init__(params, own | {"maximize": maximize})


class FTRL(Adapter, _Arguments):
    """Adagrad's rates, with an L1 penalty that leaves weights at exactly 0. `fastoptim.FTRL` has
    the formula and the arguments. A sparse gradient steps its own entries alone.

    ```python
    optimizer = fastoptim.torch.FTRL(model.parameters(), lr=0.1, l1=1.0)
    model(x).sum().backward()
    optimizer.step()
    ```

    From algorithm 1 of McMahan et al., [Ad Click Prediction: a View from the
    Trenches](https://doi.org/10.1145/2487575.2488200).
    """

    _spec = TorchSpec(optimizers.FTRL._spec, gradients=("dense", "sparse"))
