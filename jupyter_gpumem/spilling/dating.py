"""Let a tensor keep the cell that made it, although a move gives it a new block."""

import weakref
from typing import Any, NamedTuple

from ..pytorch import memory_map
from ..tracking.origins import Origins
from .ram import address_of


class _Record(NamedTuple):
    address: int
    cell: int | None


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def remember(origins: Origins, storages: dict[int, Any]) -> None:
    """Note the cell of each storage that has none yet. The keys are their addresses."""
    sizes = memory_map.read().sizes
    cells = origins.of({address: sizes.get(address, 0) for address in storages})
    for address, storage in storages.items():
        _records.setdefault(storage, _Record(address, cells[address]))


def tell(origins: Origins, storages: list[Any]) -> None:
    """Tell `origins` where these storages are now."""
    moved = {}
    for storage in storages:
        record = _records.get(storage)
        if record and record.address != address_of(storage):
            moved[address_of(storage)] = record.cell
    origins.restore(moved)
