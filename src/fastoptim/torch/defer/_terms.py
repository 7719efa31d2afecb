"""A weight's gradient as a sum of products and of rows, with the arithmetic that keeps it so."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastoptim._core.engine import Engine
from fastoptim._core.records import Record, Settings
from fastoptim._gradients import Outer, Rows, Sum, pooled_rows
from fastoptim.optimizers import SGD
from fastoptim.torch._groups import unchecked_options
from fastoptim.torch._tensors import READER

LARGEST_BATCH = 256
_WEIGHTS_PER_FACTOR_ELEMENT = 8
_WEIGHTS_PER_SORTED_ID = 256  # Sorting an id takes as long as forming this much of a gradient.

# A step of SGD uphill at a rate of 1 adds rows to a tensor, without repeating a bag's for each id.
_ADDING = Settings("sgd", dict.fromkeys(SGD._spec.options, 0), (), lr=1, maximize=True)
_ADDED_BY_ENGINE = torch.float32, torch.float64  # It would round bfloat16 stochastically.


def are_factors_worth_keeping(batch: float, shape: torch.Size) -> bool:
    """Whether a step from factors is faster than torch's product and a dense step, and smaller."""
    rows, columns = shape
    is_small = _WEIGHTS_PER_FACTOR_ELEMENT * batch * (rows + columns) <= rows * columns
    return batch <= LARGEST_BATCH and is_small


def are_rows_worth_keeping(count: int, shape: torch.Size) -> bool:
    """Whether `count` rows of gradient are no larger than the dense gradient."""
    return count <= shape[0]


class Lookup(NamedTuple):
    """The gradient of one lookup in a table: `values[i]` is added to row `ids[i]`.

    With `bounds` the lookup was of bags, and `values[k]` is added to each row in
    `ids[bounds[k]:bounds[k + 1]]`, times that id's element of `weights` if there are any.
    """

    ids: Tensor
    values: Tensor
    bounds: Tensor | None = None
    weights: Tensor | None = None

    def values_by_id(self) -> Tensor:
        if self.bounds is None:
            return self.values
        values = self.values.repeat_interleave(self.bounds.diff(), 0)
        return values if self.weights is None else values.mul_(self.weights[:, None])

    def for_engine(self) -> Rows:
        if self.bounds is None and self.values.dtype is not torch.bfloat16:
            return Rows(self.ids.numpy(), self.values.numpy(), copy=False)
        if self.bounds is None:
            return Rows(self.ids, self.values, copy=False)
        return pooled_rows(self.ids, self.bounds, self.values, self.weights)


class Terms(NamedTuple):
    """A gradient as a sum: `a.T @ b` for each pair in `products`, plus the `lookups`.

    The tensors are private copies, which nothing changes.
    """

    products: tuple[tuple[Tensor, Tensor], ...] = ()
    lookups: tuple[Lookup, ...] = ()
    is_sparse: bool = False  # whether torch's gradient would be a sparse tensor
    is_lazy: bool = False  # whether it came from a layer whose rows may wait

    def plus(self, other: "Terms") -> "Terms":
        return Terms(
            self.products + other.products,
            self.lookups + other.lookups,
            self.is_sparse and other.is_sparse,
            self.is_lazy or other.is_lazy,
        )

    def times(self, factor: float) -> "Terms":
        return self._replace(
            products=tuple((a * factor, b) for a, b in self.products),
            lookups=tuple(part._replace(values=part.values * factor) for part in self.lookups),
        )

    def are_worth_keeping(self, shape: torch.Size) -> bool:
        batch = sum([a.shape[0] for a, _ in self.products])
        if not are_factors_worth_keeping(batch, shape):
            return False
        row_count = sum([part.values.shape[0] for part in self.lookups])
        return self.is_sparse or are_rows_worth_keeping(row_count, shape)

    def id_count(self) -> int:
        return sum([part.ids.numel() for part in self.lookups])

    def for_engine(self, shape: torch.Size) -> Rows | Sum:
        """The sum as the engine reads it, over the same memory. `Rows` are not marked as dense."""
        rows = None
        for part in self.lookups:
            rows = part.for_engine() if rows is None else rows + part.for_engine()
        if self.products:
            return Sum(tuple(Outer(a, b, copy=False) for a, b in self.products), rows, None)
        return _no_rows(shape, torch.float32).for_engine() if rows is None else rows

    def add_to(self, dense: Tensor, beta: int = 1) -> Tensor:
        """Adds the sum to `dense`, or with `beta=0` overwrites it.

        It multiplies in place, because autocast would lower the precision of a new product.
        """
        if self.products:
            a, b = map(torch.cat, zip(*self.products, strict=True))
            dense.addmm_(a.T, b, beta=beta)
        elif not beta:
            dense.zero_()
        if self.lookups and not beta and type(dense) is Tensor and dense.dtype in _ADDED_BY_ENGINE:
            rows = Terms(lookups=self.lookups).for_engine(dense.shape)
            Engine(READER).step([Record(0, dense, rows, {}, _ADDING)], unchecked_options(), (), str)
            return dense
        for part in self.lookups:
            dense.index_add_(0, part.ids, part.values_by_id())
        return dense

    def as_sparse(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """The lookups as torch's sparse tensor, which is not coalesced."""
        parts = self.lookups or [_no_rows(shape, dtype)]
        ids = torch.cat([part.ids for part in parts]).long()
        values = torch.cat([part.values_by_id() for part in parts])
        return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=True)

    def norm(self, shape: torch.Size, dtype: torch.dtype) -> Any:
        """The Euclidean norm, or NotImplemented if it is best taken from the formed gradient."""
        if self.lookups and (
            self.products or self.id_count() * _WEIGHTS_PER_SORTED_ID > shape.numel()
        ):
            return NotImplemented
        if self.products:
            a, b = (torch.cat(factors).double() for factors in zip(*self.products, strict=True))
            return (a @ a.T * (b @ b.T)).sum().clamp_(min=0).sqrt_().to(dtype)
        if not self.lookups:
            return torch.zeros((), dtype=dtype, device="cpu")
        ids, places = torch.cat([part.ids for part in self.lookups]).unique(return_inverse=True)  # type: ignore[no-untyped-call]
        parts = zip(
            self.lookups, places.split([len(part.ids) for part in self.lookups]), strict=True
        )
        compact = Terms(lookups=tuple(part._replace(ids=own) for part, own in parts))
        merged = torch.empty(len(ids), shape[1], dtype=dtype, device="cpu")
        return torch.linalg.vector_norm(compact.add_to(merged, beta=0))


def _no_rows(shape: torch.Size, dtype: torch.dtype) -> Lookup:
    ids = torch.empty(0, dtype=torch.int64, device="cpu")
    return Lookup(ids, torch.empty(0, shape[1], dtype=dtype, device="cpu"))
