"""What is known of blocks apart from their holders: their cells, and the names that they had."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from ..pytorch.memory_map import MemoryMap
from ..tracking.origins import Origins


class BlockMetadata:
    """Each method takes the blocks of one holder."""

    def __init__(self, blocks: MemoryMap, origins: Origins, namespace: dict[str, Any]) -> None:
        self._blocks = blocks
        self.cell_of = origins.of(blocks.sizes)
        self._name_of = origins.former_names()
        self.deleted_name_of = {
            address: name for address, name in self._name_of.items() if namespace.get(name) is None
        }

    def deleted_name(self, blocks: Collection[int], holder: str) -> str | None:
        """The deleted variable that these bytes were under, unless more were the holder's own."""
        by_name: Counter[str] = Counter()
        for address in self._name_of.keys() & blocks:
            if address in self.deleted_name_of or self._name_of[address] == holder:
                by_name[self._name_of[address]] += self._blocks.sizes[address]
        name = max(sorted(by_name), key=by_name.__getitem__, default=holder)
        return None if name == holder else name

    def unreleasable(self, blocks: Collection[int]) -> int:
        stragglers = self._blocks.stragglers
        return sum(stragglers[address] for address in blocks if address in stragglers)

    def origin(self, blocks: Collection[int]) -> int | None:
        """The first cell by the end of which over half of these bytes were there."""
        by_cell: Counter[int | None] = Counter()
        for address in blocks:
            by_cell[self.cell_of[address]] += self._blocks.sizes[address]
        so_far = 0
        for cell in sorted(each for each in by_cell if each is not None):
            so_far += by_cell[cell]
            if so_far > by_cell.total() / 2:
                return cell
        return None
