"""What can still be saved of a variable that cannot be kept whole."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..interpreter.libraries import is_users_class
from ..interpreter.objects import MISSING, class_attribute, is_a, own_attributes
from ..units import listed
from .losses import Kind, Loss

_DEEPEST = 10


class Rescue(NamedTuple):
    """It is kept under the variable's name and this suffix."""

    suffix: str
    value: Any
    left_out: tuple[str, ...] = ()  # the paths in the variable that have None in their place

    def sentence(self, name: str, stand_in: str, verb: str) -> str:
        """`verb` is "is" or "would be"."""
        if self.suffix == "state_dict":
            return f"Its `state_dict()` {verb} kept as `{stand_in}`"
        if not self.left_out:
            return f"What it has {verb} kept as `{stand_in}`"
        paths = listed([f"`{name}{path}`" for path in self.left_out])
        return f"All of it but {paths} {verb} kept as `{stand_in}`"


def rescues(value: Any, loss: Loss, can_be_kept: Callable[[Any], bool]) -> Iterator[Rescue]:
    """One hook or attribute must not cost a model's training, nor one dead tensor a history."""
    if loss.needs_consent:
        with contextlib.suppress(Exception):
            if state := _state_dicts(value):
                yield Rescue("state_dict", state)
    if loss.kind in (Kind.DATA, Kind.DEAD_CONTEXT):
        sieve = _Sieve(can_be_kept)
        rest = sieve.rest_of(value, path="", depth=0)
        if sieve.has_saved_any:
            yield Rescue("rest", rest, tuple(sieve.left_out))


def _state_dicts(value: Any) -> Any:
    """Its own, or else those of its items or attributes, by their keys."""
    if _has_state_dict(value):
        return value.state_dict()
    members = _members(value) or own_attributes(value)
    return {key: member.state_dict() for key, member in members.items() if _has_state_dict(member)}


def _has_state_dict(value: Any) -> bool:
    return class_attribute(type(value), "state_dict") is not MISSING


def _members(value: Any) -> dict[Any, Any]:
    """The items of a container, or the attributes of an object of the user's. A model has none."""
    if _has_state_dict(value):
        return {}
    if is_a(value, dict):
        return dict(dict.items(value))
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if type(value) is SimpleNamespace or (is_users_class(type(value)) and not is_a(value, type)):
        return dict(own_attributes(value))
    return {}


class _Sieve:
    """Copies a value with None for each item that is lost. An object becomes a dict."""

    def __init__(self, can_be_kept: Callable[[Any], bool]) -> None:
        self._can_be_kept = can_be_kept
        self._opened: set[int] = set()
        self.has_saved_any = False
        self.left_out: list[str] = []

    def rest_of(self, value: Any, path: str, depth: int) -> Any:
        members = _members(value)
        if not members or id(value) in self._opened or depth > _DEEPEST:
            self.left_out.append(path)
            return None
        self._opened.add(id(value))
        rest = {}
        for key, member in members.items():
            if self._can_be_kept(member):
                rest[key] = member
                self.has_saved_any |= member is not None
            else:
                step = f"[{key!r}]" if is_a(value, dict, list, tuple) else f".{key}"
                rest[key] = self.rest_of(member, path + step, depth + 1)
        return type(value)(rest.values()) if type(value) in (list, tuple) else rest
