"""Why a variable cannot be kept, and whether that is a reason to stop."""

import enum
import io
import re
from typing import NamedTuple

from ..errors import GpumemError, first_line
from ..interpreter.objects import class_name, package_of

_CANNOT_PICKLE = re.compile(
    r"can(?:not|'t) pickle '?([\w.]+)'? (?:object|instance)s?", re.IGNORECASE
)
_LONGEST_REASON = 200


class Kind(enum.Enum):
    DATA = enum.auto()
    UNCHECKED = enum.auto()  # It is in the file, and nothing has shown that it comes back.
    HANDLE = enum.auto()
    DEAD_CONTEXT = enum.auto()
    SETTING = enum.auto()  # It is a value inside a library.


class Loss(NamedTuple):
    """Its reason completes the sentence "It cannot be kept, because …"."""

    reason: str
    kind: Kind = Kind.DATA

    @property
    def needs_consent(self) -> bool:
        return self.kind in (Kind.DATA, Kind.UNCHECKED)


class Unreadable(GpumemError):
    """The data is on a GPU whose context is dead."""


def from_error(error: Exception, value: object) -> Loss:
    if isinstance(error, Unreadable):
        return Loss(str(error), Kind.DEAD_CONTEXT)
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return Loss("it is nested too deeply to be pickled")
    message = first_line(error)[:_LONGEST_REASON].rstrip(".!")
    if message.startswith("it "):  # It is one of our own.
        return Loss(message)
    refused = _CANNOT_PICKLE.match(message)
    if refused is None:
        return Loss(f"pickling it fails ({type(error).__name__}: {message})")
    kind = refused[1].rpartition(".")[2]
    if kind == class_name(type(value)):
        return Loss(f"it is {_with_article(kind)}, which cannot be pickled")
    return Loss(f"it has {_with_article(kind)} in it, which cannot be pickled")


def of_handle(handle: object, loss: Loss) -> Loss:
    """What it is says more than why pickle refused it."""
    cls = type(handle)
    if cls in (list, tuple, dict):
        return Loss(loss.reason, Kind.HANDLE)
    if isinstance(handle, io.IOBase):
        return Loss("it is an open file", Kind.HANDLE)
    name, package = class_name(cls).lstrip("_"), package_of(cls).lstrip("_")
    if package in ("builtins", "thread"):
        return Loss(f"it is {_with_article(name)}", Kind.HANDLE)
    return Loss(f"it is a handle ({name}, from {package})", Kind.HANDLE)


def _with_article(noun: str) -> str:
    return f"an {noun}" if noun[0].lower() in "aeiou" else f"a {noun}"
