"""Find a few tensors under a value, at a small fixed cost."""

import gc
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..interpreter.objects import is_a, module_name, own_attributes
from ..pytorch import tensors

_MOST_STEPS = 96
_FIRST, _LAST = 16, 8  # the items looked at in a container


def nearby_tensors(value: object) -> Iterator[Any]:
    """Looks into containers, models, and instances of the notebook's own classes."""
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
    """The first items, and the last, which is where a cell appends."""
    items = dict.values(container) if is_a(container, dict) else container
    # The built-in type's methods, past any overrides of a subclass.
    base: Any = next(each for each in (list, tuple, deque, type(items)) if is_a(items, each))
    try:
        found = list(islice(base.__iter__(items), _FIRST))
        if base is not tuple and base.__len__(items) > _FIRST:
            found += islice(base.__reversed__(items), _LAST)
    except RuntimeError:  # another thread has changed it
        return []
    return found
