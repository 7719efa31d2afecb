"""Gradient descent, with and without momentum."""

from collections.abc import Mapping
from typing import Any, Unpack

from fastoptim._checks import decay, flag, fraction
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec

_BUFFER = Slot("b", "momentum_buffer", when="momentum")


def _sgd_variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    momentum, dampening = options["momentum"], options["dampening"]
    if options["nesterov"] and (dampening or not momentum):
        raise ValueError("nesterov needs a positive momentum and no dampening")
    if not options["lr_in_velocity"]:
        return spec._replace(uses_count=bool(momentum and dampening))
    if dampening:
        raise ValueError("dampening cannot be combined with lr_in_velocity")
    return spec._replace(slots=(_BUFFER._replace(name="v"),))


class SGD(Optimizer):
    """Stochastic gradient descent, as in torch. Without momentum it keeps no state.

        b = momentum*b + (1 - dampening)*g      # the first gradient is not damped
        p -= lr*b                               # Nesterov: p -= lr*(g + momentum*b)

    `lr_in_velocity=True` is the form of Keras and scikit-learn, which differs once `lr` changes:

        v = momentum*v - lr*g
        p += v                                  # Nesterov: p += momentum*v - lr*g

    Args:
        momentum: How much of `b` is kept at a step.
        dampening: The share of each gradient that is left out of `b`.
        nesterov: Needs a positive `momentum` and no `dampening`.
        lr_in_velocity: Chooses the second form.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.SGD(params, lr=0.1, momentum=0.9)
    opt.step(grads)
    ```

    From Sutskever et al., [On the importance of initialization and momentum in deep
    learning](http://www.cs.toronto.edu/%7Ehinton/absps/momentum.pdf).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-3,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        lr_in_velocity: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec(
        "sgd",
        {"momentum": fraction, "dampening": fraction, "nesterov": flag, "lr_in_velocity": flag},
        (_BUFFER,),
        variant=_sgd_variant,
    )


class Momentum(Optimizer):
    """Descent along an exponentially weighted average of the gradients.

        v = beta*v + (1 - beta)*g
        p -= lr*v                               # Nesterov: p -= lr*(beta*v + (1 - beta)*g)

    At a constant rate it equals `SGD(lr=lr*(1 - beta), momentum=beta)`.

    Args:
        beta: How much of `v` is kept at a step.
        nesterov: Looks one step ahead.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Momentum(params, lr=0.1, beta=0.9)
    opt.step(grads)
    ```

    The paper is `SGD`'s.
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-2,
        *,
        beta: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = Spec("momentum", {"beta": decay, "nesterov": flag}, (Slot("v", "exp_avg"),))
