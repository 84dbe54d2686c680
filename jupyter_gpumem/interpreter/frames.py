"""Stack frames: whose they are, and where each thread is."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from .libraries import OUR_PACKAGE, is_library_file


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_PACKAGE)


def works_for_us(frame: FrameType) -> bool:
    """Ours, or a library's that we have called, such as contextlib's."""
    caller = frame.f_back
    return is_ours(frame) or (caller is not None and is_ours(caller) and not is_users(frame))


def is_users(frame: FrameType) -> bool:
    """True for cells, and for the user's own modules, which are not installed packages."""
    return not is_library_file(frame.f_code.co_filename)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def of_other_threads() -> dict[int, FrameType]:
    """The innermost frame of every thread but this one."""
    found = sys._current_frames()
    del found[threading.get_ident()]  # a frame that held itself would be a cycle
    return found


def seen_before(frame: FrameType) -> bool:
    """Whether this very call has been passed here before.

    A reference to the frame would keep its locals, and its `id` is reused by the next call. So it
    is marked, by turning off line events that nobody is listening to.
    """
    was_marked = not frame.f_trace_lines
    frame.f_trace_lines = frame.f_trace is not None
    return was_marked
