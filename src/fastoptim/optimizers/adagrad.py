"""Adagrad."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

from fastoptim._checks import flag, non_negative, one_of, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec

_SUM = Slot("s", "sum", initial="initial_accumulator_value")


def _variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    if not options["rowwise"] or options["ndim"] < 2:
        return spec
    by_row = _SUM._replace(extent="row", format="full")
    return spec._replace(rule="rowwise_adagrad", slots=(by_row,))


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far.

        s += g*g                                # s starts at initial_accumulator_value
        p -= lr/(1 + (t - 1)*lr_decay) * g/(sqrt(s) + eps)

    Args:
        eps: Keeps the denominator positive.
        lr_decay: Lowers the rate with each update.
        initial_accumulator_value: Where `s` starts.
        eps_mode: `"inside"` divides by `sqrt(s + eps)`, as optax and Keras do.
        rowwise: Keeps one `s` for each index of the first axis, and adds the row's `mean(g*g)` to
            it, as FBGEMM does for embedding tables.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Adagrad(params, lr=0.1)
    opt.step(grads)
    ```

    From Duchi, Hazan and Singer, [Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization](http://jmlr.org/papers/v12/duchi11a.html).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-2,
        *,
        eps: float = 1e-10,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps_mode: Literal["outside", "inside"] = "outside",
        rowwise: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "adagrad",
        {
            "eps": positive,
            "lr_decay": non_negative,
            "initial_accumulator_value": non_negative,
            "eps_mode": one_of("outside", "inside"),
            "rowwise": flag,
        },
        (_SUM,),
        uses_count="lr_decay",
        variant=_variant,
        by_rank=True,
        rule_options=lambda options: {k: v for k, v in options.items() if k != "rowwise"},
    )
