"""Pass over records of numbers and text in bulk, with no Python code for each of them."""

import gc
from collections.abc import Iterator, Sequence, Set
from itertools import compress
from typing import Any

from .reducers import LONG, SCALARS

_CONTAINERS = frozenset(map(id, (dict, list, tuple)))
_TEXTS = frozenset(map(id, (str, bytes)))
_PLAIN = SCALARS | _CONTAINERS
_SLICE = 1024  # items
_WORTH_A_TRY = 16  # items
_DEEPEST = 8
_MOST_PER_ITEM = 64  # It bounds the work on a container that many records share.


def slices(items: Sequence[Any], fences: Set[int]) -> Iterator[tuple[int, Sequence[Any], bool]]:
    """Where each slice starts, its items, and whether they are plain all the way down. A container
    whose id is among `fences` is not plain."""
    for start in range(0, len(items), _SLICE):
        some = items[start : start + _SLICE]
        yield start, some, len(items) >= _WORTH_A_TRY and _are_plain(some, fences)


def _are_plain(level: Sequence[Any], fences: Set[int]) -> bool:
    widest = _MOST_PER_ITEM * len(level)
    for _ in range(_DEEPEST):
        classes = list(map(id, map(type, level)))
        if not _PLAIN.issuperset(classes):
            return False
        texts = compress(level, map(_TEXTS.__contains__, classes))
        if max(map(len, texts), default=0) >= LONG:
            return False
        containers = list(compress(level, map(_CONTAINERS.__contains__, classes)))
        if not containers:
            return True
        if not fences.isdisjoint(map(id, containers)) or sum(map(len, containers)) > widest:
            return False
        level = gc.get_referents(*containers)
    return False
