"""`defer_gradients`: backward passes that leave a weight's gradient for the step to form."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fastoptim.torch.defer import _private
from fastoptim.torch.defer._embedding import SMALLEST_TABLE, defer_rows
from fastoptim.torch.defer._linear import SMALLEST_LAYER, defer_output

Hook = Callable[..., Any]


class DeferHandle:
    """What `defer_gradients` returns. Its `repr` lists the layers that it covers."""

    def __init__(self, layers: dict[str, tuple[nn.Module, Hook]]) -> None:
        self._layers = layers

    def __repr__(self) -> str:
        lines = [
            f"  {name or '(the model)'}: {type(layer).__name__}({layer.extra_repr()})\n"
            for name, (layer, _) in self._layers.items()
        ]
        return f"DeferHandle(\n{''.join(lines)})" if lines else "DeferHandle(no layers)"

    def remove(self) -> None:
        """Later forward passes are ordinary. Gradients that exist keep their values."""
        for layer, hook in self._layers.values():
            _private.remove_forward_hook(layer, hook)
        self._layers = {}


def defer_gradients(model: nn.Module) -> DeferHandle:
    """Makes a model's large layers leave their weights' gradients for the optimizers of
    `fastoptim.torch` to form inside the step. The gradients are then never stored.

    An `nn.Linear` keeps its gradient as two factors, and an `nn.Embedding` or `nn.EmbeddingBag` as
    the rows that were looked up. The numbers are those of an ordinary model. Anything else that
    uses `.grad` gets the true gradient, at the ordinary cost. A layer takes the ordinary path
    wherever it would not gain, such as at a large batch.

    ```python
    handle = fastoptim.torch.defer_gradients(model)
    model(x).sum().backward()
    optimizer.step()
    handle.remove()
    ```
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"defer_gradients takes a torch.nn.Module, not a {type(model).__name__}")
    layers = {}
    for name, layer in model.named_modules():
        if hook := _hook_for(layer):
            _private.remove_forward_hook(layer, hook)
            layer.register_forward_hook(hook, prepend=True)
            layers[name] = layer, hook
    return DeferHandle(layers)


def _hook_for(layer: nn.Module) -> Hook | None:
    """None if the layer would not gain."""
    if isinstance(layer, nn.Linear):
        # A LazyLinear has 0 input features until its first call, so it may yet be large.
        return None if 0 < layer.in_features * layer.out_features < SMALLEST_LAYER else defer_output
    if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return None
    if layer.num_embeddings * layer.embedding_dim < SMALLEST_TABLE:
        return None
    # A sparse embedding's gradient is only its rows already. A sparse bag's repeats them.
    return None if layer.sparse and isinstance(layer, nn.Embedding) else defer_rows
