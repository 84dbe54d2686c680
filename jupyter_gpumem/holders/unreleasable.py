"""Explain unused memory that `empty_cache()` cannot release: private pools and fragmentation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..pytorch import pools
from ..pytorch.allocator_settings import setting_to_expand_segments
from ..pytorch.memory_map import PoolId
from ..results.fixes import CLEAN, Command, Fix, Wording
from ..results.holders import Holder, Unreleasable, UnreleasableReason
from ..units import MIB
from . import messages, targets
from .fixes import Offer
from .index import NO_PARENT
from .paths import RetentionPath, retention_paths
from .plans import Planner
from .roots import Root, Source
from .snapshot import HeapSnapshot

_LEAST_POOL = 8 * MIB
_LEAST_FRAGMENTATION = 32 * MIB
_WORTH_BLAMING = 0.02  # A holder is named if it causes this fraction of the fragmentation.
_MOST_NAMES = 6
_WORKSPACE = "cuBLAS's workspace"


class _Cause(NamedTuple):
    reason: UnreleasableReason
    description: str
    offer: Offer
    held_by: Sequence[str] = ()


class _Owner(NamedTuple):
    """A CUDA graph or a MemPool that a root leads to."""

    root: Root
    path: RetentionPath


class UnreleasableFinder:
    """Works from one snapshot, and from the holders that were found in it."""

    def __init__(self, snapshot: HeapSnapshot, holders: Sequence[Holder], wording: Wording) -> None:
        self._snapshot = snapshot
        self._blocks = snapshot.blocks
        self._holders = holders
        self._wording = wording

    def find(self) -> tuple[Unreleasable, ...]:
        entries = [*self._pools(), *self._fragmentation()]
        return tuple(sorted(entries, key=lambda entry: -entry.bytes))

    def _entry(self, device: int, size: int, cause: _Cause) -> Unreleasable:
        return Unreleasable(
            reason=cause.reason,
            device=device,
            bytes=size,
            held_by=tuple(cause.held_by),
            description=cause.description,
            fix=cause.offer.code(self._wording),
            advice=cause.offer.advice,
            _fix=cause.offer.fix,
        )

    def _pools(self) -> Iterator[Unreleasable]:
        unused: Counter[tuple[PoolId, int]] = Counter()
        for segment in self._blocks.segments:
            if segment.pool:
                unused[segment.pool, segment.device] += segment.unused
        for (pool, device), size in unused.items():
            if size >= _LEAST_POOL:
                yield self._entry(device, size, self._cause_of_pool(pool))

    def _cause_of_pool(self, pool: PoolId) -> _Cause:
        owners = self._snapshot.pool_owners.get(pool)
        if owners is None:
            offer = Offer(Fix((CLEAN,)), messages.UNOWNED_POOL_ADVICE)
            return _Cause("unowned_pool", messages.UNOWNED_POOL, offer)
        if owners.kind == "compiled":
            reset = f"{self._snapshot.code_for_torch}.compiler.reset()"
            offer = Offer(Fix((CLEAN,), (reset,)), messages.COMPILED_POOL_ADVICE)
            return _Cause("compiled", messages.COMPILED_POOL, offer, ["torch.compile"])

        located = list(filter(None, map(self._locate, owners.objects)))
        names = list(dict.fromkeys(owner.path.text for owner in located))
        description = messages.pool_of(owners.kind == "cuda_graph", names)
        return _Cause(owners.kind, description, _offer_for_pool(owners, located), names)

    def _locate(self, node: int) -> _Owner | None:
        """A pool's owner has no block, so it is in the index but not in the graph."""
        index = self._snapshot.index
        chain = []
        while node not in index.roots:
            chain.append(node)
            node = index.first_parent.get(node, NO_PARENT)
            if node == NO_PARENT:
                return None
        root = index.roots[node]
        return _Owner(root, retention_paths(self._snapshot, root, chain[::-1])[-1])

    def _fragmentation(self) -> Iterator[Unreleasable]:
        blocks = self._blocks
        reserved: Counter[int] = Counter()
        for segment in blocks.segments:
            reserved[segment.device] += segment.size
        by_stragglers: Counter[int] = Counter()
        for address, amount in blocks.stragglers.items():
            by_stragglers[blocks.device_of[address]] += amount

        for device in sorted(reserved):
            size = blocks.cache(device=device).unreleasable
            is_widespread = size >= max(2 * _LEAST_FRAGMENTATION, reserved[device] / 10)
            if is_widespread or by_stragglers[device] >= _LEAST_FRAGMENTATION:
                yield self._entry(device, size, self._cause_of_fragmentation(device, size))

    def _cause_of_fragmentation(self, device: int, size: int) -> _Cause:
        snapshot = self._snapshot
        least = size * _WORTH_BLAMING
        blamed = []
        for holder in self._holders:
            if holder.device == device and holder.pins >= least:
                blamed.append(holder)
        blamed.sort(key=lambda holder: -holder.pins)
        paths = [holder.path for holder in blamed]
        workspace = None
        if sum(self._blocks.stragglers.get(block, 0) for block in snapshot.workspaces) >= least:
            workspace = _WORKSPACE

        commands = []
        can_clear_workspace = workspace and not snapshot.why_workspaces_stay
        if can_clear_workspace or any(holder.hidden for holder in blamed):
            commands.append(CLEAN)
        variables = self._variables_to_compact(blamed[:_MOST_NAMES])
        if variables:
            commands.append(Command("compact", variables))
        fix = Fix(tuple(commands)) if commands else None

        setting = None
        if not any(segment.page for segment in self._blocks.segments):
            setting = setting_to_expand_segments()
        offer = Offer(fix, messages.fragmentation_advice(setting))
        description = messages.fragmentation(paths, workspace)
        if workspace:
            paths.append(workspace)
        return _Cause("fragmentation", description, offer, paths)

    def _variables_to_compact(self, holders: list[Holder]) -> tuple[str, ...]:
        """Return nothing unless `compact` would move a block out of a mostly empty segment."""
        snapshot = self._snapshot
        names = [holder._compactable for holder in holders]
        roots = snapshot.graph.variables_named(names)
        roots.sort(key=lambda root: names.index(root.label))
        variables = [targets.of_variable(snapshot, root) for root in roots]
        if Planner(snapshot).plan("compact", variables).freed.isdisjoint(self._blocks.stragglers):
            return ()
        return tuple(root.label for root in roots)


def _offer_for_pool(owners: pools.Owners, located: list[_Owner]) -> Offer:
    if len(located) < len(owners.objects):
        return Offer(None, messages.POOL_OF_A_LIBRARY)
    if all(owner.root.source is Source.HIDDEN for owner in located):
        return Offer(Fix((CLEAN,)), messages.CLEAN)
    are_few = len(located) <= _MOST_NAMES
    if owners.kind == "cuda_graph" and are_few and all(owner.path.code for owner in located):
        resets = tuple(f"{owner.path.code}.reset()" for owner in located)
        return Offer(Fix((CLEAN,), resets), messages.CAPTURE_AGAIN)

    names: list[str] = []
    for owner in located:
        name = owner.path.text if are_few else owner.root.label
        if name not in names:
            names.append(name)
    if not all(owner.root.is_nameable for owner in located):
        return Offer(None, messages.drop_references_to(names))
    return Offer(Fix((Command("free", tuple(names)),)), messages.deletes(names))
