"""Adafactor."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from fastoptim._checks import flag, non_negative, pair, within
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec

_EPSILON_OF_THE_DTYPE = -1.0


def _eps_pair(name: str, value: Any) -> tuple[float, float]:
    first, second = pair(name, value)
    first = _EPSILON_OF_THE_DTYPE if first is None else non_negative(f"{name}[0]", first)
    return first, non_negative(f"{name}[1]", second)


def _rule_options(options: Mapping[str, Any]) -> dict[str, Any]:
    eps1, eps2 = options["eps"]
    others = {name: options[name] for name in ("beta2_decay", "d", "scale_parameter")}
    return {"eps1": eps1, "eps2": eps2, **others}


class Adafactor(Optimizer):
    """Adafactor, as in torch. A matrix keeps one second moment for each row and each column.

        w = t**beta2_decay
        row_var += w*(mean(g*g, axis=-1) - row_var)
        col_var += w*(mean(g*g, axis=-2) - col_var)
        v = row_var @ col_var/max(mean(row_var), eps1)      # a vector: v += w*(g*g - v)
        u = g/sqrt(max(v, eps1**2))
        size = max(eps2, rms(p))*min(lr, 1/sqrt(t))
        p = p*(1 - lr*weight_decay) - size*u/max(1, rms(u)/d)

    The matrices of a parameter with more axes are its last two.

    Args:
        lr: The largest step, relative to the weights' root mean square.
        beta2_decay: At most 0. The lower it is, the longer the moments remember.
        eps: `eps1`, where None is the epsilon of the arithmetic's dtype, and `eps2`.
        d: Clips the update's root mean square. At least 1.
        scale_parameter: If false, `size` is `lr`, and `eps1**2` is the floor of `mean(row_var)`
            too. With `eps=(1e-15, 0)` that is transformers' Adafactor as its `Trainer` builds it.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Adafactor(params, lr=1e-2)
    opt.step(grads)
    ```

    From Shazeer and Stern, [Adafactor: Adaptive Learning Rates with Sublinear Memory
    Cost](https://arxiv.org/abs/1804.04235).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-2,
        *,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        scale_parameter: bool = True,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "adafactor",
        {
            "beta2_decay": within(-math.inf, 0),
            "eps": _eps_pair,
            "d": within(1, math.inf),
            "scale_parameter": flag,
        },
        (
            Slot("variance", "variance", when="ndim < 2"),
            Slot("row_var", "row_var", when="ndim >= 2", extent="matrix_row", format="full"),
            Slot("col_var", "col_var", when="ndim >= 2", extent="matrix_column", format="full"),
        ),
        uses_count=True,
        decoupled=True,
        by_rank=True,
        rule_options=_rule_options,
        takes_complex=False,
    )
