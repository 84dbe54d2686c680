"""What can still be saved of a variable that cannot be kept whole."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..interpreter.objects import MISSING, class_attribute, is_a, own_attributes
from .losses import Kind, Loss

_DEEPEST = 10


class Rescue(NamedTuple):
    """It is kept under the variable's name and this suffix."""

    suffix: str
    value: Any


def rescue(value: Any, loss: Loss, can_be_kept: Callable[[Any], bool]) -> Rescue | None:
    """One hook or attribute must not cost a model's training, nor one dead tensor a history."""
    if loss.kind is Kind.DEAD_CONTEXT and type(value) in (dict, list, tuple):
        left: list[Any] = []
        rest = _without_what_is_lost(value, can_be_kept, left, depth=0)
        return Rescue("rest", rest) if left else None
    if loss.needs_consent:
        with contextlib.suppress(Exception):
            if state := _state_dicts(value):
                return Rescue("state_dict", state)
    return None


def _state_dicts(value: Any) -> Any:
    """Its own, or else those of its items or attributes, by their keys."""
    if _has_state_dict(value):
        return value.state_dict()
    if is_a(value, dict):
        members = dict(value)
    elif is_a(value, list, tuple):
        members = dict(enumerate(value))
    else:
        members = own_attributes(value)
    return {key: member.state_dict() for key, member in members.items() if _has_state_dict(member)}


def _has_state_dict(value: Any) -> bool:
    return class_attribute(type(value), "state_dict") is not MISSING


def _without_what_is_lost(
    value: Any, can_be_kept: Callable[[Any], bool], left: list[Any], depth: int
) -> Any:
    """None takes the place of each lost item. `left` collects the items that remain."""
    if can_be_kept(value):
        if value is not None:
            left.append(value)
        return value
    if type(value) not in (dict, list, tuple) or depth > _DEEPEST:
        return None
    items = value.values() if type(value) is dict else value
    rest = [_without_what_is_lost(item, can_be_kept, left, depth + 1) for item in items]
    return dict(zip(value, rest, strict=True)) if type(value) is dict else type(value)(rest)
