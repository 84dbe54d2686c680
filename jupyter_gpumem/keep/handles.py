"""Tell handles, such as files, connections, locks and iterators, from data.

A handle stands for something that ends with the process, so it is opened again and never kept.
"""

import contextlib
import io
import os
import sys
import types
import weakref
from typing import Any

from ..interpreter.libraries import is_users_class
from ..interpreter.objects import (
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
    *("__next__", "__anext__", "__await__"),
    *("close", "cleanup", "fileno", "flush", "writerow"),
    *("acquire", "is_alive", "submit", "synchronize", "wait"),
)
_MOST_ITEMS = 10_000


def is_handle(value: Any) -> bool:
    """Whether losing it loses no data. A container of nothing but handles counts as one."""
    if type(value) in (list, tuple, dict) and 0 < len(value) <= _MOST_ITEMS:
        return all(map(is_one_handle, items_of(value)))
    return is_one_handle(value)


def is_one_handle(value: Any) -> bool:
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        value = value.__self__
    cls = type(value)
    if is_users_class(cls):  # It may have anything beside its handle.
        return False
    if is_mapped_file(value):
        return bool(value.mode != "c")  # In that mode, changes never reach the file.
    if class_name(cls) == "_CudaDeviceProperties":  # It describes a GPU of this process.
        return True
    if not any(_has(cls, method) for method in (*_METHODS_OF_HANDLES, "qsize")):
        return False
    return not _has_unsaved_data(value)


def is_writer(value: Any) -> bool:
    """Whether it is a library's handle with a buffer of its own, such as TensorBoard's writer."""
    return _has(type(value), "flush") and not is_a(value, io.IOBase) and is_one_handle(value)


def is_finished_by_closing(value: Any) -> bool:
    """Whether a normal exit would close this writer, as it would one of Parquet files."""
    cls = type(value)
    closes_itself = _has(cls, "__del__") and _has(cls, "close") and _has(cls, "write")
    return closes_itself and not is_a(value, io.IOBase) and is_one_handle(value)


def is_mapped_file(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "memmap", None) and bool(value.filename)


def resource_of(value: Any) -> str | None:
    """What it stands for in the operating system. A copy would get a number or a name that is
    stale in the next process, or that means something else there."""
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
    """The standard streams do not count, since every process has them."""
    if type(descriptor) is not int or descriptor <= 2:
        return False
    try:
        os.fstat(descriptor)
    except (OSError, OverflowError):
        return False
    return True


def _has_unsaved_data(handle: Any) -> bool:
    with contextlib.suppress(Exception):  # One that is closed has none.
        if _has(type(handle), "result") and handle.done():
            return handle.result() is not None
        if descends_from(handle, "multiprocessing", "ApplyResult") and handle.ready():
            return handle.get() is not None
        if _has(type(handle), "qsize"):
            return not handle.empty()
        if descends_from(handle, "multiprocessing", "SharedMemory"):
            return handle.buf is not None
        if is_a(handle, sys.modules["sqlite3"].Connection):
            _, _, file = handle.execute("PRAGMA database_list").fetchone()
            has_tables = handle.execute("SELECT 1 FROM sqlite_master").fetchone()
            return bool(handle.in_transaction or (has_tables and not file))
    return False
