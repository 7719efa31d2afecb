"""Matching a snapshot to an optimizer's parameters and state, before anything is written."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastoptim import _checks
from fastoptim._checkpoint.npy import BFLOAT16_BITS, Header, Stored
from fastoptim._checks import MAX_COUNT
from fastoptim._core.records import CLOCK_KEY
from fastoptim._core.training import copy_all
from fastoptim._core.tree import subject
from fastoptim._core.tree_step import TreeRecord, TreeStep
from fastoptim._state import narrow, old_formats
from fastoptim._state.old_formats import AWAITS_WEIGHTS, VERSION
from fastoptim._state.slots import AVERAGE, Slot
from fastoptim._types import Array
from fastoptim.optimizers import records, run_settings
from fastoptim.optimizers.spec import Config, Spec

_KEYS = ("optimizer", "step_count", "skipped_steps", "lr", "lr_anchor", "state")
_KEYS_FROM_VERSION_2 = ("lr_scale", "lr_scale_anchor", "schedule", "groups")
_ABOUT_THE_AVERAGE = ("average_count", "averaged_until", "last_ema")

# A source is given what a snapshot holds in an array's place, and a check for that array's header.
Source: TypeAlias = Callable[[Any, Callable[[Header], None]], Array | Stored]
Fill: TypeAlias = Callable[[Array], object]  # copies something that was saved into a live array


class Unmatched(NamedTuple):
    """What a load did not find, and what it did not use: parameters, or entries as `"W/m"`."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class MisfitError(ValueError):
    """A sound array of another shape or dtype."""


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Whatever is wrong with a snapshot becomes one kind of error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {what}: {error}; nothing was changed") from error


def from_memory(value: Any, check: Callable[[Header], None]) -> Array:
    saved = np.asarray(value)
    check(Header(saved.shape, False, saved.dtype))
    return saved


def filler(saved: Array | Stored) -> Fill:
    return saved.copy_to if isinstance(saved, Stored) else partial(_copy_into, saved=saved)


def _copy_into(live: Array, saved: Array) -> None:
    if not copy_all([live], [saved]):  # It uses all threads, but cannot swap bytes.
        np.copyto(live, saved)


def _copied(saved: Array | Stored) -> Array:
    filler(saved)(array := np.empty(saved.shape, saved.dtype.newbyteorder("=")))
    return array


def checked(snapshot: Any, tree_step: TreeStep) -> tuple[dict[str, Any], int]:
    """Checks a snapshot's keys. Returns it with today's parameter names, and its version."""
    saved = dict(_mapping(snapshot, "it"))
    version = saved.pop("version", 1)
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"it has format version {version}, and needs a newer fastoptim")
    if version not in range(1, VERSION + 1):
        raise ValueError(f"it has an unknown format version, {version!r}")
    require_keys(saved, _KEYS + _KEYS_FROM_VERSION_2 * (version > 1), "entry", "it")
    for key in ("step_count", "skipped_steps"):
        saved[key] = _checks.integer(key, saved[key], 0, MAX_COUNT)
    _mapping(saved["state"], "the state")
    return old_formats.with_present_names(saved, version, tree_step.tree), version


def updated(entries: Mapping[str, Any]) -> set[str]:
    """The names with a count above 0. `Restore` refuses an entry that is not sound."""
    counts = {name: e.get("count") for name, e in entries.items() if isinstance(e, Mapping)}
    return {name for name, n in counts.items() if (n if type(n) is int else np.any(n))}


def require_keys(
    saved: Collection[str], wanted: Collection[str], noun: str, place: str, optional: Any = ()
) -> None:
    problems = [f"lacks {noun} {k!r}" for k in wanted if k not in saved and k not in optional][:3]
    extra = [key for key in saved if key not in wanted and key not in optional]
    problems += [f"has an unexpected {noun} {key!r}" for key in extra[:3]]
    if problems:
        raise ValueError(f"{place} {', '.join(problems)}")


