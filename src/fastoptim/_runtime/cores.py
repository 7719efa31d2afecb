"""How many cores this process may use. The pool itself reads the affinity mask."""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path, PurePosixPath


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[int]:
    """Yields the whole cores allowed by each cgroup that holds this process, in v2 or v1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own cgroup at the mount's top, which the parents include.
        leaf = PurePosixPath(group.lstrip("/"))
        # In v1, "cpu,cpuacct" may be mounted under another name, with a link named "cpu".
        mounts = (controllers, "cpu") if controllers else ("",)
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for mount, level in product(mounts, (leaf, *leaf.parents)):
            folder = root / "sys/fs/cgroup" / mount / level
            limit = [word for name in files for word in _text(folder / name).split()]
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                yield max(1, int(limit[0]) // int(limit[1]))


def usable_cores(root: Path = Path("/")) -> int:
    """The machine's cores, or fewer under a cgroup quota."""
    return min([os.cpu_count() or 1, *_quotas(root)])
