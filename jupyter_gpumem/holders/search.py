"""Answer `why`: put every allocated byte under its holder, or report it as unexplained."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import GpumemError
from ..pytorch import autograd, moved, spilled
from ..pytorch.memory_map import MemoryMap
from ..results.fixes import Wording
from ..results.holders import Holder, Holders, ParkedHolder, Reason, Unexplained
from ..tracking.origins import BEFORE_TRACKING, Origins
from . import messages, targets
from .attribution import Attribution, Share
from .clock import Clock
from .contents import Group
from .fixes import RELEASE, Fixer, offer_for_unexplained
from .index import Kind
from .roots import Root, RootProvider, Source
from .snapshot import HeapSnapshot, take_moved, take_spilled
from .summary import HolderSummary
from .targets import Target
from .unreleasable import UnreleasableFinder

_MOST_SHARERS = 20
_ALWAYS_DESCRIBED = 4  # This many holders are described even when the time has run out.

Selection = Callable[[int, int | None], bool]  # This chooses blocks by their address and cell.


class BlockMetadata:
    """Knows the cell that allocated each block, and the variable that the block was first under."""

    def __init__(self, blocks: MemoryMap, origins: Origins, namespace: dict[str, Any]) -> None:
        self._sizes = blocks.sizes
        self.cell_of = origins.of(blocks.sizes)
        self._name_of = origins.former_names()
        self.deleted_name_of = {
            address: name for address, name in self._name_of.items() if namespace.get(name) is None
        }

    def deleted_name(self, blocks: Collection[int], holder: str) -> str | None:
        """Return the deleted variable that had most of these bytes, unless the holder had more."""
        bytes_by_name: Counter[str] = Counter()
        for address in self._name_of.keys() & blocks:
            name = self._name_of[address]
            if address in self.deleted_name_of or name == holder:
                bytes_by_name[name] += self._sizes[address]
        name = max(sorted(bytes_by_name), key=bytes_by_name.__getitem__, default=holder)
        if name == holder:
            return None
        return name

    def origin(self, blocks: Collection[int]) -> int | None:
        """Return the first cell by whose end more than half of these bytes were allocated."""
        bytes_by_cell: dict[int, int] = {}
        total = 0
        for address in blocks:
            cell = self.cell_of[address]
            total += self._sizes[address]
            if cell is not None:
                bytes_by_cell[cell] = bytes_by_cell.get(cell, 0) + self._sizes[address]
        so_far = 0
        for cell in sorted(bytes_by_cell):
            so_far += bytes_by_cell[cell]
            if so_far > total / 2:
                return cell
        return None


class _Portion(NamedTuple):
    """The blocks of one share that are on one GPU."""

    share: Share
    device: int
    blocks: list[int]


class Search:
    """Answers questions about one snapshot."""

    def __init__(
        self, snapshot: HeapSnapshot, origins: Origins, wording: Wording, clock: Clock
    ) -> None:
        self.snapshot = snapshot
        self.metadata = BlockMetadata(snapshot.blocks, origins, snapshot.namespace)
        self._graph = snapshot.graph
        self._blocks = snapshot.blocks
        self._wording = wording
        self._clock = clock

    @cached_property
    def attribution(self) -> Attribution:
        return Attribution(self.snapshot)

    def holders(
        self, selection: Selection | None = None, protected: Collection[int] = ()
    ) -> Holders:
        """Return the holders of the selected blocks. No fix moves or frees a `protected` block."""
        portions = self._portions(self.attribution.shares, selection)
        result = self._result(self.attribution, portions, selection, protected)
        if selection is not None:
            return result
        unreleasable = UnreleasableFinder(self.snapshot, result.holders, self._wording).find()
        return replace(result, unreleasable=unreleasable)

    def holders_of_deleted(self, name: str) -> Holders:
        """Return whatever still holds the blocks of a deleted variable."""
        deleted = self.metadata.deleted_name_of
        blocks = {address for address in deleted if deleted[address] == name}
        shares = [share for share in self.attribution.shares if not blocks.isdisjoint(share.blocks)]
        result = self._result(self.attribution, self._portions(shares, None))
        return replace(result, _name=name)

    def holders_under(self, target: Target) -> Holders:
        """Return what one variable or path holds, with its contents."""
        attribution = _attribution_for(self.snapshot, target)
        shares = [share for share in attribution.shares if share.root is target.root]
        blocks = self._graph.blocks_under(target.nodes)
        portions = self._portions(shares, lambda address, _: address in blocks)
        result = self._result(attribution, portions, focus=Group(target.label, target.nodes))
        return replace(result, _name=target.label)

    def _portions(self, shares: list[Share], selection: Selection | None) -> list[_Portion]:
        """Split the shares that have a name by GPU, and put the largest first."""
        portions = []
        for share in shares:
            if share.blocks and not self._why_unnamed(share.root):
                for device, blocks in self._by_device(share.blocks, selection).items():
                    portions.append(_Portion(share, device, blocks))
        return sorted(portions, key=lambda portion: -self._blocks.bytes_of(portion.blocks))

    def _result(
        self,
        attribution: Attribution,
        portions: list[_Portion],
        selection: Selection | None = None,
        protected: Collection[int] = (),
        focus: Group | None = None,
    ) -> Holders:
        """Describe the portions, and the selected blocks that have no holder."""
        fixer = Fixer(self.snapshot, self._wording, protected)
        unexplained = self._unexplained_blocks(attribution)
        holders: list[Holder] = []
        for share, device, blocks in portions:
            if len(holders) >= _ALWAYS_DESCRIBED and self._clock.remaining < 0:
                unexplained.setdefault("not_searched", set()).update(blocks)
            else:
                summary = HolderSummary(self.snapshot, attribution, share, blocks, focus)
                holders.append(self._holder(summary, device, fixer))

        parts = []
        for reason, on_any_gpu in unexplained.items():
            for device, blocks in self._by_device(on_any_gpu, selection).items():
                parts.append(self._unexplained_part(reason, device, blocks))
        return Holders(
            holders=tuple(holders),
            unexplained=sum(part.bytes for part in parts),
            unexplained_parts=tuple(sorted(parts, key=lambda part: -part.bytes)),
            complete=self.snapshot.complete and len(holders) == len(portions),
        )

    def _unexplained_blocks(self, attribution: Attribution) -> dict[Reason, set[int]]:
        blocks: dict[Reason, set[int]] = {"cublas": set(self.snapshot.workspaces)}
        blocks[self._reason_for_unfound] = set(self.snapshot.unfound)
        for share in attribution.shares:
            if not share.blocks:
                continue
            reason = self._why_unnamed(share.root)
            if reason:
                blocks.setdefault(reason, set()).update(share.blocks)
        return blocks

    @property
    def _reason_for_unfound(self) -> Reason:
        if not self.snapshot.complete:
            return "not_searched"
        if self.snapshot.autocast_may_cache:
            return "autocast"
        return "native"

    def _why_unnamed(self, root: Root) -> Reason | None:
        """Return None if the root can be reported as a holder."""
        if root.source is Source.AUTOGRAD_CYCLE:
            return "autograd_cycle"
        if root.source is not Source.NATIVE:
            return None
        kind = self.snapshot.kind(self.snapshot.node_of(root))
        if kind in (Kind.TENSOR, Kind.STORAGE) or not self.snapshot.complete:
            return self._reason_for_unfound
        return None

    def _by_device(
        self, blocks: Collection[int], selection: Selection | None
    ) -> dict[int, list[int]]:
        if selection is not None:
            cell_of = self.metadata.cell_of
            blocks = [address for address in blocks if selection(address, cell_of[address])]
        return _by_device(self._blocks, blocks)

    def _origin(self, blocks: Collection[int]) -> tuple[int | None, bool]:
        """Return the blocks' cell, and whether they were allocated before tracking began."""
        origin = self.metadata.origin(blocks)
        if origin == BEFORE_TRACKING:
            return None, True
        return origin, False

    def _sharers(self, root: Root, blocks: Collection[int]) -> list[Root]:
        """Return the other roots that hold any of these blocks. Garbage does not count."""
        sharers = []
        for other in self._graph.roots_holding(blocks):
            if other is not root and other.source <= Source.NATIVE:
                sharers.append(other)
        return sorted(sharers, key=lambda other: (other.source, other.label))

    def _holder(self, summary: HolderSummary, device: int, fixer: Fixer) -> Holder:
        root = summary.root
        blocks = summary.role_of.keys()
        sharers = self._sharers(root, blocks)
        labels = [other.label for other in sharers if other.label not in ("", root.label)]
        offer = fixer.offer(summary, sharers)
        origin, before_tracking = self._origin(blocks)
        stragglers = self._blocks.stragglers
        compactable = None
        if root.is_nameable and self.snapshot.cuda_graph_blocks.isdisjoint(stragglers):
            compactable = root.label
        return Holder(
            path=summary.path,
            device=device,
            bytes=summary.bytes,
            shared_with=tuple(dict.fromkeys(labels))[:_MOST_SHARERS],
            origin=origin,
            hidden=root.source in (Source.HIDDEN, Source.GARBAGE),
            fix=offer.code(self._wording),
            frees=offer.frees,
            advice=offer.advice,
            description=summary.description,
            before_tracking=before_tracking,
            deleted=self.metadata.deleted_name(blocks, root.label),
            parts=summary.roles,
            pins=sum(stragglers[address] for address in blocks & stragglers.keys()),
            contents=summary.contents,
            _fix=offer.fix,
            _root=root.label,
            _compactable=compactable,
            _in_traceback=root.is_traceback,
            _at_least=not self.snapshot.complete,
        )

    def _unexplained_part(self, reason: Reason, device: int, blocks: list[int]) -> Unexplained:
        description = messages.UNEXPLAINED[reason]
        if reason == "native" and not autograd.reader().shows_saved_tensors:
            description = messages.native_or_graphs(self._wording)
        size = self._blocks.bytes_of(blocks)
        offer = offer_for_unexplained(self.snapshot, reason, size)
        origin, before_tracking = self._origin(blocks)
        return Unexplained(
            reason=reason,
            device=device,
            bytes=size,
            origin=origin,
            before_tracking=before_tracking,
            description=description,
            fix=offer.code(self._wording) or "",
            advice=offer.advice,
            _ends_the_kernel=offer.fix == RELEASE,
        )


