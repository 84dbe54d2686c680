"""Take the items out of a built-in container and put them into one, past any overrides."""

from collections import OrderedDict, deque
from typing import Any

from ..interpreter.objects import is_a

_BASES: tuple[Any, ...] = (OrderedDict, dict, list, deque, set)


def is_container(value: Any) -> bool:
    return is_a(value, *_BASES)


def items(value: Any) -> list[Any]:
    """A dict gives pairs, and what is no container gives nothing."""
    if not is_container(value):
        return []
    base = _base(value)
    return list(base.items(value) if is_a(value, dict) else base.__iter__(value))


def refill(value: Any, new_items: list[Any]) -> None:
    if not is_container(value):
        return
    base = _base(value)
    base.clear(value)
    if is_a(value, dict):
        for key, item in new_items:
            base.__setitem__(value, key, item)
    elif base is set:
        base.update(value, new_items)
    else:
        base.extend(value, new_items)


def _base(value: Any) -> Any:
    return next(base for base in _BASES if is_a(value, base))
