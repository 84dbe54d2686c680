"""Write out what the user's open files have buffered, as Python does when it exits normally."""

import contextlib
import ctypes
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

# These finish a valid file only as they are closed.
_COMPRESSED = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"))
_ARCHIVES = (("zipfile", "ZipFile"), ("tarfile", "TarFile"))
_PATIENCE = 20  # seconds; a stuck thread may hold a file's lock for ever


def flush(objects: list[Any], writers: Iterable[Any]) -> None:
    """`writers` are libraries' objects that have a `flush` of their own, such as an HDF5 file."""

    def work() -> None:
        _call("flush", _files_on_disk(objects))
        _call("flush", writers)
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)

    _within_patience(work)


def finish(objects: list[Any], writers: Iterable[Any]) -> None:
    """Close archives and these writers. It is only for a process that is about to end."""

    def work() -> None:
        _call("close", writers)
        for kinds in (_ARCHIVES, _COMPRESSED):
            _call("close", _instances(objects, _imported_classes(kinds)))
        _call("flush", _files_on_disk(objects))

    _within_patience(work)


def _files_on_disk(objects: list[Any]) -> list[Any]:
    """Flushing a pipe or a socket can wait for ever."""
    files = []
    for file in _instances(objects, (io.TextIOBase, io.BufferedIOBase)):
        with contextlib.suppress(Exception):
            if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                files.append(file)
    return files


def _imported_classes(kinds: Iterable[tuple[str, str]]) -> tuple[type, ...]:
    return tuple(
        getattr(sys.modules[module], name) for module, name in kinds if module in sys.modules
    )


def _instances(objects: list[Any], bases: tuple[type, ...]) -> list[Any]:
    classes = {id(cls): cls for cls in map(type, objects)}
    wanted = {key for key, cls in classes.items() if _is_subclass(cls, bases)}
    return [value for value in objects if id(type(value)) in wanted]


def _is_subclass(cls: type, bases: tuple[type, ...]) -> bool:
    try:
        return issubclass(cls, bases)
    except TypeError:  # An abstract base cannot look up a class that has no hash.
        return False


def _call(method: str, files: Iterable[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # One file's failure must not cost the others.
            getattr(file, method)()


def _within_patience(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name="gpumem-flush", daemon=True)
    thread.start()
    thread.join(_PATIENCE)
