"""Hyperparameters for some of the parameters."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from fastoptim._types import Array


class Group:
    """Overrides hyperparameters for the parameters that `select` matches.

    `select` is a glob on the whole name, in which `*` also matches `/`, or a callable
    `(name, array)`. A parameter belongs to the first group that matches it.

    Any hyperparameter may be overridden except `clip_norm`, `nonfinite` and `seed`, which apply to
    a step as a whole. `lr=` gives the group a rate or schedule of its own, and `lr_scale=` a
    multiple of the optimizer's. Assigning a number to `opt.lr` scales both kinds in proportion.
    """

    def __init__(self, select: str | Callable[[str, Array], Any], **overrides: Any) -> None:
        if not isinstance(select, str) and not callable(select):
            raise TypeError(f"select must be a glob or a callable (name, array), not {select!r}")
        self.select = select
        self.overrides = overrides

    def __repr__(self) -> str:
        overrides = "".join(f", {key}={value!r}" for key, value in self.overrides.items())
        return f"Group({self.select!r}{overrides})"

    def _matches(self, name: str, array: Array) -> bool:
        if isinstance(self.select, str):
            return name == self.select or fnmatchcase(name, self.select)
        return bool(self.select(name, array))


def assign_groups(
    groups: Iterable[Group] | None, names: Sequence[str], arrays: Sequence[Array]
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """Returns each group's overrides, with none in group 0, and each name's group."""
    overrides: list[dict[str, Any]] = [{}]
    membership = dict.fromkeys(names, 0)
    for group in [groups] if isinstance(groups, Group) else groups or ():
        if not isinstance(group, Group):
            raise TypeError(f"groups must hold fastoptim.Group objects, not {group!r}")
        matched = [n for n, array in zip(names, arrays, strict=True) if group._matches(n, array)]
        if not matched:
            shown = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise ValueError(f"{group!r} matches no parameter; the names are {shown}")
        for name in matched:
            membership[name] = membership[name] or len(overrides)
        overrides.append(dict(group.overrides))
    return overrides, membership
