"""Muon for matrices, with AdamW for the other parameters."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from fastoptim._checks import decay_pair, flag, fraction, integer, one_of, positive, within
from fastoptim._state.slots import Slot
from fastoptim._types import ArrayTree, Rate
from fastoptim.optimizers.adam import AdamW
from fastoptim.optimizers.base import Optimizer
from fastoptim.optimizers.spec import SharedOptions, Spec

_finite = within(-math.inf, math.inf)
_adjustment = one_of("original", "match_rms_adamw", "spectral_unclamped")
# The C rule gets each side as a set of bits, in which this bit is axis 0.
_AXIS_0_BIT = 24


def _coefficients(name: str, value: Any) -> tuple[float, ...]:
    if not hasattr(value, "__len__") or len(value) != 3:
        raise ValueError(f"{name} must be three numbers, not {value!r}")
    return tuple(_finite(f"{name}[{i}]", x) for i, x in enumerate(value))


def _matrix_axes(name: str, value: Any) -> tuple[int, ...]:
    if value is None:
        return 0, 0
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be (outputs, inputs), each an axis or axes, not {value!r}")
    sides = [side if isinstance(side, tuple | list) else [side] for side in value]
    outputs, inputs = (
        [integer(f"an axis in {name}", axis, -_AXIS_0_BIT, _AXIS_0_BIT) for axis in side]
        for side in sides
    )
    if not outputs or not inputs or len({*outputs, *inputs}) < len(outputs + inputs):
        raise ValueError(f"{name} must name an axis on each side, and none twice, not {value!r}")
    return tuple(sum(1 << _AXIS_0_BIT + axis for axis in side) for side in (outputs, inputs))


def _rule_options(options: Mapping[str, Any]) -> dict[str, Any]:
    outputs, inputs = options["matrix_axes"]
    others = {name: options[name] for name in MATRIX_SPEC.options if name != "matrix_axes"}
    return others | {"output_axes": outputs, "input_axes": inputs}


# For matrices alone, as torch's class is.
MATRIX_SPEC = Spec(
    "muon",
    {
        "momentum": fraction,
        "nesterov": flag,
        "ns_coefficients": _coefficients,
        "eps": positive,
        "ns_steps": lambda name, value: integer(name, value, 0, 99),
        "adjust_lr_fn": lambda name, value: 0 if value is None else _adjustment(name, value),
        "matrix_axes": _matrix_axes,
    },
    (Slot("m", "momentum_buffer"),),
    decoupled=True,
    rule_options=_rule_options,
    takes_complex=False,
)


def _variant(spec: Spec, options: Mapping[str, Any]) -> Spec:
    is_matrix = options["ndim"] >= 2 if any(options["matrix_axes"]) else options["ndim"] == 2
    if is_matrix and not options["adamw"]:
        return spec
    plain = {"amsgrad": False, "bias_correction": True, "eps_mode": 0}
    return AdamW._spec._replace(
        slots=AdamW._spec.slots[:2],
        uses_count=True,
        rule_options=lambda o: {"betas": o["adamw_betas"], "eps": o["adamw_eps"], **plain},
    )


class Muon(Optimizer):
    """Momentum whose singular values are brought near 1 before each step, as in torch.

        m += (1 - momentum)*(g - m)
        x = g + momentum*(m - g)                # without Nesterov: x = m
        x /= max(norm(x), eps)
        ns_steps times:  s = x @ x.T;  x = a*x + (b*s + c*s @ s) @ x
        p = p*(1 - lr*weight_decay) - lr*adjustment*x

    The products are float32, or float64 for float64 weights; torch's are bfloat16.

    Parameters that are not matrices take `AdamW`, at the same `lr` and `weight_decay`. Give it the
    embeddings and the output layer too, with `Group(select, adamw=True)`. Such a group may also
    set their `lr` and `weight_decay`.

    Args:
        momentum: How much of `m` is kept at a step.
        nesterov: Looks one step ahead.
        ns_coefficients: `a`, `b` and `c` of the Newton-Schulz iteration.
        eps: The least norm to divide by.
        ns_steps: The number of iterations, below 100.
        adjust_lr_fn: With None or `"original"`, the adjustment is `sqrt(max(1, outputs/inputs))`,
            and with `"spectral_unclamped"` it is `sqrt(outputs/inputs)`. With `"match_rms_adamw"`
            it is `0.2*sqrt(max(outputs, inputs))`, so that one rate suits both rules.
        matrix_axes: `(outputs, inputs)`, each an axis or a tuple of axes. Any other axes make a
            stack of matrices, each stepped on its own. `(1, 0)` is a weight used as `x @ W`,
            `(0, (1, 2, 3))` a convolution, and `(1, 2)` stacked experts. Vectors still take AdamW,
            and another parameter that lacks an axis is refused. None is `(0, 1)`, as in torch,
            for parameters of two axes alone.
        adamw: Takes AdamW for matrices too. It is meant for a group.
        adamw_betas: AdamW's `betas`.
        adamw_eps: AdamW's `eps`.

    `Optimizer` describes the other arguments.

    ```python
    opt = fastoptim.Muon(params, lr=1e-3, adjust_lr_fn="match_rms_adamw")
    opt.step(grads)
    ```

    From Jordan et al., [Muon: An optimizer for hidden layers in neural
    networks](https://kellerjordan.github.io/posts/muon/).
    """

    def __init__(
        self,
        params: ArrayTree,
        lr: Rate = 1e-3,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        matrix_axes: tuple[int | tuple[int, ...], int | tuple[int, ...]] | None = None,
        adamw: bool = False,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        weight_decay: float = 0.1,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(locals())

    _spec = MATRIX_SPEC._replace(
        options={
            **MATRIX_SPEC.options,
            "adamw": flag,
            "adamw_betas": decay_pair,
            "adamw_eps": positive,
        },
        slots=(*MATRIX_SPEC.slots, Slot("v", "exp_avg_sq", when="adamw")),
        variant=_variant,
        by_rank=True,
    )
