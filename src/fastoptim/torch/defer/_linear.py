"""A backward pass for `nn.Linear` that keeps the weight's gradient as its two factors.

It works through a forward hook, which leaves the layer's class and `forward` as they are. So a copy
of a layer, however it is made, computes with its own weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastoptim.torch.defer import _private
from fastoptim.torch.defer._gradient import DTYPES, DeferredGradient
from fastoptim.torch.defer._terms import Terms, are_factors_worth_keeping

SMALLEST_LAYER = 1 << 20  # weights; below this, the Python calls cost more than the gradient
SMALLEST_BFLOAT16_LAYER = 1 << 22  # Its stored gradient is half as large, and quicker to step.

_LINEAR_FORWARD = nn.Linear.forward


# Pickled models refer to this function by its name. TorchScript needs these annotations.
def defer_output(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The forward hook. It gives the layer's output our backward pass in place of torch's."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        output = _with_our_backward(layer, inputs, output)
    return output


def _with_our_backward(layer: nn.Linear, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not _can_defer(layer, inputs, output):
        return output
    x, weight = inputs[0], layer.weight
    if x.ndim > 2 and not x.is_contiguous():
        # torch flattens the batch axes, which may copy, and saves the result. Do the same, so that
        # a caller who reuses the input's memory before the backward pass gets torch's gradient.
        x = x.flatten(0, -2)
    return _linear(x, weight, weight.t(), layer.bias, [output])


def _can_defer(layer: nn.Linear, inputs: tuple[Any, ...], output: Any) -> bool:
    """Whether `output` is surely `x @ weight.T + bias` on plain tensors, and deferring gains."""
    if not (type(output) is Tensor and output.requires_grad and len(inputs) == 1):
        return False
    x, weight = inputs[0], _private.own_weight(layer)
    return (
        type(weight) is nn.Parameter
        and _private.is_plain_autograd()
        and type(x) is Tensor
        and weight.requires_grad
        and weight.is_cpu
        and weight.dtype in DTYPES
        and x.dtype is weight.dtype is output.dtype  # They differ under autocast.
        and x.layout is weight.layout is torch.strided
        and not x.is_nested
        and weight.ndim == 2
        and weight.numel() >= SMALLEST_LAYER
        and (weight.dtype is not torch.bfloat16 or weight.numel() >= SMALLEST_BFLOAT16_LAYER)
        and weight.is_contiguous()
        and are_factors_worth_keeping(x.numel() / weight.shape[1], weight.shape)
        and getattr(layer.forward, "__func__", None) is _LINEAR_FORWARD
        and _private.sees_output_first(layer, defer_output)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, transposed: Tensor, bias: Any, output: list[Tensor]
    ) -> Tensor:
        """Returns the output that torch has computed, which is in a list to hide it from autograd.

        Like torch, it saves a view of the weight, and only if the input needs a gradient. So the
        same edits of the weight are allowed before the backward pass.
        """
        ctx.save_for_backward(x, transposed if x.requires_grad else None)
        ctx.set_materialize_grads(False)
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        x, transposed = ctx.saved_tensors
        grad = grad.to_dense() if grad.is_sparse else grad
        a, b = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        use = _private.use_of_gradient(ctx.next_functions[1][0])
        # Grad mode is on with create_graph=True.
        is_plain = (
            type(a) is Tensor and not torch.is_grad_enabled() and _private.is_plain_autograd()
        )
        if use == "accumulated" and is_plain:
            # Copy the factors, since the caller may reuse their memory before the step.
            a, b = a.clone(memory_format=torch.contiguous_format), b.clone()
            shape = torch.Size((a.shape[1], b.shape[1]))
            for_weight: Tensor | None = DeferredGradient.of(Terms(((a, b),)), shape, a.dtype)
            multiply: Callable[..., Tensor] = _private.multiply_few_rows
        else:
            for_weight, multiply = None if use is None else a.t() @ b, Tensor.mm
        for_x = None if transposed is None else multiply(a, transposed.t()).view(x.shape)
        for_bias = grad if ctx.needs_input_grad[3] else None  # Autograd sums it over the batch.
        return for_x, for_weight, None, for_bias, None


_linear: Callable[..., Tensor] = _Linear.apply
