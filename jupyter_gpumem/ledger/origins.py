"""Which cell allocated each block.

The allocator's map of blocks is compared by address and size between cells. Witnesses on the
storages under a cell's variables help in two ways. The allocator reuses addresses, and they tell a
tensor that was made again from the one that it replaces. And the map is slow to read, which is not
needed when they account for all that the counters show.
"""

import re
from collections.abc import Sequence
from itertools import compress, islice
from operator import ne, sub
from typing import Any

from ..probes import allocator, pytorch, tensors
from ..probes.allocator import Counters
from ..probes.witness import Witness, some_tensors

BEFORE_TRACKING = -1
_NAME = re.compile(r"[^\W\d]\w*")
_DROPS_A_NAME = re.compile(r"\bdel\b|= *None\b|gpumem +free")
_WITNESSES_PER_CELL, _WITNESSES_IN_ALL = 64, 1024
_UNSIZED = 0  # a block that only a witness has shown: the allocator may have rounded it up
_SLOW_MAP = 1000  # blocks
_FEW_TEMPORARIES = 64


class Origins:
    def __init__(self) -> None:
        self._cells: dict[int, int | None] = {}  # by address, as are the next two
        self._sizes: dict[int, int] = {}
        self._witnesses: dict[int, Witness] = {}  # oldest first
        # Since the map was last read, a block up to this size may have been swapped unseen.
        self._doubt = 0

    @property
    def has_blocks(self) -> bool:
        return bool(self._sizes)

    def update(
        self,
        cell: int | None,
        before: Sequence[Counters],
        after: Sequence[Counters],
        source: str,
        namespace: dict[str, Any],
    ) -> None:
        """Charge every block that is new since the last update to `cell`."""
        gone = []
        for address in self._expired():
            gone.append(self._witnesses[address])
            self._forget(address)
        found = self._find_witnesses(source, namespace)
        new = {address: each for address, each in found.items() if address not in self._sizes}
        change = Counters(*map(sub, allocator.total(after), allocator.total(before)))
        if self._adds_up(change, list(new.values()), gone):
            self._cells.update(dict.fromkeys(new, cell))
            self._sizes.update(dict.fromkeys(new, _UNSIZED))
            if change.allocations > len(new):
                self._doubt = max(self._doubt, change.turnover - _bytes(list(new.values())))
        else:
            self._read_map(cell)
        self._keep(found)

    def witness_before(self, source: str, namespace: dict[str, Any]) -> None:
        """Remember what a cell is about to delete, to recognise it if it lives on."""
        if self._sizes and _DROPS_A_NAME.search(source):
            self._keep(self._find_witnesses(source, namespace))

    def of(self, sizes: dict[int, int], running: int | None) -> dict[int, int | None]:
        """The cell of each of these blocks. One that is not on record is the running cell's."""
        unrecorded = {} if sizes == self._sizes else self._unrecorded(sizes, running)
        return self._cells | unrecorded | dict.fromkeys(self._expired(), running)

    def former_names(self) -> dict[int, str]:
        """The variable under which each witnessed block was first seen."""
        return {a: w.name for a, w in self._witnesses.items() if w.name and not w.expired()}

    def _adds_up(self, change: Counters, new: list[Witness], gone: list[Witness]) -> bool:
        """Whether these are all that changed. Temporaries look the same in the counters as a block
        swapped for another of its size, so they pass only where the map is slow to read."""
        temporaries = change.allocations - len(new)
        return (
            change.blocks == len(new) - len(gone)
            and change.requested == _bytes(new) - _bytes(gone)
            and 0 <= temporaries <= (_FEW_TEMPORARIES if len(self._sizes) > _SLOW_MAP else 0)
        )

    def _read_map(self, cell: int | None) -> None:
        with allocator.collector_paused():
            sizes = allocator.block_sizes(allocator.segments() or [])
        unrecorded = self._unrecorded(sizes, cell)
        self._cells.update(unrecorded)
        self._sizes.update((address, sizes[address]) for address in unrecorded)
        if len(self._sizes) > len(sizes):
            for address in self._sizes.keys() - sizes.keys():
                self._forget(address)
        self._doubt = 0

    def _unrecorded(self, sizes: dict[int, int], cell: int | None) -> dict[int, int | None]:
        """The cells of the blocks that the record does not have at their present sizes."""
        known = self._sizes
        differing = list(compress(sizes, map(ne, sizes.values(), map(known.get, sizes))))
        swapped: set[int] = set()
        if self._doubt and differing:
            swapped = {n for a, n in known.items() if n <= self._doubt and sizes.get(a) != n}

        def cell_of(address: int) -> int | None:
            if known.get(address) == _UNSIZED:
                return self._cells[address]
            return None if sizes[address] in swapped else cell

        return {address: cell_of(address) for address in differing}

    def _expired(self) -> list[int]:
        return [address for address, witness in self._witnesses.items() if witness.expired()]

    def _forget(self, address: int) -> None:
        del self._cells[address], self._sizes[address]
        self._witnesses.pop(address, None)

    def _find_witnesses(self, source: str, namespace: dict[str, Any]) -> dict[int, Witness]:
        """For a few unwatched storages under the cell's result and each name that it mentions."""
        if not source or not pytorch.started() or not Witness.available():
            return {}
        reader, found = tensors.reader(), dict[int, Witness]()
        names = [name for name in dict.fromkeys(_NAME.findall(source)) if name in namespace]
        near = ((n, t) for n in (*names, "_") for t in some_tensors(namespace.get(n)))
        with tensors.undisturbed():
            for name, tensor in islice(near, _WITNESSES_PER_CELL):
                storage = reader.storage(tensor)
                address = 0 if storage is None else reader.address(storage)
                if address and address not in self._witnesses and address not in found:
                    found[address] = Witness(storage, None if name == "_" else name)
        return found

    def _keep(self, found: dict[int, Witness]) -> None:
        self._witnesses.update({a: witness for a, witness in found.items() if a in self._sizes})
        for address in list(self._witnesses)[:-_WITNESSES_IN_ALL]:
            del self._witnesses[address]


def _bytes(witnesses: list[Witness]) -> int:
    return sum(each.nbytes for each in witnesses)
