"""What is known of each block apart from its holder: its cell, former name, and what it pins."""

from collections import Counter
from collections.abc import Collection, Hashable

from ..ledger import cache
from ..ledger.origins import Origins
from ..probes.shell import Shell, running_count
from .blocks import Blocks


class Marks:
    def __init__(self, blocks: Blocks, origins: Origins, shell: Shell) -> None:
        self._blocks = blocks
        self.cells = origins.of(blocks.sizes, running_count(shell))
        former = origins.former_names()
        self.deleted = {a: name for a, name in former.items() if shell.user_ns.get(name) is None}
        self._pinning = cache.pinning_blocks(blocks.segments)

    @property
    def likeness(self) -> dict[int, Hashable]:
        """The same for blocks of one cell and card. Those with more to say are left out."""
        found: dict[int, Hashable] = dict(self.cells)
        for card, on_card in list(self._blocks.on_card.items())[1:]:
            found.update((address, (card, self.cells[address])) for address in on_card)
        for address in (*self.deleted, *self._pinning):
            found.pop(address, None)
        return found

    def deleted_name(self, blocks: dict[int, int]) -> str | None:
        by_name: Counter[str] = Counter()
        for address in self.deleted.keys() & blocks.keys():
            by_name[self.deleted[address]] += self._blocks.sizes[address]
        return by_name.most_common(1)[0][0] if by_name else None

    def pins(self, blocks: dict[int, int]) -> int:
        return sum(self._pinning[address] for address in self._pinning.keys() & blocks.keys())

    def origin(self, blocks: Collection[int]) -> int | None:
        """The first cell by the end of which over half of these bytes were there."""
        cells = list(map(self.cells.__getitem__, blocks))
        if len(set(cells)) == 1:
            return cells[0]
        by_cell: Counter[int | None] = Counter()
        for cell, address in zip(cells, blocks, strict=True):
            by_cell[cell] += self._blocks.sizes[address]
        missing = sum(by_cell.values()) / 2
        for cell in sorted(each for each in by_cell if each is not None):
            missing -= by_cell[cell]
            if missing < 0:
                return cell
        return None
