"""The answer to `why`: every allocated byte under its holder, or marked as unexplained."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

from ..results.fixes import Wording
from ..results.holders import Holder, Holders, Reason
from ..tracking.origins import BEFORE_TRACKING
from .attribution import Attribution, Share
from .block_metadata import BlockMetadata
from .clock import Clock
from .fixes import Fixer
from .kinds import Kind
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary
from .targets import Target
from .unexplained import unexplained_part
from .unreleasable import UnreleasableFinder

_MOST_SHARERS = 20
_ALWAYS_DESCRIBED = 4  # holders, even when the time has run out

Selection = Callable[[int, int | None], bool]  # of blocks, by address and cell


class Search:
    """Answers from one snapshot."""

    def __init__(
        self, snapshot: HeapSnapshot, metadata: BlockMetadata, wording: Wording, clock: Clock
    ) -> None:
        self.snapshot, self.metadata = snapshot, metadata
        self._graph, self._blocks = snapshot.graph, snapshot.blocks
        self._wording, self._clock = wording, clock

    @cached_property
    def attribution(self) -> Attribution:
        return Attribution(self.snapshot)

    def holders(
        self, selection: Selection | None = None, protected: Collection[int] = ()
    ) -> Holders:
        """Of the selected blocks. No fix will move or free a `protected` one."""
        fixer = Fixer(self.snapshot, self._wording, protected)
        found = self._build(self.attribution, self.attribution.shares, fixer, selection)
        if selection is not None:
            return found
        stuck = UnreleasableFinder(self.snapshot, found.holders, self._wording).find()
        return replace(found, unreleasable=stuck)

    def holders_of_deleted(self, name: str) -> Holders:
        was_under = {at for at, each in self.metadata.deleted_name_of.items() if each == name}
        shares = [each for each in self.attribution.shares if not was_under.isdisjoint(each.blocks)]
        fixer = Fixer(self.snapshot, self._wording)
        return replace(self._build(self.attribution, shares, fixer, None), _name=name)

    def holders_under(self, target: Target) -> Holders:
        """With their contents."""
        attribution = Attribution(self.snapshot, first=[target.root] if target.root else [])
        shares = [each for each in attribution.shares if each.root is target.root]
        under = self._graph.blocks_under(target.nodes)
        fixer = Fixer(self.snapshot, self._wording)
        found = self._build(attribution, shares, fixer, lambda at, _: at in under, target)
        return replace(found, _name=target.label)

    def _build(
        self,
        attribution: Attribution,
        shares: list[Share],
        fixer: Fixer,
        selection: Selection | None,
        target: Target | None = None,
    ) -> Holders:
        unexplained = self._unexplained(attribution)
        entries = []
        for share in shares:
            if share.blocks and not self._why_unnamed(share.root):
                by_device = self._by_device(share.blocks, selection)
                entries += [(share, device, blocks) for device, blocks in by_device.items()]
        entries.sort(key=lambda entry: -self._blocks.bytes_of(entry[2]))
        holders: list[Holder] = []
        for share, device, blocks in entries:
            if len(holders) >= _ALWAYS_DESCRIBED and self._clock.remaining < 0:
                unexplained.setdefault("not_searched", set()).update(blocks)
            else:
                summary = HolderSummary(self.snapshot, attribution, share, blocks)
                if target:
                    summary.focus(target.label, target.nodes)
                holders.append(self._holder(summary, device, fixer))
        parts = []
        for reason, all_blocks in unexplained.items():
            by_device = self._by_device(all_blocks, None if target else selection)
            for device, blocks in by_device.items():
                origin = self.metadata.origin(blocks)
                parts.append(
                    unexplained_part(self.snapshot, reason, device, blocks, origin, self._wording)
                )
        return Holders(
            holders=tuple(holders),
            unexplained=sum(part.bytes for part in parts),
            unexplained_parts=tuple(sorted(parts, key=lambda part: -part.bytes)),
            complete=self.snapshot.complete and len(holders) == len(entries),
        )

    def _unexplained(self, attribution: Attribution) -> dict[Reason, set[int]]:
        found: dict[Reason, set[int]] = {"cublas": set(self.snapshot.workspaces)}
        found[self._reason_for_unfound] = set(self.snapshot.unfound)
        for share in attribution.shares:
            if share.blocks and (reason := self._why_unnamed(share.root)):
                found.setdefault(reason, set()).update(share.blocks)
        return found

    @property
    def _reason_for_unfound(self) -> Reason:
        if not self.snapshot.complete:
            return "not_searched"
        return "autocast" if self.snapshot.autocast_may_cache else "native"

    def _why_unnamed(self, root: Root) -> Reason | None:
        if root.source is Source.AUTOGRAD_CYCLE:
            return "autograd_cycle"
        if root.source is not Source.NATIVE:
            return None
        is_bare = self.snapshot.kind(self.snapshot.node_of(root)) in (Kind.TENSOR, Kind.STORAGE)
        return self._reason_for_unfound if is_bare or not self.snapshot.complete else None

    def _by_device(
        self, blocks: Collection[int], selection: Selection | None
    ) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        device_of, cell_of = self._blocks.device_of, self.metadata.cell_of
        for address in blocks:
            if selection is None or selection(address, cell_of[address]):
                found.setdefault(device_of[address], []).append(address)
        return found

    def _holder(self, summary: HolderSummary, device: int, fixer: Fixer) -> Holder:
        root, blocks = summary.root, summary.role_of.keys()
        sharers = [
            other
            for other in self._graph.roots_holding(blocks)
            if other is not root and other.source <= Source.NATIVE
        ]
        sharers.sort(key=lambda other: (other.source, other.label))
        labels = dict.fromkeys(each.label for each in sharers if each.label not in ("", root.label))
        offer = fixer.offer(summary, sharers)
        origin = self.metadata.origin(blocks)
        pinned_by_graphs = self.snapshot.cuda_graph_blocks & self._blocks.stragglers.keys()
        return Holder(
            path=summary.path,
            device=device,
            bytes=summary.bytes,
            shared_with=tuple(labels)[:_MOST_SHARERS],
            origin=None if origin == BEFORE_TRACKING else origin,
            hidden=root.source in (Source.HIDDEN, Source.GARBAGE),
            fix=self._wording.code(offer.fix) if offer.fix else None,
            frees=offer.frees,
            advice=offer.advice,
            description=summary.description,
            before_tracking=origin == BEFORE_TRACKING,
            deleted=self.metadata.deleted_name(blocks, root.label),
            parts=summary.roles,
            pins=self.metadata.unreleasable(blocks),
            contents=summary.contents,
            _fix=offer.fix,
            _root=root.label,
            _compactable=root.label if root.is_nameable and not pinned_by_graphs else None,
            _in_traceback=root.is_traceback,
            _at_least=not self.snapshot.complete,
        )
