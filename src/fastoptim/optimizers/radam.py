"""RAdam."""

from typing import Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions


class RAdam(Optimizer):
    """Rectified Adam, as in torch. `m`, `m_hat` and `v` are Adam's.

        limit = 2/(1 - b2) - 1;    rho = limit - 2*t*b2**t/(1 - b2**t)
        r = sqrt((rho - 4)*(rho - 2)*limit/((limit - 4)*(limit - 2)*rho))
        p -= lr*m_hat * r*sqrt(1 - b2**t)/(sqrt(v) + eps)     # p -= lr*m_hat while rho <= 5

    `decoupled_weight_decay=True` decays the weights as `AdamW` does.
    """

    def __init__(
        self,
        params: Nest,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_weight_decay: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        own = {
            "betas": betas,
            "eps": eps,
            "decoupled_weight_decay": decoupled_weight_decay,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(betas: tuple[float, float], eps: float, decoupled_weight_decay: bool) -> Recipe:
        options = {**_checks.betas(betas), "eps": _checks.positive("eps", eps)}
        decoupled = _checks.flag("decoupled_weight_decay", decoupled_weight_decay)
        return Recipe(
            "radam", options, {"m": True, "v": True}, uses_count=True, decoupled=decoupled
        )