def _mapping(value: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{place} should be a dict, not {type(value).__name__}")
    return value


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16 (as uint16)" if dtype == BFLOAT16_BITS else dtype.name


def require_like(header: Header, live: Array, what: str, any_float: bool = False) -> None:
    if header.shape != live.shape:
        shapes = f"shape {header.shape} but the optimizer's has shape {live.shape}"
        raise MisfitError(f"{what} has {shapes}")
    if any_float and header.dtype.kind == "f":
        return
    if header.dtype != live.dtype and (native := header.dtype.newbyteorder("=")) != live.dtype:
        dtypes = f"dtype {_dtype_name(native)} but the optimizer's has {_dtype_name(live.dtype)}"
        raise MisfitError(f"{what} has {dtypes}")


class Restore:
    """The checked changes of one load. Only `apply` writes.

    Args:
        their_spec: That of the class that saved the snapshot, if we have such a class.
    """

    def __init__(
        self, source: Source, strict: bool, their_spec: Spec | None, same_class: bool
    ) -> None:
        self._source, self._strict = source, strict
        self._their_spec, self._same_class = their_spec, same_class
        self._changes: list[Callable[[], object]] = []
        self.unmatched = Unmatched([], [])
        self.same_parameters = True

    def match(
        self,
        saved: Mapping[str, Any],
        tree_step: TreeStep,
        configs: Sequence[Config],
        weights: Sequence[Array] | None,
    ) -> None:
        """`configs` are by profile. Without `weights`, the snapshot has only the state."""
        left_over, theirs = dict(saved["state"]), run_settings.hyperparameters_by_name(saved)
        for i, record in enumerate(tree_step.records):
            parameter = subject("parameter", record.name)
            entry = dict(_mapping(left_over.get(record.name, {}), f"the state of {parameter}"))
            if record.name in left_over and (
                weights is None or self._match_weights(entry, weights[i], parameter)
            ):
                del left_over[record.name]
                settings = theirs.get(record.name, {})
                self._match_state(record, configs[record.profile], entry, settings, bool(weights))
            else:
                self.unmatched.missing_keys.append(record.name)
                self.same_parameters = False
        self.unmatched.unexpected_keys.extend(left_over)
        self.same_parameters &= not left_over

    def apply(self) -> None:
        for change in self._changes:
            change()

    def _set(self, record: TreeRecord, **fields: Any) -> None:
        self._changes += [partial(setattr, record, *field) for field in fields.items()]

    def _set_in_state(self, record: TreeRecord, key: str, value: Any) -> None:
        """None removes the key."""
        self._changes.append(partial(record.state.pop, key, None))
        if value is not None:
            self._changes.append(partial(record.state.update, {key: value}))

    def _match_weights(self, entry: dict[str, Any], weights: Array, parameter: str) -> bool:
        """Returns False if the entry belongs to a parameter of another shape or dtype."""
        if "weights" not in entry:
            raise ValueError(f"it lacks the weights of {parameter}")
        if fill := self._array(entry.pop("weights"), weights, parameter):
            self._changes.append(partial(fill, weights))
        return fill is not None

    def _match_state(
        self,
        record: TreeRecord,
        config: Config,
        entry: dict[str, Any],
        their_settings: Mapping[str, Any],
        has_weights: bool,
    ) -> None:
        parameter, names = subject("parameter", record.name), [s.name for s in record.slots]
        sums = self._sums(record, entry if self._same_class else {})
        self._changes.append(partial(record.sum.set_parts, record, *sums))
        count = _checks.integer(f"the count of {parameter}", entry.pop("count", None), 0, MAX_COUNT)
        awaits_weights = entry.pop(AWAITS_WEIGHTS, False)
        # An average that is behind by all of its steps is the weights, and needs no array.
        stood_still = type(entry.get("averaged_until")) is int and not entry["averaged_until"]
        has_shape = self._has_shape(record, entry.pop("shape", None))
        if self._strict:
            optional = _ABOUT_THE_AVERAGE + (AVERAGE.name,) * stood_still
            place = f"the state of {parameter}"
            require_keys(entry, names, "entry", place, optional * (AVERAGE.name in names))

        usable = (s for s in record.slots if s.name in entry and self._means_the_same(s))
        fills = {s.name: f for s in usable if has_shape and (f := self._slot(record, s, entry))}
        # A rule's state and count go together: a first moment without the second gives wild steps.
        rule_slots = [slot for slot in record.slots if slot is not AVERAGE]
        is_whole = all(slot.when or slot.name in fills for slot in rule_slots)
        if rule_slots:
            is_whole &= any(slot.name in fills for slot in rule_slots)
        else:
            is_whole = self._same_class and record.has_rule_state
        if is_whole and (not count or self._has_same_fixed_options(config, their_settings)):
            self._set(record, count=count)
            self._set_in_state(record, AWAITS_WEIGHTS, True if awaits_weights else None)
        else:
            fills = {name: fill for name, fill in fills.items() if name == AVERAGE.name}
            if has_weights:
                self._set_in_state(record, AWAITS_WEIGHTS, None)

        if has_weights:  # Any average that is not loaded would bring the old weights back.
            self._changes.append(partial(record.restart_averages, fills))
        self._changes += [partial(fill, record.state[name]) for name, fill in fills.items()]
        if AVERAGE.name in fills or (AVERAGE.name in names and stood_still):
            self._match_average_counts(record, entry, count, their_settings.get("ema"))
        if has_weights:
            self._changes.append(partial(old_formats.take_in_weights, record))

        if not self._strict:
            for unmatched, found in zip(self.unmatched, (names, entry), strict=True):
                unused = (k for k in found if k not in fills and k not in _ABOUT_THE_AVERAGE)
                unmatched.extend(f"{record.name}/{key}" if record.name else key for key in unused)

    def _has_shape(self, record: TreeRecord, saved: Any) -> bool:
        """int8 state is a vector, so its parameter's shape is saved beside it."""
        fits = saved is None or tuple(saved) == record.shape
        if self._strict and not fits:
            raise ValueError(
                f"the state of {subject('parameter', record.name)} is for shape {tuple(saved)} but "
                f"the optimizer's is for shape {record.shape}"
            )
        return fits

    def _has_same_fixed_options(self, config: Config, their_settings: Mapping[str, Any]) -> bool:
        spec = self._their_spec
        if not (
            spec
            and spec.fixed_options
            and config.fixed_options
            and spec.options.keys() <= set(their_settings)
        ):
            return True
        return spec.fixed_options(their_settings) == config.fixed_options

    def _sums(self, record: TreeRecord, entry: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Takes the pending micro-batches out of the entry: a dense sum, row ids and rows."""
        shape, dtype, parameter = record.shape, record.precision, subject("parameter", record.name)

        def read(key: str, shape: tuple[int, ...] | None, dtype: Any) -> Array:
            def check(header: Header) -> None:
                wanted = (math.prod(header.shape),) if shape is None else shape
                like = np.broadcast_to(np.empty((), dtype), wanted)
                require_like(header, like, f"{key!r} of {parameter}")

            return _copied(self._source(entry[key], check))

        dense_key, ids_key, rows_key = records.ACCUMULATED
        dense = ids = rows = None
        try:
            if dense_key in entry:
                dense = read(dense_key, shape, dtype)
            if ids_key in entry and rows_key in entry and shape:
                ids = read(ids_key, None, np.int64)
                rows = read(rows_key, ids.shape + shape[1:], dtype)
                if ((ids < 0) | (ids >= shape[0])).any():
                    raise MisfitError(f"{ids_key!r} of {parameter} lies outside its rows")
        except MisfitError:
            if self._strict:
                raise
            return None, None, None
        for key, array in zip(records.ACCUMULATED, (dense, ids, rows), strict=True):
            if array is not None:
                del entry[key]
        return dense, ids, rows

    def _means_the_same(self, slot: Slot) -> bool:
        """Rules reuse letters, as in Adam's `v` and Momentum's. The long names tell them apart."""
        theirs = (*(self._their_spec.slots if self._their_spec else ()), AVERAGE)
        return self._same_class or any(
            other and (slot.name, slot.long_name) == (other.name, other.long_name)
            for other in theirs
        )

    def _slot(self, record: TreeRecord, slot: Slot, entry: Mapping[str, Any]) -> Fill | None:
        value, live = entry[slot.name], record.state[slot.name]
        what = f"{slot.name!r} of {subject('parameter', record.name)}"
        if slot.extent != "tensor":
            try:
                return filler(self._source(value, partial(require_like, live=live, what=what)))
            except MisfitError:
                return self._converted(record, slot, entry) or self._array(value, live, what)
        number = _checks.number(what, value)
        if not math.isfinite(number):
            raise ValueError(f"{what} is not finite")
        return lambda array: array.fill(number)

    def _converted(self, record: TreeRecord, slot: Slot, entry: Mapping[str, Any]) -> Fill | None:
        """For state of another `state_dtype`."""
        shape, dtype = record.shape, record.state[slot.name].dtype

        def check(header: Header) -> None:
            as_saved = slot._replace(format="int8" if header.dtype == narrow.INT8 else "full")
            convertible = narrow.can_convert(header.dtype.newbyteorder("="), dtype)
            if header.shape != as_saved.shape(shape) or not convertible:
                raise MisfitError

        if slot.remembers_weights or slot.extent != "element":
            return None
        means = (s.name for s in record.slots if s.long_name == slot.mean)
        try:
            saved = self._source(entry[slot.name], check)
            mean = next((self._source(entry[name], check) for name in means if name in entry), None)
        except MisfitError:
            return None
        if shape and not any(getattr(a, "fortran_order", False) for a in (saved, mean)):
            return partial(narrow.convert_into, shape=shape, saved=saved, mean=mean)
        whole_mean = None if mean is None else _copied(mean)
        return filler(narrow.converted(_copied(saved), shape, dtype, whole_mean))

    def _array(self, value: Any, live: Array, what: str) -> Fill | None:
        try:
            return filler(self._source(value, partial(require_like, live=live, what=what)))
        except MisfitError:
            if self._strict:
                raise
            return None

    def _match_average_counts(
        self, record: TreeRecord, entry: Mapping[str, Any], count: int, their_ema: Any
    ) -> None:
        of = f"of {subject('parameter', record.name)}"
        steps = entry.get("average_count", count)
        steps = _checks.integer(f"'average_count' {of}", steps, 0, MAX_COUNT)
        until, what = entry.get("averaged_until"), f"'averaged_until' {of}"
        if isinstance(until, int):
            until = _checks.integer(what, until, 0, steps)
        elif until is not None:
            rows = np.empty(record.shape[:1], np.int64)
            filler(self._source(until, partial(require_like, live=rows, what=what)))(rows)
            if ((rows < 0) | (rows > steps)).any():
                raise ValueError(f"{what} lies outside 0 to its count")
            until = rows if rows.ndim else int(rows)
        last_ema = entry.get("last_ema", their_ema)
        last_ema = math.nan if last_ema is None else _checks.decay(f"'last_ema' {of}", last_ema)
        self._set(record, average_steps=steps, last_ema=last_ema)
        self._set_in_state(record, CLOCK_KEY, until)
