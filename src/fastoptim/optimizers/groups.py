"""Hyperparameters for some of the parameters."""

import copy
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self

from fastoptim._types import Array

Select = str | Callable[[str, Array], Any]


def unchanging(value: Any) -> Any:
    """A copy of a list, array or tensor, so that an attribute goes on showing what steps use."""
    value = value.tolist() if hasattr(type(value), "tolist") else value
    return tuple(value) if isinstance(value, list | Iterator) else value


class Group:
    """Overrides hyperparameters for the parameters that `select` matches.

    `select` is a glob on the whole name, in which `*` also matches `/`, or a callable
    `(name, array)`, which is asked whenever `opt.params` or `opt.groups` is assigned. Each setting
    comes from the first matching group that sets it.
    To change a group, assign new ones to `opt.groups`.

    Any hyperparameter may be overridden except `clip_norm`, `nonfinite`, `seed` and `all_reduce`,
    which apply to a step as a whole. A group also takes:

    - `lr=`, a rate or schedule of its own, and `lr_scale=`, a multiple of the rate. Assigning a
      number to `opt.lr` scales both kinds in proportion.
    - `frozen=True`: no update, decay or count, and no share in the norm. The gradient may be
      anything or absent. State is kept if there is any, and otherwise not made until a thaw.
    - `replicas=n`, with `all_reduce`: `n` processes hold these alike, and they count once.

    ```python
    params = {"encoder": {"W": np.ones((4, 2)), "bias": np.ones(2)}, "head": np.ones(2)}
    groups = [fastoptim.Group("*/bias", weight_decay=0), fastoptim.Group("encoder/*", lr_scale=0.1)]
    opt = fastoptim.AdamW(params, groups=groups)
    ```
    """

    __slots__ = ("overrides", "select")
    select: Select
    overrides: Mapping[str, Any]

    def __init__(self, select: Select, **overrides: Any) -> None:
        if not isinstance(select, str) and not callable(select):
            raise TypeError(f"select must be a glob or a callable (name, array), not {select!r}")
        overrides = {key: unchanging(value) for key, value in overrides.items()}
        object.__setattr__(self, "select", select)
        object.__setattr__(self, "overrides", MappingProxyType(overrides))

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError("a Group cannot be edited; assign new groups to opt.groups")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Group, **self.overrides), (self.select,)

    def __repr__(self) -> str:
        overrides = "".join(f", {key}={value!r}" for key, value in self.overrides.items())
        return f"Group({self.select!r}{overrides})"

    def _matches(self, names: list[str], arrays: Mapping[str, Array]) -> list[str]:
        """`names` are sorted, so that a glob looks only at those that start as it does."""
        if not isinstance(self.select, str):
            return [name for name in names if self.select(name, arrays[name])]
        start = re.split(r"[*?[]", self.select)[0]
        later = map(names.__getitem__, range(bisect_left(names, start), len(names)))
        alike = takewhile(lambda name: name.startswith(start), later)
        return [name for name in alike if name == self.select or fnmatchcase(name, self.select)]


def _left_behind(name: str, array: Array) -> NoReturn:
    raise RuntimeError(
        f"a group's function was not pickled with this optimizer, so it cannot be asked about "
        f"{name!r}; assign opt.groups first"
    )


class Grouping(NamedTuple):
    """The groups, and for each parameter's name the positions of those that match it."""

    groups: tuple[Group, ...] = ()
    answers: Mapping[str, tuple[int, ...]] = {}

    def applied(
        self, groups: Iterable[Group] | None, arrays: Mapping[str, Array], ask_again: bool
    ) -> Self:
        """The grouping of other groups or parameters. A group that is new must match one."""
        groups = (groups,) if isinstance(groups, Group) else tuple(groups or ())
        earlier: dict[Group, list[str]] = {group: [] for group in self.groups}
        for name in self.answers.keys() & arrays.keys():
            for g in self.answers[name]:
                earlier[self.groups[g]].append(name)
        answers: dict[str, tuple[int, ...]] = dict.fromkeys(arrays, ())
        names, new_names = sorted(arrays), sorted(arrays.keys() - self.answers.keys())
        for g, group in enumerate(groups):
            if not isinstance(group, Group):
                raise TypeError(f"groups must hold fastoptim.Group objects, not {group!r}")
            if group in earlier and (not ask_again or group.select is _left_behind):
                matches = earlier[group] + group._matches(new_names, arrays)
            else:
                matches = group._matches(names, arrays)
            if group not in earlier and not matches:
                shown = ", ".join(map(repr, list(arrays)[:8])) + ", ..." * (len(arrays) > 8)
                shown += " (a lone array has no name)" * (names == [""])
                raise ValueError(f"{group!r} matches no parameter; the names are {shown}")
            for name in set(matches):
                answers[name] += (g,)
        return type(self)(groups, answers)

    def overrides(self, matching: Iterable[int]) -> dict[str, Any]:
        """Each setting from the first of these groups that has it."""
        last_first = (self.groups[g].overrides for g in sorted(matching, reverse=True))
        return {key: value for overrides in last_first for key, value in overrides.items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self.groups, memo), self.answers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A lambda cannot be pickled, and its answers serve until there is a new parameter."""

        def picklable(select: Select) -> Select:
            named = isinstance(select, FunctionType) and "<" not in select.__qualname__
            return select if named or isinstance(select, str) else _left_behind

        groups = tuple(Group(picklable(group.select), **group.overrides) for group in self.groups)
        return type(self), (groups, self.answers)
