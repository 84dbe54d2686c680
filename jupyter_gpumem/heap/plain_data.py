"""Recognise plain data, such as a list of records, which has no tensor in it.

Most of a large heap is such data. To index it would take about as much RAM again as it has.
"""

import gc
from typing import Any

from .index import HeapIndex
from .kinds import Kind, Kinds

_DEEPEST = 8
_MOST_PER_ITEM = 64


def exits(items: list[Any], index: HeapIndex, kinds: Kinds) -> list[Any] | None:
    """If these items are plain data, where it leads on: to classes and to objects already indexed.

    None if there is a tensor or the like in them, or if they are too large or deep to tell quickly.
    """
    found: dict[int, Any] = {}
    allowance = _MOST_PER_ITEM * len(items)
    by_type, leaf, container = kinds.by_type, Kind.LEAF, Kind.CONTAINER
    for _ in range(_DEEPEST):
        containers = {}
        for value in items:
            kind = by_type.get(id(type(value))) or kinds.of(value)
            if kind is leaf or (node := id(value)) in index.fences:
                continue
            if kind is container and node not in index.first_parent:
                containers[node] = value
            elif kind is Kind.CLASS or node in index.first_parent:
                found[node] = value
            elif not kinds.is_numeric_array(value):
                return None
        if not containers:
            return list(found.values())
        items = gc.get_referents(*containers.values())
        allowance -= len(items)
        if allowance < 0:
            break
    return None
