"""Finds the threads that may be inside a tensor's method.

torch counts no reference to a tensor while one of its methods runs, and a thread can stall there
for any length of time. The only sign that it has left is that its Python code has moved on.
"""

import linecache
import re
import sys
import threading
from itertools import islice
from types import FrameType

# A thread, its innermost frame and that frame's instruction. The frame itself would keep its
# variables alive, so this has its id.
Place = tuple[int, int, int]

# Threads wait for ever in these modules, and in calls of these names, which no tensor has.
_BLOCKING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.thread")
_BLOCKING_CALL = re.compile(
    rb"([\w.]*\.)?_?(sleep|wait|acquire|accept|poll|read\w*|recv\w*|proxy|device)\([^()]*\)"
)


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
    first, last, start, end = next(islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None))
    line = linecache.getline(code.co_filename, first) if first and first == last else ""
    return bool(_BLOCKING_CALL.fullmatch(line.encode()[start:end]))