def parked_holders(roots: RootProvider, name: str | None, clock: Clock) -> tuple[ParkedHolder, ...]:
    """Return the holders of all parked storages, or of those under one name, largest first."""
    parked = moved.parked()
    if not parked:
        return ()
    with take_moved(roots, parked, clock) as snapshot:
        return _holders_off_the_gpus(snapshot, roots, name)


def spilled_holders(
    roots: RootProvider, name: str | None, clock: Clock
) -> tuple[ParkedHolder, ...]:
    """Return the holders of all spilled storages, or of those under one name, largest first."""
    if not spilled.total_bytes():
        return ()
    with take_spilled(roots, clock) as snapshot:
        return _holders_off_the_gpus(snapshot, roots, name)


def _holders_off_the_gpus(
    snapshot: HeapSnapshot, roots: RootProvider, name: str | None
) -> tuple[ParkedHolder, ...]:
    target = None
    if name:
        try:
            target = targets.resolve(snapshot, roots.variable_names(), name)
        except GpumemError:  # The name may still stand for something on a GPU.
            return ()
        if target.root is None:
            return ()
    holders = _parked_under(snapshot, target)
    return tuple(sorted(holders, key=lambda holder: -holder.bytes))


def _parked_under(snapshot: HeapSnapshot, target: Target | None) -> list[ParkedHolder]:
    attribution = _attribution_for(snapshot, target)
    wanted = set(snapshot.blocks.sizes)
    if target:
        wanted = snapshot.graph.blocks_under(target.nodes)
    holders = []
    for share in attribution.shares:
        in_share = [address for address in share.blocks if address in wanted]
        for device, blocks in _by_device(snapshot.blocks, in_share).items():
            summary = HolderSummary(snapshot, attribution, share, blocks)
            path = target.label if target else summary.path
            holders.append(ParkedHolder(path, device, summary.bytes, summary.description))
    return holders


def _attribution_for(snapshot: HeapSnapshot, target: Target | None) -> Attribution:
    """The variable that the user asked about gets all that it shares with others."""
    if target and target.root:
        return Attribution(snapshot, first=[target.root])
    return Attribution(snapshot)


def _by_device(memory: MemoryMap, blocks: Collection[int]) -> dict[int, list[int]]:
    device_of = memory.device_of
    groups: dict[int, list[int]] = {}
    for address in blocks:
        groups.setdefault(device_of[address], []).append(address)
    return groups
