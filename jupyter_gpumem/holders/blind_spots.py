"""Whether asking the collector for referrers can have missed any.

It does not see into NumPy's arrays or autograd's nodes, it forgets dicts and tuples that hold only
such things, and it skips what `gc.freeze()` has set aside. Ruling these out takes one pass over the
heap's references, in bulk, which is several times faster than walking it.
"""

import gc
from collections.abc import Iterable
from itertools import compress, filterfalse, starmap
from typing import Any

from ..probes import tensors
from .counts import other_references
from .graph import Graph
from .kinds import Kind
from .walk import Walk

_FROZEN_BY_PYTHON = 1000  # some versions start with a few hundred
_STRETCH = 8192
_OPAQUE = (Kind.TENSOR, Kind.STORAGE, Kind.NODE, Kind.ARRAY)
_FORGETTABLE = {id(dict), id(tuple)}


def may_hide_referrers(walk: Walk) -> bool:
    notes = walk.notes
    graph = Graph(notes)
    short, pinned = graph.short_of_referrers, graph.pinned
    if not all(map(gc.is_tracked, map(notes.objects.__getitem__, short))):
        return True
    # A storage that came with a tensor is no node, so nobody has asked who else refers to it.
    storages = map(notes.objects.__getitem__, map(notes.storage_at.__getitem__, pinned))
    if max(other_references(storages), default=0) > tensors.reader().native_reference:
        return True
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON or _Scan(walk, short).finds_any()


class _Scan:
    def __init__(self, walk: Walk, short: set[int]) -> None:
        self._walk, self._notes, self._short = walk, walk.notes, short
        self._opened: set[int] = set()
        # All in C, so that no other thread meets our reference to a tuple that it is still filling.
        self._pending: list[Any] = next(starmap(gc.get_referents, map(gc.get_objects, [None])))

    def finds_any(self) -> bool:
        try:
            while self._pending:
                self._walk.check_time()
                if self._finds_in_next_stretch():
                    return True
            return False
        finally:
            self._pending.clear()

    def _finds_in_next_stretch(self) -> bool:
        values = self._pending[-_STRETCH:]
        del self._pending[-_STRETCH:]
        type_ids = list(map(id, map(type, values)))
        kinds = self._notes.kinds.among(values, type_ids)
        if not _FORGETTABLE.isdisjoint(kinds):
            containers = compress(values, map(_FORGETTABLE.__contains__, type_ids))
            forgotten = self._unopened(filterfalse(gc.is_tracked, containers))
            self._pending += gc.get_referents(*forgotten)
        opaque = {each for each, kind in kinds.items() if kind in _OPAQUE}
        found = compress(values, map(opaque.__contains__, type_ids)) if opaque else ()
        return any(map(self._may_hide, self._unopened(found)))

    def _may_hide(self, value: Any) -> bool:
        notes, key = self._notes, id(value)
        kind = notes.kinds.of(value)
        if kind is Kind.ARRAY:
            held = notes.kinds.held_by_array(value)
            self._pending += held
            return not self._short.isdisjoint(map(id, held))
        if kind is Kind.NODE:
            return key not in notes.autograd_nodes
        return key not in notes.objects and key not in notes.fences

    def _unopened(self, values: Iterable[Any]) -> list[Any]:
        listed = list(values)
        by_key = dict(zip(map(id, listed), listed, strict=True))
        fresh = set(filterfalse(self._opened.__contains__, by_key))
        self._opened |= fresh
        return list(map(by_key.__getitem__, fresh))
