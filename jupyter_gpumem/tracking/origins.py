"""Record which cell allocated each block, and which variable it was under."""

import re
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..pytorch import allocator, memory_map, tensors
from ..pytorch.allocator import Counters
from .nearby_tensors import nearby_tensors

BEFORE_TRACKING = -1
_NAME = re.compile(r"[^\W\d]\w*")
_MAY_DELETE = re.compile(r"\bx?del\b|= *None\b|globals\(\)|gpumem[ .]+free")
_LAST_RESULT = "_"
_MOST_TENSORS_PER_CELL = 64
_MOST_WATCHED_STORAGES = 1024


def may_delete(source: str) -> bool:
    """Tell, without parsing a cell, whether it could delete a variable."""
    return bool(_MAY_DELETE.search(source))


def block_of(tensor: Any) -> int | None:
    """Return the address of a tensor's GPU block, if the block can be watched."""
    reader = tensors.reader()
    storage = reader.gpu_storage(tensor)
    if storage is None:
        return None
    # A parked storage has address 0. In older PyTorch, watching it would keep its copy in CPU RAM.
    return reader.address(storage) or None


class WatchedStorage:
    """A weak reference to a tensor's storage, which tells when its block has been freed."""

    def __init__(self, tensor: Any) -> None:
        reader = tensors.reader()
        self._reference = reader.weak_reference(reader.gpu_storage(tensor))
        self.name: str | None = None  # The storage was first found under this variable.

    @property
    def is_freed(self) -> bool:
        return bool(self._reference.expired())


class _Charge(NamedTuple):
    """A cell whose new blocks have not been recorded yet."""

    cell: int | None
    source: str


class Origins:
    """Compares the allocator's map before and after each cell.

    A block is new if its address or its size is new. The allocator reuses both, so we also watch a
    few storages under each cell's variables. That tells a remade tensor from the old one.

    Reading the map takes time for every block. So a cell only notes that it has changed something.
    The map is read after the cell's reply, or when someone next needs an answer.
    """

    def __init__(self, namespace: Callable[[], dict[str, Any]], running: Callable[[], int | None]):
        self._namespace = namespace
        self._running_cell = running
        self._lock = threading.RLock()
        # The keys of these three are the addresses of blocks.
        self._sizes: dict[int, int] = {}
        self._cells: dict[int, int | None] = {}
        self._watched: dict[int, WatchedStorage] = {}  # The oldest is first.
        self._levels: list[Counters] = []  # These are from the last reading of the map.
        self._pending: _Charge | None = None

    @property
    def is_behind(self) -> bool:
        return self._pending is not None

    def charge(self, cell: int | None, levels: list[Counters], source: str = "") -> None:
        """Give this cell every block that is new since the last charge."""
        with self._lock:
            self.catch_up()
            if _without_peaks(levels) != self._levels and not memory_map.why_no_map():
                self._pending = _Charge(cell, source)

    def catch_up(self) -> None:
        """Read the map for the last charge, if that is still to do. Any thread may call this."""
        with self._lock:
            charge = self._pending
            if charge is None:
                return
            self._pending = None
            levels = _without_peaks(allocator.counters())
            sizes = memory_map.read().sizes
            cells = self._cells_of(sizes, charge.cell)
            self._watched = {
                address: storage
                for address, storage in self._watched.items()
                if sizes.get(address) == self._sizes[address] and not storage.is_freed
            }
            self._levels, self._sizes, self._cells = levels, sizes, cells
            self._watch_variables_in(charge.source)

    def restore(self, cells: dict[int, int | None]) -> None:
        """Give these new blocks the cells of the older blocks whose data they now hold."""
        with self._lock:
            self.catch_up()
            if not cells:
                return
            sizes = memory_map.read().sizes
            for address in cells.keys() & sizes.keys():
                self._sizes[address] = sizes[address]
                self._cells[address] = cells[address]
                self._watched.pop(address, None)

    def before_cell(self, source: str) -> None:
        """Remember what a cell is about to delete, to recognise it if it lives on."""
        if self._sizes and may_delete(source):
            with self._lock:
                self._watch_variables_in(source)

    def of(self, sizes: dict[int, int]) -> dict[int, int | None]:
        """Find each block's cell. A block that is not on record belongs to the running cell."""
        with self._lock:
            self.catch_up()
            return self._cells_of(sizes, self._running_cell())

    def on_record(self, sizes: dict[int, int]) -> set[int]:
        """Select the blocks that were allocated before the running cell."""
        with self._lock:
            self.catch_up()
            same = {address for address, size in sizes.items() if self._sizes.get(address) == size}
            return same - self._freed_addresses()

    def former_names(self) -> dict[int, str]:
        """Map each watched block to the variable under which it was first seen."""
        with self._lock:
            self.catch_up()
            names = {}
            for address, storage in self._watched.items():
                if storage.name and not storage.is_freed:
                    names[address] = storage.name
            return names

    def _cells_of(self, sizes: dict[int, int], new_cell: int | None) -> dict[int, int | None]:
        cells = self._cells.copy()
        # These blocks have appeared, gone, or changed their size.
        for address, _ in self._sizes.items() ^ sizes.items():
            if address in sizes:
                cells[address] = new_cell
            else:
                del cells[address]
        for address in self._freed_addresses() & sizes.keys():
            cells[address] = new_cell
        return cells

    def _freed_addresses(self) -> set[int]:
        """Any block that is now at one of these addresses is a new one."""
        return {address for address, storage in self._watched.items() if storage.is_freed}

    def _watch_variables_in(self, source: str) -> None:
        """Watch a few storages under each variable in the source, and under the cell's result."""
        if not source:
            return
        with tensors.undisturbed():
            for name, tensor in islice(self._tensors_named_in(source), _MOST_TENSORS_PER_CELL):
                address = block_of(tensor)
                if address is None or address not in self._sizes:
                    continue
                if address not in self._watched:
                    self._watched[address] = WatchedStorage(tensor)
                storage = self._watched[address]
                if name != _LAST_RESULT and not storage.name:
                    storage.name = name
        for address in list(self._watched)[:-_MOST_WATCHED_STORAGES]:
            del self._watched[address]

    def _tensors_named_in(self, source: str) -> Iterator[tuple[str, Any]]:
        namespace = self._namespace()
        for name in dict.fromkeys([*_NAME.findall(source), _LAST_RESULT]):
            if name in namespace:
                for tensor in nearby_tensors(namespace.get(name)):
                    yield name, tensor


def _without_peaks(levels: list[Counters]) -> list[Counters]:
    return [level.without_peaks() for level in levels]
