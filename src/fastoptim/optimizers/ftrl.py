"""FTRL-Proximal."""

from typing import Unpack

from fastoptim._checks import non_negative
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class FTRL(Optimizer):
    """FTRL-Proximal: Adagrad's rates, with an L1 penalty that leaves weights at exactly 0.

        z += g - (sqrt(n + g*g) - sqrt(n))/lr * p       # z starts at -p*beta/lr
        n += g*g
        p = 0 if |z| <= l1 else -(z - sign(z)*l1)/((beta + sqrt(n))/lr + l2)

    The penalties are weighed against the sum of all gradients so far, not against one step's. So a
    weight stays at 0 until its gradients add up to more than `l1`.

    In place of `z` it keeps `r = -z - p*(beta + sqrt(n))/lr`. So it goes on from weights that you
    edit, and a new `lr` changes only the size of later steps.

    Args:
        beta: Keeps the first steps of each weight small.
        l1: The strength of the penalty `sum(abs(p))`.
        l2: The strength of the penalty `sum(p*p)/2`.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.FTRL(params, lr=0.1, l1=1.0)
    opt.step(grads)
    ```

    From algorithm 1 of McMahan et al., [Ad Click Prediction: a View from the
    Trenches](https://doi.org/10.1145/2487575.2488200).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 0.1,
        *,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "ftrl",
        dict.fromkeys(("beta", "l1", "l2"), non_negative),
        # Narrow rounding of `r` would carry weights across the threshold without a gradient.
        (Slot("n", "sum"), Slot("r", "penalty_grad", format="full")),
    )
