"""Recognise plain data, which leads to no tensor, many objects at a time.

Most of a large heap is such data. Going through it a level at a time, with no Python code for
each object, is several times faster than noting its references.
"""

import gc
from collections.abc import Set as AbstractSet
from itertools import compress, islice
from operator import not_
from typing import Any

from ..probes.objects import collection_type
from .kinds import Kind, Kinds

CHUNK = 1000
_SAMPLE = 16
_DEPTH = 8
_CONTAINERS = (Kind.PLAIN, Kind.COLLECTION)
_HARMLESS = {Kind.LEAF, Kind.CLASS, *_CONTAINERS}


def starts_barren(collection: Any, kinds: Kinds, fences: AbstractSet[int]) -> bool:
    """Whether this is a large collection whose first items are plain data."""
    base = collection_type(collection)
    if base.__len__(collection) <= CHUNK:
        return False
    items = dict.values(collection) if base is dict else base.__iter__(collection)
    try:
        return classes_if_barren(list(islice(items, _SAMPLE)), kinds, fences) is not None
    except RuntimeError:  # another thread has changed it
        return True


def classes_if_barren(items: list[Any], kinds: Kinds, fences: AbstractSet[int]) -> list[Any] | None:
    """If plain data is all that `items` lead to, its references to classes; else None."""
    # If they all refer to one large thing, a few show that at a fraction of the cost.
    if len(items) > _SAMPLE and classes_if_barren(items[:_SAMPLE], kinds, fences) is None:
        return None
    classes: list[Any] = []
    allowance = 32 * len(items)
    for _ in range(_DEPTH):
        type_ids = list(map(id, map(type, items)))
        kind_of = kinds.among(items, type_ids)
        if not _HARMLESS.issuperset(kind_of.values()):
            return None
        if metaclasses := {each for each, kind in kind_of.items() if kind is Kind.CLASS}:
            classes += compress(items, map(metaclasses.__contains__, type_ids))
        inner = {each for each, kind in kind_of.items() if kind in _CONTAINERS}
        if not inner:
            return classes
        if metaclasses:  # leaves may stay, since they refer to nothing
            items = list(compress(items, map(inner.__contains__, type_ids)))
        items = gc.get_referents(*items)
        allowance -= len(items)
        if allowance < 0:
            break
        # Functions and frames refer to their globals, and other objects to modules and the shell.
        if Kind.PLAIN in kind_of.values() and not fences.isdisjoint(map(id, items)):
            items = list(compress(items, map(not_, map(fences.__contains__, map(id, items)))))
    return None
