"""RMSprop."""

from typing import Literal, Unpack

from fastoptim._checks import decay, flag, fraction, one_of, positive
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec


class RMSprop(Optimizer):
    """Divides by the root of an exponentially weighted average of the squared gradients.

        s = alpha*s + (1 - alpha)*g*g
        p -= lr*g/(sqrt(s) + eps)

    Args:
        alpha: How much of `s` is kept at a step.
        eps: Keeps the denominator positive.
        momentum: If positive, `b = momentum*b + g/(sqrt(s) + eps)` and `p -= lr*b`.
        centered: Keeps the gradients' average `mean` too, and uses `max(s - mean**2, 0)` for `s`.
        eps_mode: `"inside"` divides by `sqrt(s + eps)`, as optax and Keras do.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.RMSprop(params, lr=0.01, alpha=0.9)
    opt.step(grads)
    ```

    From Hinton's [lecture
    slides](https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        eps_mode: Literal["outside", "inside"] = "outside",
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "rmsprop",
        {
            "alpha": decay,
            "eps": positive,
            "momentum": fraction,
            "centered": flag,
            "eps_mode": one_of("outside", "inside"),
        },
        (
            Slot("s", "square_avg", mean="grad_avg"),
            Slot("b", "momentum_buffer", when="momentum"),
            Slot("mean", "grad_avg", when="centered"),
        ),
    )
