"""Which cell allocated each block, from the allocator's map before and after it."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ..pytorch import allocator, memory_map, tensors
from ..pytorch.allocator import Counters
from .nearby_tensors import nearby_tensors

BEFORE_TRACKING = -1
_NAME = re.compile(r"[^\W\d]\w*")
_DROPS_A_NAME = re.compile(r"\bdel\b|= *None\b|gpumem[ .]+free")
_STORAGES_PER_CELL, _STORAGES_IN_ALL = 64, 1024


class _Pending(NamedTuple):
    cell: int | None
    source: str


@dataclass
class _WatchedStorage:
    reference: Any  # a StorageWeakRef
    name: str | None = None  # the first variable that it was found under


class Origins:
    """A block is new if its address or size is. The allocator reuses both, so weak references to a
    few storages under each cell's variables tell a tensor that was made again from the old one.

    Reading the map takes time for every block. So a cell only leaves word that it has changed
    something, and the map is read after its reply, or when someone next needs the answer.
    """

    def __init__(self, namespace: Callable[[], dict[str, Any]], running: Callable[[], int | None]):
        self._namespace, self._running = namespace, running
        self._lock = threading.RLock()
        self._sizes: dict[int, int] = {}
        self._cells: dict[int, int | None] = {}
        self._watched: dict[int, _WatchedStorage] = {}  # oldest first
        self._levels: list[Counters] = []  # as of the last reading
        self._pending: _Pending | None = None

    @property
    def is_behind(self) -> bool:
        return self._pending is not None

    def charge(self, cell: int | None, levels: list[Counters], source: str = "") -> None:
        """All that is new since the last charge is this cell's."""
        with self._lock:
            self.catch_up()
            if _without_peaks(levels) != self._levels and not memory_map.why_no_map():
                self._pending = _Pending(cell, source)

    def catch_up(self) -> None:
        """Read the map for the last charge, if that is still to do. Any thread may call this."""
        with self._lock:
            pending, self._pending = self._pending, None
            if pending is None:
                return
            levels, sizes = _without_peaks(allocator.counters()), memory_map.read().sizes
            cells = self._cells_of(sizes, pending.cell)
            watched = {
                address: storage
                for address, storage in self._watched.items()
                if sizes.get(address) == self._sizes[address] and not storage.reference.expired()
            }
            self._levels, self._sizes, self._cells, self._watched = levels, sizes, cells, watched
            self._watch(pending.source)

    def restore(self, cells: dict[int, int | None]) -> None:
        """These new blocks have the data of older ones, and so their cells."""
        with self._lock:
            self.catch_up()
            sizes = memory_map.read().sizes if cells else {}
            for address in cells.keys() & sizes.keys():
                self._sizes[address], self._cells[address] = sizes[address], cells[address]
                self._watched.pop(address, None)

    def before_cell(self, source: str) -> None:
        """Remember what a cell is about to delete, to recognise it if it lives on."""
        if self._sizes and _DROPS_A_NAME.search(source):
            with self._lock:
                self._watch(source)

    def of(self, sizes: dict[int, int]) -> dict[int, int | None]:
        """The cell of each of these blocks. One that is not on record is the running cell's."""
        with self._lock:
            self.catch_up()
            return self._cells_of(sizes, self._running())

    def on_record(self, sizes: dict[int, int]) -> set[int]:
        """Those of these blocks that are from before the running cell."""
        with self._lock:
            self.catch_up()
            remade = self._remade()
            return {a for a, size in sizes.items() if self._sizes.get(a) == size} - remade

    def former_names(self) -> dict[int, str]:
        """The variable under which each watched block was first seen."""
        with self._lock:
            self.catch_up()
            remade = self._remade()
            return {
                a: each.name for a, each in self._watched.items() if each.name and a not in remade
            }

    def _cells_of(self, sizes: dict[int, int], new: int | None) -> dict[int, int | None]:
        cells = self._cells.copy()
        for address, _ in self._sizes.items() ^ sizes.items():  # those that came, went or changed
            if address in sizes:
                cells[address] = new
            else:
                del cells[address]
        for address in self._remade() & sizes.keys():
            cells[address] = new
        return cells

    def _remade(self) -> set[int]:
        return {address for address, each in self._watched.items() if each.reference.expired()}

    def _watch(self, source: str) -> None:
        """Watch a few storages under each name in the source, and under the cell's result."""
        if not source or not tensors.reader().weak_reference:
            return
        reader, namespace = tensors.reader(), self._namespace()
        names = [name for name in dict.fromkeys(_NAME.findall(source)) if name in namespace]
        found = ((n, tensor) for n in (*names, "_") for tensor in nearby_tensors(namespace.get(n)))
        with tensors.undisturbed():
            for name, tensor in islice(found, _STORAGES_PER_CELL):
                storage = reader.gpu_storage(tensor)
                if storage is None or (address := reader.address(storage)) not in self._sizes:
                    continue
                if address not in self._watched:
                    self._watched[address] = _WatchedStorage(reader.weak_reference(storage))
                if name != "_" and not self._watched[address].name:
                    self._watched[address].name = name
        for address in list(self._watched)[:-_STORAGES_IN_ALL]:
            del self._watched[address]


def _without_peaks(levels: list[Counters]) -> list[Counters]:
    return [level.without_peaks() for level in levels]
