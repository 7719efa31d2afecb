"""Adam, with coupled and with decoupled weight decay."""

from typing import Literal, Unpack

from fastoptim._checks import decay_pair, flag, one_of, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec

EpsMode = Literal["outside", "inside", "uncorrected"]


class Adam(Optimizer):
    """Adam, as in torch.

        m = b1*m + (1 - b1)*g;      m_hat = m/(1 - b1**t)
        v = b2*v + (1 - b2)*g*g;    v_hat = v/(1 - b2**t)
        p -= lr*m_hat/(sqrt(v_hat) + eps)

    Args:
        betas: `b1` and `b2`, each at least 0 and below 1.
        eps: Keeps the denominator positive.
        amsgrad: Uses the largest `v` so far.
        bias_correction: If false, `m_hat` is `m` and `v_hat` is `v`.
        eps_mode: `"inside"` divides by `sqrt(v_hat + eps)`. `"uncorrected"` is `p -= lr*sqrt(1 -
            b2**t)/(1 - b1**t) * m/(sqrt(v) + eps)`, as in Keras and scikit-learn.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Adam(params, lr=1e-3)
    opt.step(grads)
    ```

    From Kingma and Ba, [Adam: A Method for Stochastic
    Optimization](https://arxiv.org/abs/1412.6980).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
        bias_correction: bool = True,
        eps_mode: EpsMode = "outside",
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "adam",
        {
            "betas": decay_pair,
            "eps": positive,
            "amsgrad": flag,
            "bias_correction": flag,
            "eps_mode": one_of("outside", "inside", "uncorrected"),
        },
        (
            Slot("m", "exp_avg"),
            Slot("v", "exp_avg_sq"),
            Slot("v_max", "max_exp_avg_sq", when="amsgrad"),
        ),
        uses_count="bias_correction",
    )


class AdamW(Optimizer):
    """Adam with decoupled weight decay: `p *= 1 - lr*weight_decay`, then `Adam`'s update.

    It takes `Adam`'s arguments, but `weight_decay` is 0.01 by default.

    ```python
    opt = fastoptim.AdamW(params, lr=1e-3, weight_decay=0.1)
    opt.step(grads)
    ```

    From Loshchilov and Hutter, [Decoupled Weight Decay
    Regularization](https://arxiv.org/abs/1711.05101).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
        bias_correction: bool = True,
        eps_mode: EpsMode = "outside",
        weight_decay: float = 1e-2,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Adam._spec._replace(decoupled=True)
