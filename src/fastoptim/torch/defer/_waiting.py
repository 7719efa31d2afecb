"""Keeps a table's weight and state from being read while its rows wait for their steps.

Such a tensor is *hidden*. It stays the same object, but its memory is put aside, and it gets
another class and an extra dispatch key. Every call on it from Python comes to that class, and every
operator from C++ to that key. Either *reveals* it: all rows catch up, and the tensor gets back its
memory and class. Only a lookup is served without that, by catching up the rows that it reads.

Rows wait only while the weight and all its state are hidden, and nothing else can see their memory.
For at least an iteration before that they are *watched*: they have the class, and their own memory.
So a table stays plain if it is read whole at every step, which is faster, or by another thread,
whose operation must not lose the memory that it is reading.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastoptim._core.records import Record
from fastoptim._core.waiting import WaitingRows
from fastoptim.optimizers.spec import Config
from fastoptim.torch import _threads
from fastoptim.torch._groups import unchecked_options
from fastoptim.torch._setup import Commit
from fastoptim.torch.defer import _other_threads, _private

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
_THREAD = "_fastoptim_thread"  # the one that began to watch its tensor, until that is revealed

_BORROWED = "its memory is that of a file or an array (first set weight.data = weight.data.clone())"

_SUSPECTS = "_fastoptim_suspects"  # the threads that may be in a call that began before the watch

_lock = _threads.new_lock()  # held to hide or reveal a tensor


class _Backlog:
    """The steps that a table's rows have yet to take. Its hidden tensors share it."""

    def __init__(self, tensor_count: int) -> None:
        self.rows: WaitingRows | None = WaitingRows()
        self.tensor_count = tensor_count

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

    @property
    def __class__(self) -> Any:
        # TorchScript reads a tensor's storage without any operator. It first asks `isinstance`.
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__", "").startswith("torch.jit"):
            reveal(self)
        return type(self)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        vars(object)["__class__"].__set__(self, kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reveal(self).__reduce_ex__(protocol)

    def as_subclass(self, kind: Any) -> Any:
        return reveal(self).as_subclass(kind)

    # `nn.Parameter(x)` takes x for a subclass. It demands that `detach` keeps the class, and then
    # sets `_is_param` on the result, which is the moment to make that a true parameter.

    def detach(self) -> Tensor:
        kind: Any = type(self)
        alias: Tensor = reveal(self).detach()
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            self.__class__ = alias.__class__ = kind
        return alias

    _is_param = property(lambda _: False, lambda self, _: setattr(self, "__class__", nn.Parameter))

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
            if type(alias) is Tensor:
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


_HIDDEN_CLASSES: dict[type, type] = {nn.Parameter: WaitingParameter, Tensor: WaitingTensor}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def reveal(tensor: Any) -> Any:
    """Makes a tensor plain and current, and returns it. After Ctrl-C, another call finishes it."""
    with _lock:
        hidden, kind, thread = _hidden_of(tensor), type(tensor), threading.get_ident()
        if hidden or issubclass(kind, _Waiting):
            notes = vars(_private.storage_of(hidden.memory if hidden else tensor))
            # Hiding it again would recompile the code, or race with that thread's operations.
            if notes.pop(_THREAD, thread) != thread or _private.compilation():
                notes[_WHY_NEVER_HIDDEN] = "torch.compile or another thread has read it"
        if hidden:
            hidden.backlog.finish()
            _private.assign_data(tensor, hidden.memory)
        if issubclass(kind, _Waiting):
            tensor.__class__ = kind.revealed
    return tensor


def _is_watched(tensor: Any) -> bool:
    return isinstance(tensor, _Waiting) and _THREAD in vars(_private.storage_of(tensor))


def _hide(tensor: Tensor, backlog: _Backlog) -> None:
    stand_in = _private.stand_in_for(tensor, reveal)
    setattr(_private.storage_of(stand_in), _HIDDEN, _Hidden(_private.alias_of(tensor), backlog))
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


def let_rows_wait(record: Record, config: Config, id_count: int) -> list[Commit]:
    """Hides the record's weight and state, if it can, and gives the engine their memory instead.

    Otherwise it may return the commits that have them watched until the next step.
    """
    keys = [slot.name for slot in config.slots if slot and slot.extent == "element"]
    tensors = [record.weight, *map(record.state.get, keys)]
    if config.ema is not None or config.state_dtype or _give_memory(record, keys, tensors):
        return []
    with _lock:
        if all(map(_is_watched, tensors)) and not any(map(_private.has_alias, tensors)):
            notes = vars(_private.storage_of(record.weight))
            notes[_SUSPECTS] = _other_threads.still_in_calls(notes[_SUSPECTS])
            if notes[_SUSPECTS]:
                _give(record, keys, [*map(_private.alias_of, tensors)])  # The watch goes on.
                return []
            backlog = _Backlog(len(tensors))
            for tensor in tensors:
                _hide(tensor, backlog)
            _give_memory(record, keys, tensors)
            return []
    height, width = record.weight.shape
    pays = id_count * (_WORK_PER_ELEMENT * width + _WORK_PER_ID) < height * width
    if not (pays and all(isinstance(x, Tensor) for x in tensors)):  # A first step has no state.
        return []
    if any(why_never_hidden(x) or _private.has_alias(x) for x in [*map(reveal, tensors)]):
        return []
    for tensor in tensors:
        notes = vars(_private.storage_of(tensor))
        notes.update({_THREAD: threading.get_ident(), _SUSPECTS: None})
    return [partial(setattr, x, "__class__", _HIDDEN_CLASSES[type(x)]) for x in tensors]


def _give_memory(record: Record, keys: list[str], tensors: list[Any]) -> bool:
    """Returns False unless exactly these tensors are hidden together."""
    hidden = [_hidden_of(x) if isinstance(x, _Waiting) else None for x in tensors]
    if not hidden[0] or (rows := (backlog := hidden[0].backlog).rows) is None:
        return False
    memory = [each.memory for each in hidden if each and each.backlog is backlog]
    if not len(memory) == len(tensors) == backlog.tensor_count:
        return False
    _give(record, keys, memory, rows)
    return True


def _give(record: Record, keys: list[str], memory: list[Tensor], rows: Any = None) -> None:
    record.weight, record.waiting = memory[0], rows
    record.arrays = record.state | dict(zip(keys, memory[1:], strict=True))


def memory_with_current_rows(table: Tensor, ids: Tensor) -> Tensor | None:
    """A hidden or watched table's memory, in which only the rows `ids` may be read. Else None."""
    with _lock:
        if (hidden := _hidden_of(table)) is None:
            return _private.alias_of(table) if isinstance(table, _Waiting) else None
    if (rows := hidden.backlog.rows) is None:
        return None
    # The ids are copied, because torch cannot resize a tensor that NumPy has seen.
    rows.catch_up(ids.clone().numpy(), unchecked_options())
    return hidden.memory
