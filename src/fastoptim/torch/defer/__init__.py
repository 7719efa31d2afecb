"""`defer_gradients`: backward passes that leave a weight's gradient for the step to form."""

from torch import nn

from fastoptim.torch.defer import _private
from fastoptim.torch.defer._linear import SMALLEST_LAYER, defer_output


class DeferHandle:
    """What `defer_gradients` returns."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._layers = layers

    def remove(self) -> None:
        """Later forward passes are ordinary. Gradients that exist keep their values."""
        for layer in self._layers:
            _private.remove_forward_hook(layer, defer_output)
        self._layers = []


def defer_gradients(model: nn.Module) -> DeferHandle:
    """Makes each `nn.Linear` of a model keep its weight's gradient as two factors, which the
    optimizers of `fastoptim.torch` multiply inside the step. The gradient is then never stored.

    Anything else that uses `.grad` gets the true gradient, at the ordinary cost. A layer takes the
    ordinary path wherever it would not gain, such as at a large batch.

    ```python
    handle = fastoptim.torch.defer_gradients(model)
    model(x).sum().backward()
    optimizer.step()
    handle.remove()
    ```
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"defer_gradients takes a torch.nn.Module, not a {type(model).__name__}")
    layers = [
        layer
        for layer in model.modules()
        # A LazyLinear has 0 input features until its first call, so it may yet be large.
        if isinstance(layer, nn.Linear)
        and not 0 < layer.in_features * layer.out_features < SMALLEST_LAYER
    ]
    for layer in layers:
        _private.remove_forward_hook(layer, defer_output)
        layer.register_forward_hook(defer_output, prepend=True)
    return DeferHandle(layers)
