"""Recognise plain data, such as a list of records, which has no tensor in it.

Most of a large heap is such data. To index it would take as much RAM again, and several times
longer than this, which goes through it a level at a time with no Python code for each object.
"""

import gc
import sys
from itertools import compress
from typing import Any

from ..interpreter.objects import is_hashed_by_identity
from .kinds import Kind, Kinds

_SAMPLE = 16  # items that show at little cost when the rest is not worth a try
_DEEPEST = 8
_MOST_PER_ITEM = 64
_WIDELY_SHARED = 12  # references


def exits(items: list[Any], kinds: Kinds) -> list[Any] | None:
    """If these items are plain data, where it leads on: to classes, and to widely shared objects.

    None if there is a tensor or the like in them, or if they are too large or deep to tell quickly.
    """
    if len(items) > _SAMPLE and exits(items[:_SAMPLE], kinds) is None:
        return None
    found: list[Any] = []
    allowance = _MOST_PER_ITEM * len(items)
    for _ in range(_DEEPEST):
        level = _by_kind(items, kinds)
        if level is None or not level.keys() <= {Kind.CONTAINER, Kind.CLASS, Kind.ARRAY}:
            return None
        if not all(kinds.is_numeric_array(each) for each in level.get(Kind.ARRAY, ())):
            return None
        found += level.get(Kind.CLASS, ())
        containers = level.get(Kind.CONTAINER)
        if not containers:
            return list({id(each): each for each in found}.values())
        if max(map(sys.getrefcount, containers)) > _WIDELY_SHARED:
            unshared = [count <= _WIDELY_SHARED for count in map(sys.getrefcount, containers)]
            found += compress(containers, [not each for each in unshared])
            containers = list(compress(containers, unshared))
        items = gc.get_referents(*containers)
        allowance -= len(items)
        if allowance < 0:
            break
    return None


def _by_kind(items: list[Any], kinds: Kinds) -> dict[Kind, list[Any]] | None:
    """The items that are no leaves. None if hashing their classes would run the user's code."""
    classes = list(map(type, items))
    if not all(is_hashed_by_identity(metaclass) for metaclass in set(map(type, classes))):
        return None
    of_kind: dict[Kind, set[type]] = {}
    for cls in set(classes):
        of_kind.setdefault(kinds.of_class(cls), set()).add(cls)
    if len(of_kind) == 1 and Kind.LEAF not in of_kind:
        return dict.fromkeys(of_kind, items)
    of_kind.pop(Kind.LEAF, None)
    return {
        k: list(compress(items, map(some.__contains__, classes))) for k, some in of_kind.items()
    }
