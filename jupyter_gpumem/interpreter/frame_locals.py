"""Read a function's local variables, and leave its frame as it was.

Before Python 3.13, reading `f_locals` copies them into a dict that the frame keeps. That copy keeps
each one alive past its `del` and overwrites a debugger's edits. If we emptied it again, a profiler
or debugger would write the empty dict back, and the function would lose its variables.
"""

import contextlib
import ctypes
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import CellType, FrameType
from typing import Any


def local_variables(frame: FrameType) -> dict[str, object]:
    """Return a function's variables. The frame of a module or a cell has only globals."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals.items())
    code = frame.f_code
    names = code.co_varnames + code.co_cellvars + code.co_freevars
    if sys.version_info >= (3, 11):
        # An argument that a closure shares is listed twice, but has only one slot.
        names = tuple(dict.fromkeys(names))
    variables = {}
    for slot, name in enumerate(names):
        with contextlib.suppress(NameError, ValueError):  # The variable has no value now.
            variables[name] = _read(frame, slot, name)
    return variables


def first_argument(frame: FrameType) -> object:
    """Return a call's first argument, or None if the call has none or has deleted it."""
    code = frame.f_code
    if not code.co_argcount:
        return None
    name = code.co_varnames[0]
    slot = 0
    if sys.version_info < (3, 11) and name in code.co_cellvars:
        # Python 3.10 moves an argument that a closure shares to the slot of its cell.
        slot = code.co_nlocals + code.co_cellvars.index(name)
    try:
        if sys.version_info >= (3, 13):
            return frame.f_locals[name]
        return _read(frame, slot, name)
    except (NameError, ValueError, KeyError):
        return None


def _read(frame: FrameType, slot: int, name: str) -> object:
    if sys.version_info >= (3, 12):
        return _pyframe_getvar()(frame, name)
    value = _slot_reader(slot)(id(frame))
    if type(value) is CellType and name in frame.f_code.co_cellvars + frame.f_code.co_freevars:
        return value.cell_contents
    return value


@functools.cache
def _pyframe_getvar() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    return prototype(("PyFrame_GetVar", ctypes.pythonapi))


@functools.cache
def _slot_reader(slot: int) -> Callable[[int], object]:
    """Make a function that reads one slot of the frame at an address.

    Python 3.10 and 3.11 have no `PyFrame_GetVar`, so the frame's array of locals is read directly.
    """
    pointer = ctypes.sizeof(ctypes.c_void_p)
    if sys.version_info < (3, 11):
        # The first slot, `f_localsplus[0]`, is the last field of the struct.
        offset = FrameType.__basicsize__ + (slot - 1) * pointer
        return lambda address: ctypes.py_object.from_address(address + offset).value

    class InterpreterFrame(ctypes.Structure):
        _fields_ = (
            ("pointers", ctypes.c_void_p * 8),
            ("stacktop", ctypes.c_int),
            ("flags", ctypes.c_char * 2),
            ("earlier_slots", ctypes.c_void_p * slot),
            ("value", ctypes.py_object),
        )

    class Frame(ctypes.Structure):
        _fields_ = (
            ("header", ctypes.c_char * object.__basicsize__),
            ("f_back", ctypes.c_void_p),
            ("f_frame", ctypes.POINTER(InterpreterFrame)),
        )

    # `f_frame` moves when the function returns. `attrgetter` follows it in one C call,
    # during which no other thread can run.
    follow = operator.attrgetter("f_frame.contents.value")
    return lambda address: follow(Frame.from_address(address))
