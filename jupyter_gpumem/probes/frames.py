"""Stack frames: whose they are, and what they hold."""

import inspect
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LOADERS = frozenset(("_apply", "load", "load_file", "load_state_dict", "from_pretrained"))
_USE_LOCALS = frozenset(("locals", "vars", "eval", "exec"))


def is_library_file(path: str) -> bool:
    return (
        "site-packages" in path
        or "dist-packages" in path
        or path.startswith((_PACKAGE, _STANDARD_LIBRARY, "<frozen"))
    )


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def is_users(frame: FrameType) -> bool:
    """True for cells, and for the user's own modules, which are not installed packages."""
    return not is_library_file(frame.f_code.co_filename)


def loads_weights(frame: FrameType) -> bool:
    return frame.f_code.co_name in _LOADERS and not is_users(frame)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stacks() -> dict[int, FrameType]:
    """The innermost frame of each thread; of this one, the innermost that is not ours.

    A function that held its own frame would be in a cycle, with all of its callers' locals.
    """
    found = sys._current_frames()
    ident = threading.get_ident()
    outer = next((frame for frame in outwards(found.pop(ident)) if not is_ours(frame)), None)
    return found if outer is None else {**found, ident: outer}


def inside_cell() -> bool:
    """True below a running cell, as when `%%capture` runs its body as a cell of its own."""
    return any(
        frame.f_code.co_name == "run_code" and frame.f_code.co_filename.endswith("shell.py")
        for frame in outwards(sys._getframe(1))
    )


def local_variables(frame: FrameType) -> dict[str, object]:
    """A function's locals. Empty for a module's or a cell's frame."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    cached = frame.f_locals
    variables = dict(cached)
    # Before Python 3.13 the frame keeps that dict, which would keep a local alive past its `del`.
    # Leave it be if a debugger or the function's own `locals()` is using it.
    if type(cached) is dict and frame.f_trace is None and _USE_LOCALS.isdisjoint(code.co_names):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            cached.pop(name, None)
    return variables


def seen_before(frame: FrameType) -> bool:
    """Whether this very call has been passed here before.

    A reference to the frame would keep its locals, and its `id` is reused by the next call. So it
    is marked, by turning off line events that nobody is listening to.
    """
    was_marked = not frame.f_trace_lines
    frame.f_trace_lines = frame.f_trace is not None
    return was_marked
