"""Why a variable cannot be kept, whether that stops a release, and what can be saved of it."""

import contextlib
import enum
import io
import pickle
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...errors import GpumemError, first_line
from ...interpreter.libraries import is_users_class
from ...interpreter.objects import (
    MISSING,
    class_attribute,
    class_name,
    is_a,
    own_attributes,
    package_of,
)
from ...pytorch import guards
from ...units import listed

_CANNOT_PICKLE = re.compile(
    r"can(?:not|'t) pickle '?([\w.]+)'? (?:object|instance)s?", re.IGNORECASE
)
_LONGEST_ERROR = 200
_DEEPEST_RESCUE = 10


class Kind(enum.Enum):
    DATA = enum.auto()
    UNCHECKED = enum.auto()  # The value is in the file, but nothing has shown that it comes back.
    HANDLE = enum.auto()
    DEAD_CONTEXT = enum.auto()  # The data was on a GPU that a CUDA error has made unreadable.
    SETTING = enum.auto()  # The value is inside a library.


class Loss(NamedTuple):
    """A lost variable. `reason` completes the sentence "`x` cannot be kept, because …"."""

    reason: str
    kind: Kind = Kind.DATA
    is_parked: bool = False  # If so, pickling ran code that touched a parked tensor.

    @property
    def needs_consent(self) -> bool:
        return self.kind in (Kind.DATA, Kind.UNCHECKED)


class Unpicklable(pickle.PicklingError):
    """Our pickler refuses a value. The message is the reason for a `Loss`."""


class Unreadable(GpumemError):
    """The data is on a GPU whose context is dead."""

    def __init__(self, sticky_error: str) -> None:
        super().__init__(f"its data on the GPU can no longer be read ({sticky_error})")


def from_error(error: Exception, value: object) -> Loss:
    """Explain the error that pickling this value has raised."""
    if isinstance(error, Unreadable):
        return Loss(str(error), Kind.DEAD_CONTEXT)
    if isinstance(error, Unpicklable):
        return Loss(str(error))
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return Loss("it is nested too deeply to be pickled")
    message = first_line(error)[:_LONGEST_ERROR].rstrip(".!")
    refusal = _CANNOT_PICKLE.match(message)
    if refusal is None:
        # PyTorch raises our guard's text as a plain RuntimeError, so only the text identifies it.
        is_parked = guards.PARKED in message
        return Loss(f"pickling it fails ({type(error).__name__}: {message})", is_parked=is_parked)
    refused_class = refusal[1].rpartition(".")[2]
    if refused_class == class_name(type(value)):
        return Loss(f"it is {_with_article(refused_class)}, which cannot be pickled")
    return Loss(f"it contains {_with_article(refused_class)}, which cannot be pickled")


def of_handle(handle: object, loss: Loss) -> Loss:
    """Say what the handle is, which tells the user more than why pickle refused it."""
    cls = type(handle)
    if cls in (list, tuple, dict):
        return loss._replace(kind=Kind.HANDLE)
    if isinstance(handle, io.IOBase):
        return Loss("it is an open file", Kind.HANDLE)
    what = _with_article(class_name(cls).lstrip("_"))
    package = package_of(cls).lstrip("_")
    if package in ("builtins", "thread"):
        return Loss(f"it is {what}", Kind.HANDLE)
    return Loss(f"it is {what} from {package}, which works only in this process", Kind.HANDLE)


def _with_article(noun: str) -> str:
    if noun[0].lower() in "aeiou":
        return f"an {noun}"
    return f"a {noun}"


class Rescue(NamedTuple):
    """What can still be saved of a lost variable. It is kept as `<variable>_<suffix>`."""

    variable: str
    suffix: str
    value: Any
    left_out: tuple[str, ...] = ()  # These paths in the variable have None in their place.

    @property
    def description(self) -> str:
        if self.suffix == "state_dict":
            return "Its `state_dict()`"
        if not self.left_out:
            return "Everything in it"
        paths = [f"`{self.variable}{path}`" for path in self.left_out]
        return f"All of it but {listed(paths)}"


