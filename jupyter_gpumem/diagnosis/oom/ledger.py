"""The blocks that were on the card at the failure, until each has been accounted for."""

from collections.abc import Iterable

from ...heap.holders import Search
from ...heap.roots import Source
from ...tracking.failure import Failure
from ...units import MIB


class Ledger:
    """Each block goes to the first that claims it."""

    def __init__(self, failure: Failure, search: Search) -> None:
        self._shares = search.attribution.shares
        self.unclaimed = dict(failure.sizes)
        self.earlier = failure.earlier
        self.least = max(MIB, sum(failure.sizes.values()) // 100)  # that is worth a word
        now = search.snapshot.blocks.sizes
        self.gone = {address for address, size in failure.sizes.items() if now.get(address) != size}
        self.role = {
            address: search.attribution.role[node]
            for share in self._shares
            for address, node in share.blocks.items()
            if address not in self.gone
        }

    def size(self, blocks: Iterable[int]) -> int:
        return sum(self.unclaimed.get(address, 0) for address in blocks)

    def with_role(self, blocks: Iterable[int], role: str) -> set[int]:
        return {address for address in blocks if self.role.get(address) == role}

    def under(self, source: Source) -> set[int]:
        """The blocks that are attributed to this kind of root."""
        return {at for share in self._shares if share.root.source is source for at in share.blocks}

    def claim(self, blocks: Iterable[int]) -> int:
        """Their size; or 0, if that is too little to speak of."""
        blocks = self.unclaimed.keys() & set(blocks)
        if self.size(blocks) < self.least:
            return 0
        return sum(self.unclaimed.pop(address) for address in blocks)
