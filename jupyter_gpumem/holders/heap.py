"""Look at the heap from the collector's side, for what no root has led to."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any

from ..probes import tensors
from .graph import Graph
from .roots import Roots
from .walk import Walk

_MOST_YOUNG_OBJECTS = 50_000
_PATIENCE = 2048
_FEW = 16  # the collector compares every reference in the heap with each object asked about
_MOST_STEPS_UP = 12


def sweep_young(walk: Walk) -> None:
    """A cycle that waits for the collector is often young."""
    young = _tracked_objects(0, 1)
    if len(young) < _MOST_YOUNG_OBJECTS:
        walk.sweep(young, _PATIENCE)
    young.clear()


def climb(walk: Walk, roots: Roots) -> bool:
    """From every tensor, go up through the references that the counts say are still missing.

    A few steps reach a module's globals or close a cycle, for far less than walking everything.
    True if there is nothing left to ask the collector about.
    """
    _sweep_tensors(walk)
    asked: set[int] = set()
    for _ in range(_MOST_STEPS_UP):
        wanted = Graph(walk.notes).short_of_referrers - asked
        if not wanted:
            return True
        sample = _sample(list(filter(wanted.__contains__, walk.notes.objects)))
        asked |= sample
        _take_referrers(walk, roots, sample)
    return False


def sweep_everything(walk: Walk) -> None:
    walk.sweep(_tracked_objects(None))
    walk.visit_library_classes()
    # The sweep leaves out tuples, as with a callback's arguments, and skims plain instances.
    short = Graph(walk.notes).short_of_referrers
    if 0 < len(short) <= _FEW:
        walk.take_in(_referrers(walk, short))


def _sample(oldest_first: list[int]) -> set[int]:
    """The newest lead on upwards, and the parent of one of the others often has many of them."""
    half = _FEW // 2
    newest, spread = oldest_first[-half:], oldest_first[:: len(oldest_first) // half + 1]
    return {*newest, *spread}


def _sweep_tensors(walk: Walk) -> None:
    """And then the storages that none of them has brought. Each refers to its class."""
    reader = tensors.reader()
    found = gc.get_referrers(*reader.classes())
    for base in (reader.tensor_type, reader.storage_type):
        walk.sweep(list(compress(found, map(issubclass, map(type, found), repeat(base)))))


def _take_referrers(walk: Walk, roots: Roots, keys: set[int]) -> None:
    referrers = _referrers(walk, keys)
    found = set(map(id, referrers))
    walk.take_in(referrers)
    walk.resume_at(found)
    for root, referents in roots.far(only=found):
        walk.start(root, referents)
    walk.visit_library_classes(only=found)


def _referrers(walk: Walk, keys: set[int]) -> list[Any]:
    walk.check_time()
    return gc.get_referrers(*map(walk.notes.objects.__getitem__, keys))


def _tracked_objects(*generations: int | None) -> list[Any]:
    """What the collector tracks, but no tuples: a second reference to one that another thread is
    still filling makes that thread fail. All of it runs in C, so no thread can come between."""
    found: list[Any] = []
    fill: Iterator[Any] = filter(None, map(found.extend, map(gc.get_objects, generations)))
    no_tuples = compress(found, map(is_not, map(type, found), repeat(tuple)))
    return list(chain(fill, no_tuples, iter(found.clear, None)))
