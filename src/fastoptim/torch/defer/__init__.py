"""`defer_gradients`: backward passes that leave a weight's gradient for the step to form."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fastoptim import _checks
from fastoptim.torch._gradients import MOVES_ALL_ROWS
from fastoptim.torch.defer import _embedding, _private, _waiting
from fastoptim.torch.defer._embedding import IS_LAZY, defer_rows
from fastoptim.torch.defer._linear import SMALLEST_LAYER, defer_output


class DeferHandle:
    """What `defer_gradients` returns. Its `repr` lists the layers that it covers."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self._layers = layers

    def __repr__(self) -> str:
        lines = []
        for name, layer in self._layers.items():
            line = f"  {name or '(the model)'}: {type(layer).__name__}({layer.extra_repr()})"
            if IS_LAZY in vars(layer):
                reasons = filter(None, map(_waiting.why_never_hidden, layer.parameters()))
                line += next((f", not lazy, because {x}" for x in reasons), ", lazy")
            lines.append(line)
        return "\n".join(["DeferHandle(", *lines, ")"]) if lines else "DeferHandle(no layers)"

    def remove(self) -> None:
        """Later forward passes are ordinary. Gradients that exist keep their values."""
        for layer in self._layers.values():
            _restore(layer)
        self._layers = {}


def defer_gradients(model: nn.Module, *, lazy: bool = False) -> DeferHandle:
    """Makes a model's large layers leave their weights' gradients for the optimizers of
    `fastoptim.torch` to form inside the step. The gradients are then never stored.

    An `nn.Linear` keeps its gradient as two factors, and an `nn.Embedding` or `nn.EmbeddingBag` as
    the rows that were looked up. The numbers are those of an ordinary model. Anything else that
    uses `.grad` gets the true gradient, at the ordinary cost. A layer takes the ordinary path
    wherever it would not gain, such as at a large batch.

    Args:
        model: The layers are found among its modules.
        lazy: Lets a table's rows wait for their steps until they are read, so that a step costs
            only the rows that it uses. Every torch operation on the weight or its optimizer state
            sees current values.

    ```python
    handle = fastoptim.torch.defer_gradients(model, lazy=True)
    model(x).sum().backward()
    optimizer.step()
    handle.remove()
    ```
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"defer_gradients takes a torch.nn.Module, not a {type(model).__name__}")
    lazy, layers = _checks.flag("lazy", lazy), {}
    for name, layer in model.named_modules():
        _restore(layer)
        if hook := _hook_for(layer, lazy):
            layer.register_forward_hook(hook, prepend=True)
            layers[name] = layer
        if lazy and hook is defer_rows:
            setattr(layer, IS_LAZY, True)
            for weight in layer.parameters():
                _waiting.why_never_hidden(weight)  # It remembers whether the memory is torch's.
    return DeferHandle(layers)


def _hook_for(layer: nn.Module, lazy: bool) -> Callable[..., Any] | None:
    """None if the layer would not gain."""
    if isinstance(layer, nn.Linear):
        # A LazyLinear has 0 input features until its first call, so it may yet be large.
        return None if 0 < layer.in_features * layer.out_features < SMALLEST_LAYER else defer_output
    if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return None
    if not _embedding.is_large(layer.num_embeddings * layer.embedding_dim, lazy):
        return None
    # A sparse embedding's gradient is only its rows already. A sparse bag's repeats them.
    return None if layer.sparse and isinstance(layer, nn.Embedding) and not lazy else defer_rows


def _restore(layer: nn.Module) -> None:
    _private.remove_forward_hook(layer, defer_output)
    _private.remove_forward_hook(layer, defer_rows)
    if vars(layer).pop(IS_LAZY, False):
        for weight in layer.parameters():
            vars(_waiting.reveal(weight)).pop(MOVES_ALL_ROWS, None)
