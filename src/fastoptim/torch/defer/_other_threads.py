"""Finds the threads that may be inside a tensor's method.

torch counts no reference to a tensor while one of its methods runs, and a thread can stall there
for any length of time. The only sign that it has left is that its Python code has moved on.
"""

import dis
import re
import sys
import threading
from functools import lru_cache
from types import CodeType, FrameType

# A thread, its innermost frame and that frame's instruction. The frame itself would keep its
# variables alive, so this has its id.
Place = tuple[int, int, int]

# Threads wait for ever in these modules, and in calls of these names, which no tensor has.
_BLOCKING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.thread")
_BLOCKING_CALL = re.compile(r"_?(sleep|wait|acquire|accept|poll|read\w*|recv\w*|proxy|device)")


def still_in_calls(earlier: set[Place] | None) -> set[Place]:
    """Where the other threads are, unless they are blocked or have moved since `earlier`."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # A cycle through this frame would keep its callers' tensors.
    places = {(thread, id(frame), frame.f_lasti): frame for thread, frame in frames.items()}
    stayed = places.keys() if earlier is None else places.keys() & earlier
    return {place for place in stayed if not _is_blocked(places[place])}


def _is_blocked(frame: FrameType) -> bool:
    code = frame.f_code
    if frame.f_globals.get("__name__") in _BLOCKING_MODULES:
        return code.co_name != "run"  # That one is calling its user's function.
    return bool(_BLOCKING_CALL.fullmatch(_called_name(code, frame.f_lasti)))


@lru_cache(maxsize=256)
def _called_name(code: CodeType, offset: int) -> str:
    """The `f` of `x.f(y)`, if the instruction at `offset` is that call, and else ""."""
    done = [i for i in dis.get_instructions(code) if i.offset <= offset and i.positions]
    if not done or "CALL" not in done[-1].opname:
        return ""
    # Of the loads that begin at the call's line and column in the source, the last is the function.
    starts = [i.positions and (i.positions.lineno, i.positions.col_offset) for i in done]
    own = [i for i, start in zip(done, starts, strict=True) if start == starts[-1]]
    return next((str(i.argval) for i in reversed(own) if i.opname.startswith("LOAD")), "")
