"""The answer to `why`: every allocated byte under its holder, or marked as unexplained."""

import difflib
import math
from collections.abc import Callable, Collection, Iterator

from ..errors import GpumemError
from ..pytorch import autograd, runtime
from ..results.fixes import Command, Fix, Wording
from ..results.holders import Holder, Holders, Reason, Unexplained
from ..tracking.origins import BEFORE_TRACKING, Origins
from . import snapshot as snapshots
from .attribution import Attribution, Share
from .block_metadata import BlockMetadata
from .clock import Clock, Progress
from .fixes import Fixer
from .kinds import Kind
from .roots import Root, RootProvider, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary

AUTOMATIC_SECONDS = 1.4  # with a first look and the rest of its work, a warning takes up to 2 s
_MOST_SHARERS = 20
_REASONS: dict[Reason, str] = {
    "cublas": "cuBLAS workspaces, which PyTorch keeps for each thread that multiplies matrices",
    "autograd_cycle": "a cycle inside autograd, as backward(create_graph=True) leaves; "
    "torch.autograd.grad() does not",
    "native": "held by C or C++ code, such as an extension, a compiled graph, "
    "or a call that another thread is in the middle of",
    "not_searched": "not found in the time allowed",
}
_BEFORE_GRAPHS_SHOW = "C++ code, or autograd graphs, which PyTorch shows only from 2.10 on: try "

Selection = Callable[[int, int | None], bool]  # of blocks, by address and cell


class HolderFinder:
    """Searches one process's heap."""

    def __init__(self, roots: RootProvider, origins: Origins, wording: Wording) -> None:
        self._roots, self._origins, self._wording = roots, origins, wording

    def find(
        self, name: str | None = None, seconds: float = math.inf, progress: Progress | None = None
    ) -> Holders:
        """All holders, or those of one variable, alive or deleted."""
        if name is not None and name not in self._origins.former_names().values():
            require_variables(self._roots, [name])
        return self._search(Clock(seconds, progress), name, [None])[0]

    def find_among(self, *selections: Selection | None, seconds: float = 0) -> list[Holders]:
        """The holders of each selection of blocks, from one automatic search."""
        return self._search(Clock(seconds or AUTOMATIC_SECONDS), None, selections)

    def _search(
        self, clock: Clock, name: str | None, selections: Collection[Selection | None]
    ) -> list[Holders]:
        if not runtime.started():
            return [Holders(_name=name) for _ in selections]
        with snapshots.take(self._roots, clock) as snapshot:
            metadata = BlockMetadata(snapshot.blocks, self._origins, snapshot.namespace)
            report = _Report(snapshot, metadata, self._wording, name, clock)
            return [report.build(selection) for selection in selections]


def require_variables(roots: RootProvider, names: list[str]) -> None:
    known = roots.variable_names()
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise GpumemError(f"There is no variable named {name!r}.{hint}")


class _Report:
    def __init__(
        self,
        snapshot: HeapSnapshot,
        metadata: BlockMetadata,
        wording: Wording,
        name: str | None,
        clock: Clock,
    ) -> None:
        self._snapshot, self._graph, self._blocks = snapshot, snapshot.graph, snapshot.blocks
        self._metadata, self._wording, self._name, self._clock = metadata, wording, name, clock
        self._named = self._graph.variables_named([name])
        self._attribution = Attribution(snapshot, first=self._named)
        self._fixer = Fixer(snapshot, wording)

    def build(self, selection: Selection | None) -> Holders:
        unexplained: dict[Reason, set[int]] = {reason: set() for reason in _REASONS}
        unexplained["cublas"] |= self._snapshot.workspaces
        unexplained[self._reason_for_unfound] |= self._snapshot.unfound
        entries = []
        for share in self._attribution.shares:
            if not share.blocks:
                continue
            if reason := self._why_unnamed(share.root):
                unexplained[reason] |= share.blocks.keys()
            elif self._is_asked_for(share):
                by_device = self._by_device(share.blocks, selection)
                entries += [(share, device, blocks) for device, blocks in by_device.items()]
        entries.sort(key=lambda entry: -self._blocks.bytes_of(entry[2]))
        holders: list[Holder] = []
        for share, device, blocks in entries:
            if holders and self._clock.remaining < 0:
                unexplained["not_searched"].update(blocks)
            else:
                holders.append(self._holder(share, device, blocks))
        parts = sorted(self._parts(unexplained, selection), key=lambda part: -part.bytes)
        return Holders(
            holders=tuple(holders),
            unexplained=sum(part.bytes for part in parts),
            unexplained_parts=tuple(parts),
            complete=self._snapshot.complete and len(holders) == len(entries),
            _name=self._name,
        )

    @property
    def _reason_for_unfound(self) -> Reason:
        return "native" if self._snapshot.complete else "not_searched"

    def _why_unnamed(self, root: Root) -> Reason | None:
        if root.source is Source.AUTOGRAD_CYCLE:
            return "autograd_cycle"
        if root.source is not Source.NATIVE:
            return None
        is_bare = self._snapshot.kind(self._snapshot.node_of(root)) in (Kind.TENSOR, Kind.STORAGE)
        return self._reason_for_unfound if is_bare or not self._snapshot.complete else None

    def _is_asked_for(self, share: Share) -> bool:
        if self._name is None:
            return True
        if self._named:
            return share.root in self._named
        deleted = self._metadata.deleted_name_of
        return any(deleted.get(address) == self._name for address in share.blocks)

    def _by_device(
        self, blocks: Collection[int], selection: Selection | None
    ) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        device_of, cell_of = self._blocks.device_of, self._metadata.cell_of
        for address in blocks:
            if selection is None or selection(address, cell_of[address]):
                found.setdefault(device_of[address], []).append(address)
        return found

    def _holder(self, share: Share, device: int, blocks: list[int]) -> Holder:
        root, summary = share.root, HolderSummary(self._snapshot, self._attribution, share, blocks)
        sharers = [
            other
            for other in self._graph.roots_holding(blocks)
            if other is not root and other.source <= Source.NATIVE
        ]
        sharers.sort(key=lambda other: (other.source, other.label))
        labels = dict.fromkeys(each.label for each in sharers if each.label not in ("", root.label))
        offer = self._fixer.offer(summary, sharers)
        origin = self._metadata.origin(blocks)
        stragglers = self._blocks.stragglers
        is_compactable = root.is_nameable and self._snapshot.cuda_graph_blocks.isdisjoint(
            stragglers
        )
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
            deleted=self._metadata.deleted_name(blocks, root.label),
            parts=summary.roles,
            pins=self._metadata.unreleasable(blocks),
            _fix=offer.fix,
            _compactable=root.label if is_compactable else None,
            _in_traceback=root.is_traceback,
            _at_least=not self._snapshot.complete,
        )

    def _parts(
        self, unexplained: dict[Reason, set[int]], selection: Selection | None
    ) -> Iterator[Unexplained]:
        for reason, all_blocks in unexplained.items():
            description = _REASONS[reason]
            if reason == "native" and not autograd.reader().shows_saved_tensors:
                description = _BEFORE_GRAPHS_SHOW + self._wording.mention("detach", "NAME")
            fix = Fix((Command("why" if reason == "not_searched" else "release"),))
            for device, blocks in self._by_device(all_blocks, selection).items():
                origin = self._metadata.origin(blocks)
                yield Unexplained(
                    reason=reason,
                    device=device,
                    bytes=self._blocks.bytes_of(blocks),
                    origin=None if origin == BEFORE_TRACKING else origin,
                    before_tracking=origin == BEFORE_TRACKING,
                    description=description,
                    fix=self._wording.code(fix),
                )
