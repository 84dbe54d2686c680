"""Pass over records of numbers and text in bulk, with no Python code for each of them."""

import gc
from collections.abc import Iterator, Sequence, Set
from itertools import compress
from typing import Any

from .reducers import SCALARS

_CONTAINERS = frozenset(map(id, (dict, list, tuple)))
_PLAIN = SCALARS | _CONTAINERS
_SLICE = 1024  # items
_WORTH_A_TRY = 16  # items
_DEEPEST = 8
_WIDEST = 2**22  # items on one level


def slices(items: Sequence[Any], fences: Set[int]) -> Iterator[tuple[int, Sequence[Any], bool]]:
    """Where each slice starts, its items, and whether they are plain all the way down. A container
    whose id is among `fences` is not plain."""
    for start in range(0, len(items), _SLICE):
        some = items[start : start + _SLICE]
        yield start, some, len(items) >= _WORTH_A_TRY and _are_plain(some, fences)


def _are_plain(level: Sequence[Any], fences: Set[int]) -> bool:
    for _ in range(_DEEPEST):
        classes = list(map(id, map(type, level)))
        if not _PLAIN.issuperset(classes):
            return False
        containers = list(compress(level, map(_CONTAINERS.__contains__, classes)))
        if not containers:
            return True
        if not fences.isdisjoint(map(id, containers)) or sum(map(len, containers)) > _WIDEST:
            return False
        level = gc.get_referents(*containers)
    return False
