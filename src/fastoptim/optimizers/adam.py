"""Adam, with coupled and with decoupled weight decay."""

from typing import Literal, Unpack

from fastoptim import _checks
from fastoptim._types import Nest, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import Recipe, SharedOptions

EpsMode = Literal["outside", "inside", "uncorrected"]


class Adam(Optimizer):
    """Adam, as in torch.

        m = b1*m + (1 - b1)*g;      m_hat = m/(1 - b1**t)
        v = b2*v + (1 - b2)*g*g;    v_hat = v/(1 - b2**t)
        p -= lr*m_hat/(sqrt(v_hat) + eps)

    `amsgrad` uses the largest `v` so far. `eps_mode="inside"` divides by `sqrt(v_hat + eps)`.
    `"uncorrected"` is `p -= lr*sqrt(1 - b2**t)/(1 - b1**t) * m/(sqrt(v) + eps)`, as in Keras and
    scikit-learn.
    """

    def __init__(
        self,
        params: Nest,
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
        own = {
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "bias_correction": bias_correction,
            "eps_mode": eps_mode,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(
        betas: tuple[float, float],
        eps: float,
        amsgrad: bool,
        bias_correction: bool,
        eps_mode: EpsMode,
    ) -> Recipe:
        options = {
            **_checks.betas(betas),
            "eps": _checks.positive("eps", eps),
            "amsgrad": _checks.flag("amsgrad", amsgrad),
            "bias_correction": _checks.flag("bias_correction", bias_correction),
            "eps_mode": _checks.eps_mode(eps_mode, ("outside", "inside", "uncorrected")),
        }
        state = {"m": True, "v": True, "v_max": bool(amsgrad)}
        return Recipe("adam", options, state, uses_count=bool(bias_correction))


class AdamW(Optimizer):
    """Adam with decoupled weight decay: `p *= 1 - lr*weight_decay`, then `Adam`'s update."""

    def __init__(
        self,
        params: Nest,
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
        own = {
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "bias_correction": bias_correction,
            "eps_mode": eps_mode,
            "weight_decay": weight_decay,
        }
        super().__init__(params, lr, own, shared)

    @staticmethod
    def _recipe(
        betas: tuple[float, float],
        eps: float,
        amsgrad: bool,
        bias_correction: bool,
        eps_mode: EpsMode,
    ) -> Recipe:
        recipe = Adam._recipe(betas, eps, amsgrad, bias_correction, eps_mode)
        return recipe._replace(decoupled=True)
