"""Lion."""

from typing import Unpack

from fastoptim._checks import decay_pair
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class Lion(Optimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay.

        p *= 1 - lr*weight_decay
        p -= lr*sign(b1*m + (1 - b1)*g)
        m = b2*m + (1 - b2)*g

    optax has the same rule, but a default `weight_decay` of 1e-3.

    Args:
        betas: `b1` and `b2`, each at least 0 and below 1.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Lion(params, lr=1e-4, weight_decay=0.1)
    opt.step(grads)
    ```

    From Chen et al., [Symbolic Discovery of Optimization
    Algorithms](https://arxiv.org/abs/2302.06675).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-4,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec("lion", {"betas": decay_pair}, (Slot("m", "exp_avg"),), decoupled=True)
