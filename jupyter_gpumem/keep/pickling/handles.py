"""Tell handles, such as files, connections, locks and iterators, from data.

A handle stands for something that ends with the process. It is never kept, and its loss does not
stop a release, because the user can open it again.
"""

import contextlib
import io
import os
import sys
import types
import weakref
from typing import Any

from ...interpreter.libraries import is_users_class
from ...interpreter.objects import (
    MISSING,
    class_attribute,
    class_name,
    descends_from,
    is_a,
    items_of,
    own_attributes,
)

# A library's object that has one of these methods gives access to something other than itself.
_METHODS_OF_HANDLES = (
    "__anext__",
    "__await__",
    "__next__",
    "acquire",
    "cleanup",
    "close",
    "fileno",
    "flush",
    "is_alive",
    "qsize",
    "submit",
    "synchronize",
    "wait",
    "writerow",
)
_MOST_ITEMS = 10_000
_STDERR = 2


def has_only_handles(value: Any) -> bool:
    """Whether the value is a handle, or a container of nothing but handles."""
    if type(value) in (list, tuple, dict) and 0 < len(value) <= _MOST_ITEMS:
        return all(is_handle(item) for item in items_of(value))
    return is_handle(value)


def is_handle(value: Any) -> bool:
    """Whether the value is a handle whose loss loses no data."""
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        value = value.__self__
    cls = type(value)
    if is_users_class(cls):  # The user's object may have data beside its handle.
        return False
    if is_mapped_file(value):
        return bool(value.mode != "c")  # In copy-on-write mode, changes never reach the file.
    if class_name(cls) == "_CudaDeviceProperties":  # It describes a GPU of this process.
        return True
    if not any(_has(cls, method) for method in _METHODS_OF_HANDLES):
        return False
    return not _has_unsaved_data(value)


def needs_flushing(value: Any) -> bool:
    """Whether the value is a library's writer with a buffer of its own, such as TensorBoard's."""
    return _has(type(value), "flush") and not is_a(value, io.IOBase) and is_handle(value)


def needs_closing(value: Any) -> bool:
    """Whether the value is a library's writer that a normal exit would close, such as Parquet's."""
    cls = type(value)
    closes_itself = _has(cls, "__del__") and _has(cls, "close") and _has(cls, "write")
    return closes_itself and not is_a(value, io.IOBase) and is_handle(value)


def is_mapped_file(value: Any) -> bool:
    memmap = getattr(sys.modules.get("numpy"), "memmap", None)
    return type(value) is memmap and bool(value.filename)


def resource_of(value: Any) -> str | None:
    """Describe the resource of the operating system that the value stands for, if any.

    Such a value may well pickle. But its copy would have a number or a name that is stale in the
    next process, or that means something else there.
    """
    cls = type(value)
    if cls is weakref.finalize and value.alive:
        return "something that is removed when the kernel ends"
    if descends_from(value, "multiprocessing", "BaseProxy"):
        return "an object in another process"
    attributes = own_attributes(value)
    can_close = _has(cls, "close") or _has(cls, "__del__")
    if can_close and (_is_open(attributes.get("fd")) or _is_open(attributes.get("_fd"))):
        return "an open file"
    if _has(cls, "fileno"):
        with contextlib.suppress(Exception):
            if _is_open(value.fileno()):
                return "an open file or connection"
    return None


def _has(cls: type, method: str) -> bool:
    return class_attribute(cls, method) is not MISSING


def _is_open(descriptor: object) -> bool:
    """Whether this is an open file descriptor, other than the three that every process has."""
    if type(descriptor) is not int or descriptor <= _STDERR:
        return False
    try:
        os.fstat(descriptor)
    except (OSError, OverflowError):
        return False
    return True


def _has_unsaved_data(handle: Any) -> bool:
    with contextlib.suppress(Exception):  # A closed handle raises, and has no data.
        if _has(type(handle), "result") and handle.done():
            return handle.result() is not None
        if descends_from(handle, "multiprocessing", "ApplyResult") and handle.ready():
            return handle.get() is not None
        if _has(type(handle), "qsize"):
            return not handle.empty()
        if descends_from(handle, "multiprocessing", "SharedMemory"):
            return handle.buf is not None
        if is_a(handle, sys.modules["sqlite3"].Connection):
            return _has_unsaved_rows(handle)
    return False


def _has_unsaved_rows(connection: Any) -> bool:
    _, _, file = connection.execute("PRAGMA database_list").fetchone()
    has_tables = connection.execute("SELECT 1 FROM sqlite_master").fetchone()
    if connection.in_transaction:
        return True
    return bool(has_tables) and not file
