"""Look at the heap from the collector's side, for what no root has led to."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any

from .barren import CHUNK
from .graph import Graph
from .roots import Roots
from .walk import Walk

_MOST_YOUNG_OBJECTS = 50_000
_FEW = 16  # the collector compares every reference in the heap with each object asked about
_MOST_STEPS_UP = 12
_PATIENCE = 2048


def sweep_young(walk: Walk) -> None:
    """A cycle that waits for the collector is often young."""
    young = _tracked_objects(0, 1)
    if len(young) < _MOST_YOUNG_OBJECTS:
        walk.sweep(young, _PATIENCE)
    young.clear()


def climb(walk: Walk, roots: Roots) -> None:
    """From every tensor, go up through the references that the counts say are still missing.

    A few steps reach a module's globals or close a cycle, for far less than walking everything.
    """
    walk.sweep(_tensors(walk), _PATIENCE)
    asked: set[int] = set()
    for _ in range(_MOST_STEPS_UP):
        wanted = Graph(walk).unseen - asked
        if not wanted:
            return
        asked |= wanted
        referrers = _referrers(walk, wanted)
        for root, referents in roots.namespaces(only=set(map(id, referrers))):
            walk.start(root, referents)
        walk.sweep(referrers, _PATIENCE)


def sweep_everything(walk: Walk) -> None:
    walk.sweep(_tracked_objects(None))
    walk.visit_library_classes()
    # The arguments of a callback that C code keeps are in a tuple, which the sweep has left out.
    unseen = Graph(walk).unseen
    if 0 < len(unseen) <= _FEW:
        walk.sweep([each for each in _referrers(walk, unseen) if type(each) is tuple])


def _tensors(walk: Walk) -> list[Any]:
    classes = set(map(id, walk.reader.tensor_classes()))
    tracked = _tracked_objects(None)
    try:
        return list(compress(tracked, map(classes.__contains__, map(id, map(type, tracked)))))
    finally:
        tracked.clear()


def _referrers(walk: Walk, keys: set[int]) -> list[Any]:
    walk.check_time()
    if len(keys) <= _FEW:
        return gc.get_referrers(*map(walk.objects.__getitem__, keys))

    def refer(*objects: Any) -> bool:
        return not keys.isdisjoint(map(id, gc.get_referents(*objects)))

    tracked = _tracked_objects(None)
    try:
        chunks = (tracked[start : start + CHUNK] for start in range(0, len(tracked), CHUNK))
        return [each for chunk in chunks if refer(*chunk) for each in chunk if refer(each)]
    finally:
        tracked.clear()


def _tracked_objects(*generations: int | None) -> list[Any]:
    """What the collector tracks, but no tuples: a second reference to one that another thread is
    still filling makes that thread fail. All of it runs in C, so no thread can come between."""
    found: list[Any] = []
    fill: Iterator[Any] = filter(None, map(found.extend, map(gc.get_objects, generations)))
    no_tuples = compress(found, map(is_not, map(type, found), repeat(tuple)))
    return list(chain(fill, no_tuples, iter(found.clear, None)))
