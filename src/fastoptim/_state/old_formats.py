"""All that reads what earlier releases saved. The rest of the code sees only the present format."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastoptim._core.tree import Tree
from fastoptim._core.tree_step import TreeRecord

VERSION = 3

# Up to version 2, schedule-free AdamW kept `z` itself, and no `y`. Today's slots depend on the
# weights, which the user may restore after a state dict. This key marks such state until its use.
AWAITS_WEIGHTS = "awaits_weights"


def with_present_names(saved: dict[str, Any], version: int, tree: Tree) -> dict[str, Any]:
    """Version 1 named a namedtuple's fields by position."""
    names = dict(zip(tree.positional_names, tree.names, strict=True)) if version == 1 else {}
    return saved | {"state": {names.get(name, name): e for name, e in saved["state"].items()}}


def with_present_entries(
    saved: dict[str, Any], version: int, records: Sequence[TreeRecord]
) -> dict[str, Any]:
    entries = dict(saved["state"])
    for record in records if version < 3 else ():
        if isinstance(entries.get(record.name), Mapping):
            entries[record.name] = entry = dict(entries[record.name])
            _upgrade_entry(entry, record, saved)
    return saved | {"state": entries}


def _upgrade_entry(entry: dict[str, Any], record: TreeRecord, saved: Mapping[str, Any]) -> None:
    if not np.any(entry.get("count")):
        # Version 1 had no scalar state before the first update, and neither version had an average
        # for a frozen parameter.
        for slot in (slot for slot in record.slots if slot.extent == "tensor"):
            entry.setdefault(slot.name, slot.initial)
        if record.frozen and "average" in record.state and "average" not in entry:
            entry.update(average_count=saved["step_count"], averaged_until=0)
    if "z" in entry and "z_offset" in record.state:
        entry.update({"z_offset": entry.pop("z"), AWAITS_WEIGHTS: True})
    elif "z" in entry and "y" in record.state:
        entry.update({"y": entry["z"], AWAITS_WEIGHTS: True})


def take_in_weights(record: TreeRecord) -> None:
    """Completes state that `AWAITS_WEIGHTS` marks."""
    if not record.state.pop(AWAITS_WEIGHTS, False):
        return
    if "y" in record.state:
        record.state["y"][...] = record.weight
    else:
        offset, finite = record.state["z_offset"], np.isfinite(record.weight)
        np.subtract(offset, record.weight, out=offset, where=finite)
        offset[~finite] = 0


def schedule_differences(saved: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    """Version 1 shows only whether there was a schedule, and not even that once `lr` was set."""
    scheduled = live["schedule"] is not None
    if saved["lr_anchor"] is not None or (saved["lr"] is None) == scheduled:
        return []
    if scheduled:
        return [f"lr was {saved['lr']!r} and is a schedule here"]
    return [f"lr was a schedule and is {live['lr']!r} here"]


def assigned_scale(lr: float, anchor: float, is_scheduled: bool) -> float | None:
    """In version 1, a number assigned to `lr` scaled a schedule, unless that gave 0 just then."""
    return lr / anchor if is_scheduled and anchor else None
