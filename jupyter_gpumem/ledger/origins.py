"""Which cell allocated each block.

Blocks are compared by address and size between cells. The allocator reuses both, so a tensor that
is deleted and made again would look older than it is: witnesses on the cell's variables tell.
"""

import gc
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..probes import allocator, pytorch, tensors
from ..probes.tensors import StorageWitness

BEFORE_TRACKING = -1
_NAME = re.compile(r"[^\W\d]\w*")
_DROPS_A_NAME = re.compile(r"\bdel\b|= *None\b|gpumem +free")
_WITNESSES_PER_CELL = 64
_WITNESSES_IN_ALL = 1024


class _Witness(NamedTuple):
    name: str
    storage: StorageWitness


class Origins:
    def __init__(self) -> None:
        self._cells: dict[int, int | None] = {}  # by address
        self._sizes: dict[int, int] = {}
        self._layouts: dict[int, allocator.Layout] = {}  # by segment
        self._witnesses: dict[int, _Witness] = {}  # by address, oldest first

    @property
    def has_blocks(self) -> bool:
        return bool(self._sizes)

    def update(self, cell: int | None) -> None:
        """Charge every block that is new since the last update to `cell`."""
        with allocator.collector_paused():
            gone, present = self._changed_segments()
        for address in gone - present.keys():
            del self._cells[address], self._sizes[address]
        for address, size in present.items():
            if self._sizes.get(address) != size:
                self._cells[address], self._sizes[address] = cell, size
        for address in [a for a, witness in self._witnesses.items() if witness.storage.expired()]:
            del self._witnesses[address]
            if address in self._cells:
                self._cells[address] = cell

    def _changed_segments(self) -> tuple[set[int], dict[int, int]]:
        """The blocks that these had, and the sizes of those that they have. Most stay the same."""
        outdated, layouts, changed = dict(self._layouts), {}, []
        for segment in allocator.segments() or ():
            start = segment["address"]
            layouts[start] = allocator.layout(segment)
            if outdated.get(start) == layouts[start]:
                del outdated[start]
            else:
                changed.append(segment)
        self._layouts = layouts
        gone = {a for layout in outdated.values() for a in layout.addresses if a in self._sizes}
        on_cards = allocator.live_blocks(changed).values()
        return gone, {address: size for blocks in on_cards for address, size in blocks.items()}

    def of(self, sizes: dict[int, int], running: int | None) -> dict[int, int | None]:
        """The cell of each of these blocks. One that is not on record is the running cell's."""
        known, earlier = self._cells, self._sizes
        cells = (
            known.copy()
            if sizes == earlier
            else {
                address: known[address] if earlier.get(address) == size else running
                for address, size in sizes.items()
            }
        )
        for address, witness in self._witnesses.items():
            if address in cells and witness.storage.expired():
                cells[address] = running
        return cells

    def former_names(self) -> dict[int, str]:
        """The variable under which each witnessed block was first seen."""
        return {a: w.name for a, w in self._witnesses.items() if not w.storage.expired()}

    def witness_before(self, source: str, namespace: dict[str, Any]) -> None:
        """Remember what a cell is about to delete, to recognise it if it lives on."""
        if self._sizes and _DROPS_A_NAME.search(source):
            self.witness(source, namespace)

    def witness(self, source: str, namespace: dict[str, Any]) -> None:
        """Put witnesses on a few storages under each variable that `source` mentions."""
        if not pytorch.started() or not StorageWitness.available():
            return
        reader = tensors.reader()
        names = [name for name in dict.fromkeys(_NAME.findall(source)) if name in namespace]
        found = ((name, t) for name in names for t in _some_tensors(namespace.get(name)))
        with tensors.undisturbed():
            for name, tensor in islice(found, _WITNESSES_PER_CELL):
                storage = reader.storage(tensor)
                address = 0 if storage is None else reader.address(storage)
                if address in self._sizes and address not in self._witnesses:
                    self._witnesses[address] = _Witness(name, StorageWitness(storage))
        for address in list(self._witnesses)[:-_WITNESSES_IN_ALL]:
            del self._witnesses[address]


def _some_tensors(value: object) -> Iterator[Any]:
    """The first tensors in a tensor, a model or a plain container, at a small fixed cost."""
    reader = tensors.reader()
    pending = deque([value])
    for _ in range(96):
        if not pending:
            return
        item: Any = pending.popleft()
        cls = type(item)
        if issubclass(cls, reader.tensor_type):
            yield item
        elif cls is list or cls is tuple:
            pending.extendleft(item[:16])
        elif issubclass(cls, dict):
            pending.extendleft(list(islice(dict.values(item), 16)))
        elif issubclass(cls, reader.module_type):
            for attributes in gc.get_referents(item):
                if type(attributes) is dict and "_parameters" in attributes:
                    pending.extendleft((attributes.get("_modules"), attributes["_parameters"]))
