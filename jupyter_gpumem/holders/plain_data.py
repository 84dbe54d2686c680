"""Recognise plain data, such as a list of records, which has no tensor in it.

Most of a large heap is plain data. Indexing it would double its RAM, and take several times as long
as this module does. The speed comes from going through the data a level at a time with `map` and
`compress`, which run no Python code for each object.
"""

import gc
import sys
from itertools import compress
from typing import Any

from ..interpreter.objects import is_hashed_by_identity
from .index import Kind, Kinds

_SAMPLE_SIZE = 16  # A few items are tried first, which cheaply rules out most other data.
_MOST_LEVELS = 8
_MOST_OBJECTS_PER_ITEM = 64
_WIDELY_SHARED = 12  # An object with more references than this is not private to the data.
_PLAIN_KINDS = {Kind.CONTAINER, Kind.CLASS, Kind.NUMPY_ARRAY}


def exits(items: list[Any], kinds: Kinds) -> list[Any] | None:
    """Return the classes and the widely shared objects that plain data refers to.

    Return None if the items contain a tensor or the like, or are too large or deep to tell quickly.
    """
    if len(items) > _SAMPLE_SIZE and exits(items[:_SAMPLE_SIZE], kinds) is None:
        return None
    outside: list[Any] = []
    allowance = _MOST_OBJECTS_PER_ITEM * len(items)
    for _ in range(_MOST_LEVELS):
        level = _group_by_kind(items, kinds)
        if level is None or not level.keys() <= _PLAIN_KINDS:
            return None
        if not all(map(kinds.is_numeric_array, level.get(Kind.NUMPY_ARRAY, ()))):
            return None
        outside += level.get(Kind.CLASS, ())
        containers = level.get(Kind.CONTAINER)
        if not containers:
            distinct = {id(value): value for value in outside}
            return list(distinct.values())
        if max(map(sys.getrefcount, containers)) > _WIDELY_SHARED:
            is_private = [count <= _WIDELY_SHARED for count in map(sys.getrefcount, containers)]
            outside += compress(containers, [not private for private in is_private])
            containers = list(compress(containers, is_private))
        items = gc.get_referents(*containers)
        allowance -= len(items)
        if allowance < 0:
            break
    return None


def _group_by_kind(items: list[Any], kinds: Kinds) -> dict[Kind, list[Any]] | None:
    """Group all items but the leaves. Return None if hashing a class would run the user's code."""
    classes = list(map(type, items))
    for metaclass in set(map(type, classes)):
        if not is_hashed_by_identity(metaclass):
            return None
    classes_by_kind: dict[Kind, set[type]] = {}
    for cls in set(classes):
        classes_by_kind.setdefault(kinds.of_class(cls), set()).add(cls)

    groups: dict[Kind, list[Any]] = {}
    for kind, matching in classes_by_kind.items():
        if kind is Kind.LEAF:
            continue
        if len(classes_by_kind) == 1:
            groups[kind] = items
        else:
            groups[kind] = list(compress(items, map(matching.__contains__, classes)))
    return groups
