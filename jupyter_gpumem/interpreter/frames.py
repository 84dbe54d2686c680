"""Tell whose code a stack frame runs, and find where each thread is."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from .libraries import OUR_PACKAGE, is_library_file


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_PACKAGE)


def works_for_us(frame: FrameType) -> bool:
    """Whether a frame is ours, or belongs to a library that we called, such as contextlib."""
    if is_ours(frame):
        return True
    caller = frame.f_back
    return caller is not None and is_ours(caller) and not is_users(frame)


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs a cell, or a module that is not part of an installed package."""
    return not is_library_file(frame.f_code.co_filename)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def of_other_threads() -> dict[int, FrameType]:
    """Return the innermost frame of every other thread, by the thread's id."""
    by_thread = sys._current_frames()
    del by_thread[threading.get_ident()]  # A frame that referred to itself would be a cycle.
    return by_thread


def seen_before(frame: FrameType) -> bool:
    """Mark a frame, and return whether it was marked already.

    A reference to the frame would keep its locals alive, and the next call reuses its `id`. So the
    mark is on the frame itself: its line events are turned off, unless a tracer listens to them.
    """
    was_marked = not frame.f_trace_lines
    frame.f_trace_lines = frame.f_trace is not None
    return was_marked
