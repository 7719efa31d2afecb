"""Keeps a table's weight and state from being read while its rows wait for their steps.

Such a tensor is *hidden*. It stays the same object, but its memory is put aside, and it gets
another class and an extra dispatch key. Every call on it from Python comes to that class, and every
operator from C++ to that key. Either *reveals* it: all rows catch up, and the tensor gets back its
memory and class. Only a lookup is served without that, by catching up the rows that it reads.

Rows wait only while the weight and all its state are hidden, and nothing else can see their memory.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastoptim._core.records import Record
from fastoptim._core.waiting import WaitingRows
from fastoptim.optimizers.spec import Config
from fastoptim.torch._groups import unchecked_options
from fastoptim.torch.defer import _private

# The functions that read only some rows of a table, and what serves each. `_embedding` fills it.
ROW_READERS: dict[Any, Callable[..., Any]] = {}

# The calls that leave a tensor hidden, because they involve neither its values nor its memory.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse"),
    *("grad", "grad_fn", "is_leaf", "requires_grad", "itemsize"),
)
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.requires_grad_),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]

# What a lookup in a hidden table costs, counted in updates of one element.
_WORK_PER_ID, _WORK_PER_ELEMENT = 256, 4

# The attributes that we keep on a storage, whose Python object lasts as long as it does.
_HIDDEN, _WHY_NEVER_HIDDEN = "_fastoptim_hidden", "_fastoptim_why_never_hidden"
_BACKOFF = "_fastoptim_backoff"

_BORROWED = "its memory is that of a file or an array (first set weight.data = weight.data.clone())"


class _Backoff:
    """A table that is read whole after every step is faster left plain. So each time that this
    happens in a row, hiding pauses for twice as long."""

    steps_hidden = misses = pause = 0

    def allows_hiding(self) -> bool:
        if self.steps_hidden:
            self.misses = min(self.misses + 1, 10) if self.steps_hidden == 1 else 0
            self.steps_hidden, self.pause = 0, 2**self.misses // 16
        self.pause -= 1
        return self.pause < 0


class _Backlog:
    """The steps that a table's rows have yet to take. Its hidden tensors share it."""

    def __init__(self, tensor_count: int, backoff: _Backoff) -> None:
        self.rows: WaitingRows | None = WaitingRows()
        self.tensor_count, self.backoff = tensor_count, backoff
        self.thread = threading.get_ident()

    def finish(self) -> None:
        """Catches every row up for good, and lets go of the tensors' memory."""
        if (rows := self.rows) is not None:
            rows.close(unchecked_options())
            self.rows = None


class _Hidden(NamedTuple):
    """What a hidden tensor has put aside. It is kept on the storage that stands in for the memory,
    where a shallow copy that C++ makes of the tensor finds it too."""

    memory: Tensor  # a plain alias, which shares the tensor's version counter
    backlog: _Backlog


def _hidden_of(tensor: Any) -> _Hidden | None:
    return getattr(_private.storage_of(tensor), _HIDDEN, None)


