"""This process's resident memory, in bytes. Only Linux reports it; elsewhere it reads as 0."""

import re
from pathlib import Path

_STATUS = Path("/proc/self/status")


def _field(name: str) -> int:
    found = _STATUS.exists() and re.search(rf"{name}:\s*(\d+)", _STATUS.read_text())
    return 1024 * int(found[1]) if found else 0


def resident() -> int:
    return _field("VmRSS")


def peak() -> int:
    return _field("VmHWM")


def reset_peak() -> None:
    if _STATUS.exists():
        _STATUS.with_name("clear_refs").write_text("5")
