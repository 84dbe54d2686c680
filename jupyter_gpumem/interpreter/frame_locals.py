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
    """Empty for a module's or a cell's frame, whose variables are globals."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals.items())
    code = frame.f_code
    if sys.version_info >= (3, 11):  # an argument that is also a cell has one slot
        names = list(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))
    else:
        names = list(code.co_varnames + code.co_cellvars + code.co_freevars)
    variables = {}
    for slot, name in enumerate(names):
        with contextlib.suppress(NameError, ValueError):  # it has no value now
            variables[name] = _read(frame, slot, name)
    return variables


def first_argument(frame: FrameType) -> object:
    """None if there is none, or it has been deleted."""
    code = frame.f_code
    if not code.co_argcount:
        return None
    name, slot = code.co_varnames[0], 0
    if sys.version_info < (3, 11) and name in code.co_cellvars:  # it has moved to its cell's slot
        slot = code.co_nlocals + code.co_cellvars.index(name)
    try:
        return frame.f_locals[name] if sys.version_info >= (3, 13) else _read(frame, slot, name)
    except (NameError, ValueError, KeyError):
        return None


def _read(frame: FrameType, slot: int, name: str) -> object:
    if sys.version_info >= (3, 12):
        return _get_variable()(frame, name)
    value = _slot_reader(slot)(id(frame))
    if type(value) is CellType and name in frame.f_code.co_cellvars + frame.f_code.co_freevars:
        return value.cell_contents
    return value


@functools.cache
def _get_variable() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    return prototype(("PyFrame_GetVar", ctypes.pythonapi))


@functools.cache
def _slot_reader(slot: int) -> Callable[[int], object]:
    """Python 3.10 and 3.11 have no such call, so this reads the frame's array of locals."""
    pointer = ctypes.sizeof(ctypes.c_void_p)
    if sys.version_info < (3, 11):
        offset = FrameType.__basicsize__ + (slot - 1) * pointer  # f_localsplus ends the struct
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

    # `f_frame` moves when the function returns. One call in C leaves no thread the time for that.
    follow = operator.attrgetter("f_frame.contents.value")
    return lambda address: follow(Frame.from_address(address))
