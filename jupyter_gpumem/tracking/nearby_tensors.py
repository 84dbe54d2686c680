"""Find a few tensors under a value, at a small fixed cost."""

import gc
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..interpreter.objects import is_a, module_name, own_attributes
from ..pytorch import tensors

_MOST_STEPS = 96
# Only this many items are looked at, at the start and at the end of a container.
_FIRST_ITEMS = 16
_LAST_ITEMS = 8


def nearby_tensors(value: object) -> Iterator[Any]:
    """Look into containers, models, and instances of the notebook's own classes."""
    reader = tensors.reader()
    pending = deque([value])
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        item = pending.popleft()
        if is_a(item, reader.tensor_type):
            yield item
        elif is_a(item, list, tuple, deque, dict):
            pending.extendleft(_both_ends(item))
        elif is_a(item, reader.module_type):
            attributes = own_attributes(item)
            pending.extendleft((attributes.get("_modules"), attributes.get("_parameters")))
        elif module_name(type(item)) == "__main__" and not is_a(item, type, set, frozenset):
            pending.extend(gc.get_referents(item))


def _both_ends(container: Any) -> list[Any]:
    """Return a container's first items, and its last ones, since that is where a cell appends."""
    if is_a(container, dict):
        container = dict.values(container)
    base = _built_in_type(container)
    try:
        items = list(islice(base.__iter__(container), _FIRST_ITEMS))
        if base is not tuple and base.__len__(container) > _FIRST_ITEMS:
            items += islice(base.__reversed__(container), _LAST_ITEMS)
    except RuntimeError:  # Another thread has changed the container.
        return []
    return items


def _built_in_type(container: object) -> Any:
    """Return the type whose methods read a container without running a subclass's overrides."""
    for base in (list, tuple, deque):
        if is_a(container, base):
            return base
    return type(container)
