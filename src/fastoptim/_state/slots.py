"""The arrays of a parameter's state: their shapes, formats and first values."""

from typing import Any, Literal, NamedTuple

from fastoptim._core.int8 import int8_bytes
from fastoptim._core.records import AVERAGE_KEY

Shape = tuple[int, ...]


class Slot(NamedTuple):
    """One array of a parameter's state.

    Attributes:
        name: Its key in state dicts and checkpoints, and its argument in `fastoptim.kernels`.
        long_name: Says what it holds, where rules reuse a letter. It is the key in torch.
        when: The option that switches it on, "ndim < 2" or "ndim >= 2". None: it is always kept.
        extent: What it holds one value for. A "row" is an index of the first axis, and the
            matrices are the last two axes.
        format: "state" follows `state_dtype`, and "full" is the precision of the arithmetic.
        initial: A number, the option that gives one, or "weights" for a copy of them.
        mean: The `long_name` of the mean whose square the rule subtracts from this slot.
        remembers_weights: Whether it is part of an average of past weights, and so must start
            again when other weights are restored.
    """

    name: str
    long_name: str
    when: str | None = None
    extent: Literal["element", "row", "matrix_row", "matrix_column", "tensor"] = "element"
    format: Literal["state", "full", "float64", "bfloat16", "int8"] = "state"
    initial: float | str = 0.0
    mean: str | None = None
    remembers_weights: bool = False

    def stored_as(self, state_dtype: Any) -> "Slot":
        """The slot, with the format that `state_dtype` gives it."""
        return self._replace(format=state_dtype or "full") if self.format == "state" else self

    def dtype_name(self, precision: str) -> str:
        """Its dtype, given that of its parameter's arithmetic."""
        return precision if self.format == "full" else self.format

    def shape(self, of: Shape) -> Shape:
        """Its array's shape, given the parameter's. int8 state is one vector of bytes."""
        if self.format == "int8":
            return (int8_bytes(of),)
        return {
            "element": of,
            "row": of[:1],
            "matrix_row": (*of[:-1], 1),
            "matrix_column": (*of[:-2], 1, *of[-1:]),
            "tensor": (),
        }[self.extent]

    def has_rows(self, ndim: int) -> bool:
        """Whether its first axis is the parameter's."""
        return self.extent != "tensor" and (self.extent != "matrix_column" or ndim > 2)


AVERAGE = Slot(
    AVERAGE_KEY, AVERAGE_KEY, when="ema", format="full", initial="weights", remembers_weights=True
)