class LostVariables:
    """The variables that a keep loses, and the stand-ins that it keeps in their place.

    A changed value inside a module counts as a variable here, under its dotted name.
    """

    def __init__(self) -> None:
        self.losses: dict[str, Loss] = {}
        self.stand_ins: dict[str, Rescue] = {}  # The keys are the names of the new variables.
        self._values: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.losses

    def add(self, name: str, value: Any, loss: Loss) -> None:
        self.losses[name] = loss
        self._values[name] = value

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, loss in self.losses.items() if loss.kind in kinds]

    def reasons(self, is_written: bool) -> dict[str, str]:
        """Say why each variable is lost and what is kept of it. Libraries' values are left out."""
        verb = "is" if is_written else "would be"
        reasons = {}
        for name, loss in self.losses.items():
            if loss.kind is not Kind.SETTING:
                reasons[name] = loss.reason
        for name in self.of_kind(Kind.UNCHECKED):
            reasons[name] += f". An unchecked copy {verb} written anyway, and may not load intact"
        for stand_in, rescue in self.stand_ins.items():
            reasons[rescue.variable] += f". {rescue.description} {verb} kept as `{stand_in}`"
        return reasons

    def rescues(self, can_be_kept: Callable[[Any], bool]) -> Iterator[Rescue]:
        """Yield what can be saved of each variable.

        One hook must not cost a model's training, and one dead tensor must not cost a history.
        """
        for name, loss in self.losses.items():
            value = self._values[name]
            if loss.needs_consent:
                with contextlib.suppress(Exception):
                    state = _state_dicts(value)
                    if state:
                        yield Rescue(name, "state_dict", state)
            if loss.kind in (Kind.DATA, Kind.DEAD_CONTEXT):
                sieve = _Sieve(can_be_kept)
                rest = sieve.rest_of(value, path="", depth=0)
                if sieve.has_saved_any:
                    yield Rescue(name, "rest", rest, tuple(sieve.left_out))


def _state_dicts(value: Any) -> Any:
    """Return the value's own `state_dict()`, or else those of its members, by their keys."""
    if _has_state_dict(value):
        return value.state_dict()
    members = _members(value)
    if not members:
        members = own_attributes(value)
    return {key: member.state_dict() for key, member in members.items() if _has_state_dict(member)}


def _has_state_dict(value: Any) -> bool:
    return class_attribute(type(value), "state_dict") is not MISSING


def _members(value: Any) -> dict[Any, Any]:
    """Return a container's items, or the attributes of the user's object. A model has none."""
    cls = type(value)
    if _has_state_dict(value) or is_a(value, type):
        return {}
    if is_a(value, dict):
        return dict(dict.items(value))
    if cls in (list, tuple):
        return dict(enumerate(value))
    if cls is SimpleNamespace or is_users_class(cls):
        return dict(own_attributes(value))
    return {}


class _Sieve:
    """Copies a value with None in place of each member that is lost. An object becomes a dict."""

    def __init__(self, can_be_kept: Callable[[Any], bool]) -> None:
        self._can_be_kept = can_be_kept
        self._opened: set[int] = set()
        self.has_saved_any = False
        self.left_out: list[str] = []

    def rest_of(self, value: Any, path: str, depth: int) -> Any:
        members = _members(value)
        if not members or id(value) in self._opened or depth > _DEEPEST_RESCUE:
            self.left_out.append(path)
            return None
        self._opened.add(id(value))
        rest = {}
        for key, member in members.items():
            if self._can_be_kept(member):
                rest[key] = member
                if member is not None:
                    self.has_saved_any = True
            elif is_a(value, dict, list, tuple):
                rest[key] = self.rest_of(member, f"{path}[{key!r}]", depth + 1)
            else:
                rest[key] = self.rest_of(member, f"{path}.{key}", depth + 1)
        if type(value) in (list, tuple):
            return type(value)(rest.values())
        return rest