class _Waiting:
    """The methods of a hidden tensor."""

    __slots__ = ()
    revealed: type[Tensor]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(weight)(data)` makes an ordinary tensor."""
        return cls.revealed(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # torch.compile probes a tensor for attributes, and must then find a plain one.
        if _private.compilation():
            reveal(self)
        return object.__getattribute__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reveal(self).__reduce_ex__(protocol)

    def detach(self) -> Tensor:
        alias: Tensor = reveal(self).detach()
        # `nn.Parameter(x)` takes x for a subclass, and demands that `detach` keeps its class.
        is_for_parameter = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return (
            nn.Parameter(alias, False) if is_for_parameter and type(self) is nn.Parameter else alias
        )

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _NEEDS_NO_VALUES:
            with _private.without_subclass_functions():
                return func(*args, **kwargs or {})
        if func == _GET_DATA:
            # Libraries ask for `p.data.device` at every step. The alias is hidden as its source is.
            with _private.without_subclass_functions():
                alias = func(*args)
            if _hidden_of(alias):
                alias.__class__ = WaitingTensor
            return alias
        if func in ROW_READERS and len(types) <= 2 and all(kind in (cls, Tensor) for kind in types):
            with _private.without_subclass_functions():
                result = ROW_READERS[func](func, *args, **kwargs or {})
            if result is not NotImplemented:
                return result
        _private.map_instances(_Waiting, reveal, (args, kwargs))
        return func(*args, **kwargs or {})


class WaitingParameter(_Waiting, nn.Parameter):
    """The class of a table's weight while its rows wait."""

    revealed = nn.Parameter


class WaitingTensor(_Waiting, Tensor):
    """The class of a table's optimizer state while its rows wait."""

    revealed = Tensor


_HIDDEN_CLASSES = {nn.Parameter: WaitingParameter, Tensor: WaitingTensor}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def reveal(tensor: Any) -> Any:
    """Makes a tensor plain and current, and returns it. After Ctrl-C, another call finishes it."""
    if hidden := _hidden_of(tensor):
        if _private.compilation() or hidden.backlog.thread != threading.get_ident():
            # Hiding it again would recompile the code, or race with that thread's operations.
            reason = "torch.compile or another thread has read it"
            setattr(_private.storage_of(hidden.memory), _WHY_NEVER_HIDDEN, reason)
        hidden.backlog.finish()
        _private.assign_data(tensor, hidden.memory)
    if issubclass(kind := type(tensor), _Waiting):
        tensor.__class__ = kind.revealed
    return tensor


def _hide(tensor: Tensor, backlog: _Backlog) -> None:
    stand_in = _private.stand_in_for(tensor, reveal)
    setattr(_private.storage_of(stand_in), _HIDDEN, _Hidden(_private.alias_of(tensor), backlog))
    tensor.__class__ = _HIDDEN_CLASSES[type(tensor)]
    _private.assign_data(tensor, stand_in)


def why_never_hidden(tensor: Tensor) -> str | None:
    """What keeps a tensor's rows from waiting, other than an alias, as the end of a sentence."""
    if isinstance(tensor, _Waiting):
        return None
    if not (type(tensor) in _HIDDEN_CLASSES and tensor.is_cpu and tensor.layout is torch.strided):
        return "it is not a plain tensor on the CPU"
    storage = tensor.untyped_storage()
    if storage.is_shared() or tensor.is_inference():
        return "it is in shared memory, or was made in inference mode"
    # torch marks a storage as not resizable if its memory belongs to something else. It does the
    # same when NumPy merely borrows the memory, which counts as an alias, so keep the first answer.
    reason = None if storage.resizable() else _BORROWED
    return vars(storage).setdefault(_WHY_NEVER_HIDDEN, reason)  # type: ignore[no-any-return]


def let_rows_wait(record: Record, config: Config, id_count: int) -> None:
    """Hides the record's weight and state, if it can, and gives the engine their memory instead."""
    keys = [slot.name for slot in config.slots if slot and slot.extent == "element"]
    tensors = [record.weight, *map(record.state.get, keys)]
    if config.ema is not None or config.state_dtype or _give_memory(record, keys, tensors):
        return
    if not all(isinstance(x, Tensor) for x in tensors):
        return  # The first step makes the state.
    height, width = record.weight.shape
    if id_count * (_WORK_PER_ELEMENT * width + _WORK_PER_ID) > height * width:
        return
    if any(why_never_hidden(x) or _private.has_alias(x) for x in [*map(reveal, tensors)]):
        return
    backoff = vars(_private.storage_of(record.weight)).setdefault(_BACKOFF, _Backoff())
    if backoff.allows_hiding():
        backlog = _Backlog(len(tensors), backoff)
        for tensor in tensors:
            _hide(tensor, backlog)
        _give_memory(record, keys, tensors)


def _give_memory(record: Record, keys: list[str], tensors: list[Any]) -> bool:
    """Returns False unless this thread has hidden exactly these tensors together."""
    hidden = [_hidden_of(x) if isinstance(x, _Waiting) else None for x in tensors]
    if not hidden[0] or (rows := (backlog := hidden[0].backlog).rows) is None:
        return False
    memory = [each.memory for each in hidden if each and each.backlog is backlog]
    is_same = len(memory) == len(tensors) == backlog.tensor_count
    if not is_same or backlog.thread != threading.get_ident():
        return False
    backlog.backoff.steps_hidden += 1
    record.weight, record.waiting = memory[0], rows
    record.arrays = record.state | dict(zip(keys, memory[1:], strict=True))
    return True


def memory_with_current_rows(table: Tensor, ids: Tensor) -> Tensor | None:
    """A hidden table's memory, in which only the rows `ids` may be read, or else None."""
    hidden = _hidden_of(table)
    if hidden is None or (rows := hidden.backlog.rows) is None:
        return None
    # The ids are copied, because torch cannot resize a tensor that NumPy has seen.
    rows.catch_up(ids.clone().numpy(), unchecked_options())
    return hidden.memory
