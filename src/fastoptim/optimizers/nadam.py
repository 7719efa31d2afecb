"""NAdam."""

from typing import Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as in torch. `m`, `v` and `v_hat` are Adam's.

        mu(t) = b1*(1 - 0.96**(t*momentum_decay)/2);    P(t) = mu(1)*...*mu(t)
        m_hat = mu(t + 1)*m/(1 - P(t + 1)) + (1 - mu(t))*g/(1 - P(t))
        p -= lr*m_hat/(sqrt(v_hat) + eps)

    `decoupled_weight_decay=True` decays the weights as `AdamW` does.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 2e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {
            "betas": betas,
            "eps": eps,
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(
        betas: tuple[float, float], eps: float, momentum_decay: float, decoupled_weight_decay: bool
    ) -> Recipe:
        options = {
            **_checks.betas(betas),
            "eps": _checks.positive("eps", eps),
            "momentum_decay": _checks.non_negative("momentum_decay", momentum_decay),
        }
        decoupled = _checks.flag("decoupled_weight_decay", decoupled_weight_decay)
        return Recipe(
            "nadam", options, {"m": True, "v": True}, uses_count=True, decoupled=decoupled
        )
