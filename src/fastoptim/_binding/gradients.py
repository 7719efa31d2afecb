"""Sparse gradients."""

from typing import Any


class Rows:
    """A gradient for some rows of a parameter, such as the looked-up rows of an embedding table.

    `values[i]` is the gradient of row `ids[i]`, and repeated ids are summed. `ids` is an integer
    array of any shape, and `values` has the shape `ids.shape + parameter.shape[1:]`. The other
    rows keep their weights and state, and get no weight decay.
    """

    __slots__ = ("ids", "values")

    def __init__(self, ids: Any, values: Any) -> None:
        self.ids = ids
        self.values = values

    def __repr__(self) -> str:
        return f"Rows({self.ids!r}, {self.values!r})"
