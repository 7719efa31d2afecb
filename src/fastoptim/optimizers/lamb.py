"""LAMB."""

from collections.abc import Mapping
from typing import Any, Unpack

from fastoptim._checks import decay_pair, flag, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


def _variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    own = {"betas": options["betas"], "eps": options["eps"]}
    if not options["adamw"]:
        return spec._replace(rule_options=lambda _: own)
    plain = {"amsgrad": False, "bias_correction": True, "eps_mode": 0}
    return spec._replace(rule="adam", rule_options=lambda _: own | plain)


class LAMB(Optimizer):
    """Adam with each parameter's step scaled to its norm, as in optax.

    `m_hat` and `v_hat` are Adam's. The ratio of the norms is 1 if either is 0.

        u = m_hat/(sqrt(v_hat) + eps) + weight_decay*p
        p -= lr*norm(p)/norm(u) * u

    Args:
        lr: The size of a step, relative to the parameter's norm.
        betas: `b1` and `b2`, each at least 0 and below 1.
        eps: Keeps the denominator positive.
        adamw: Leaves out the ratio of the norms, which gives `AdamW`. It is meant for a group of
            biases and norms' gains: a bias that starts near 0 would otherwise barely move.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.LAMB(params, lr=1e-3, weight_decay=0.01)
    opt.step(grads)
    ```

    From You et al., [Large Batch Optimization for Deep Learning: Training BERT in 76
    minutes](https://arxiv.org/abs/1904.00962).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adamw: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "lamb",
        {"betas": decay_pair, "eps": positive, "adamw": flag},
        (Slot("m", "exp_avg"), Slot("v", "exp_avg_sq")),
        uses_count=True,
        decoupled=True,
        variant=_variant,
    )
