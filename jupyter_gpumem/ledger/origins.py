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
from ..units import MIB

BEFORE_TRACKING = -1
_NAME = re.compile(r"[^\W\d]\w*")
_DROPS_A_NAME = re.compile(r"\bdel\b|= *None\b|gpumem +free")
_WITNESSES_PER_CELL, _WITNESSES_IN_ALL = 64, 1024
_SLOW_MAP = 1000  # blocks
_SMALL = MIB  # the largest block of the allocator's small pool


class Origins:
    def __init__(self) -> None:
        self._cells: dict[int, int | None] = {}  # by address, as are the next two
        self._sizes: dict[int, int] = {}
        self._witnesses: dict[int, Witness] = {}  # oldest first
        self._unmapped: set[int] = set()  # only witnessed, so their sizes are not yet rounded up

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
            self._sizes.update({address: witness.nbytes for address, witness in new.items()})
            self._unmapped.update(new)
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
        """Whether these blocks are all that changed."""
        if (change.blocks, change.requested) != (len(new) - len(gone), _bytes(new) - _bytes(gone)):
            return False
        if change.allocations == len(new):
            return True
        return len(self._sizes) > _SLOW_MAP and self._rest_were_temporaries(change, new)

    def _rest_were_temporaries(self, change: Counters, new: list[Witness]) -> bool:
        """The counters show the same for a block that was swapped for another of its size. For
        large blocks that is ruled out; up to 1 MiB of small ones is taken on trust."""
        new_small = _bytes([each for each in new if each.nbytes <= _SMALL])
        small = change.small_turnover - new_small
        large = change.turnover - change.small_turnover - (_bytes(new) - new_small)
        if min(small, large) < 0 or small > MIB:
            return False
        sizes, workspaces = self._sizes, allocator.workspace_sizes()
        large_blocks = compress(sizes, map(_SMALL.__lt__, sizes.values())) if large else ()
        unwatched = (sizes[address] for address in large_blocks if address not in self._witnesses)
        return all(size > large + _SMALL or size in workspaces for size in unwatched)

    def _read_map(self, cell: int | None) -> None:
        with allocator.collector_paused():
            sizes = allocator.block_sizes(allocator.segments() or [])
        unrecorded = self._unrecorded(sizes, cell)
        self._cells.update(unrecorded)
        self._sizes.update((address, sizes[address]) for address in unrecorded)
        if len(self._sizes) > len(sizes):
            for address in self._sizes.keys() - sizes.keys():
                self._forget(address)
        self._unmapped.clear()

    def _unrecorded(self, sizes: dict[int, int], cell: int | None) -> dict[int, int | None]:
        """The cells of the blocks that the record does not have at their present sizes."""
        differing = compress(sizes, map(ne, sizes.values(), map(self._sizes.get, sizes)))
        found: dict[int, int | None] = dict.fromkeys(differing, cell)
        for address in self._unmapped & found.keys():
            witness = self._witnesses.get(address)
            if witness is None or witness.address() == address:  # else it has been resized
                found[address] = self._cells[address]
        return found

    def _expired(self) -> list[int]:
        return [address for address, witness in self._witnesses.items() if witness.expired()]

    def _forget(self, address: int) -> None:
        del self._cells[address], self._sizes[address]
        self._witnesses.pop(address, None)
        self._unmapped.discard(address)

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
                if address:
                    witness = self._witnesses.get(address) or found.get(address)
                    if witness is None:
                        witness = found[address] = Witness(storage)
                    witness.name = witness.name or (None if name == "_" else name)
        return found

    def _keep(self, found: dict[int, Witness]) -> None:
        self._witnesses.update({a: witness for a, witness in found.items() if a in self._sizes})
        for address in list(self._witnesses)[:-_WITNESSES_IN_ALL]:
            del self._witnesses[address]


def _bytes(witnesses: list[Witness]) -> int:
    return sum(each.nbytes for each in witnesses)
