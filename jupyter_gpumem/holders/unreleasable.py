"""Memory that no tensor uses and `empty_cache()` cannot give back: pools and fragmentation."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..pytorch import pools
from ..pytorch.allocator_settings import setting_to_expand_segments
from ..pytorch.memory_map import PoolId
from ..results.fixes import CLEAN, Command, Fix, Wording
from ..results.holders import Holder, Unreleasable, UnreleasableReason
from ..units import MIB, listed
from . import targets
from .index import NO_PARENT
from .paths import RetentionPath, retention_paths
from .plans import Planner
from .roots import Root, Source
from .snapshot import HeapSnapshot

_LEAST_POOL, _LEAST_FRAGMENTATION = 8 * MIB, 32 * MIB
_MOST_NAMES = 6
_WORKSPACE = "cuBLAS's workspace"


class UnreleasableFinder:
    """Works from one snapshot, and the holders that were found in it."""

    def __init__(self, snapshot: HeapSnapshot, holders: Sequence[Holder], wording: Wording) -> None:
        self._snapshot, self._holders, self._wording = snapshot, holders, wording
        self._blocks = snapshot.blocks

    def find(self) -> tuple[Unreleasable, ...]:
        found = [*self._pools(), *self._fragmentation()]
        return tuple(sorted(found, key=lambda each: -each.bytes))

    def _entry(
        self,
        reason: UnreleasableReason,
        where: tuple[int, int],
        held_by: Sequence[str],
        description: str,
        fix: Fix | None,
        advice: str,
    ) -> Unreleasable:
        code = self._wording.code(fix) if fix else None
        return Unreleasable(reason, *where, tuple(held_by), description, code, advice, fix)

    def _pools(self) -> Iterator[Unreleasable]:
        unused: Counter[tuple[PoolId, int]] = Counter()
        for segment in self._blocks.segments:
            if segment.pool:
                unused[segment.pool, segment.device] += segment.unused
        for (pool, device), size in unused.items():
            if size >= _LEAST_POOL:
                yield self._pool(self._snapshot.pool_owners.get(pool), (device, size))

    def _pool(self, owners: pools.Owners | None, where: tuple[int, int]) -> Unreleasable:
        if owners is None:
            what = "in a private pool whose graph or MemPool is gone, or is in C++"
            advice = "A segment of it that has a live tensor goes only with that tensor."
            return self._entry("unowned_pool", where, (), what, Fix((CLEAN,)), advice)
        if owners.kind == "compiled":
            what = "in the private pool of torch.compile's CUDA graphs"
            reset = Fix((CLEAN,), (self._snapshot.code_for_torch + ".compiler.reset()",))
            advice = "Compiled models are compiled again at their next call."
            return self._entry("compiled", where, ["torch.compile"], what, reset, advice)
        paths = [found for each in owners.objects if (found := self._path_to(each))]
        names = list(dict.fromkeys(path.text for _, path in paths))
        kind = "CUDA graph" if owners.kind == "cuda_graph" else "MemPool"
        what = f"in the private pool of the {kind} {_quoted(names)}"
        if not names:
            what = f"in the private pool of a {kind} that none of your variables holds"
        fix, advice = self._ending(owners, paths)
        return self._entry(owners.kind, where, names, what, fix, advice)

    def _ending(
        self, owners: pools.Owners, paths: list[tuple[Root, RetentionPath]]
    ) -> tuple[Fix | None, str]:
        if len(paths) < len(owners.objects):
            return None, "It goes with its owner: a library has that, or a collection will free it."
        if all(root.source is Source.HIDDEN for root, _ in paths):
            return Fix((CLEAN,)), "None of your variables holds this."
        calls = [f"{path.code}.reset()" for _, path in paths if path.code]
        if owners.kind == "cuda_graph" and len(calls) == len(paths) <= _MOST_NAMES:
            return Fix((CLEAN,), tuple(calls)), "The graph must be captured again before a replay."
        is_few = len(paths) <= _MOST_NAMES
        names = tuple(dict.fromkeys(path.text if is_few else root.label for root, path in paths))
        if not all(root.is_nameable for root, _ in paths):
            return None, f"Drop each reference to {listed(names)}."
        return Fix((Command("free", names),)), f"Deletes {listed(names, len(names))}."

    def _path_to(self, node: int) -> tuple[Root, RetentionPath] | None:
        """An owner has no block, so it is in the index but not in the graph."""
        index, chain = self._snapshot.index, []
        while node not in index.roots:
            chain.append(node)
            node = index.first_parent.get(node, NO_PARENT)
            if node == NO_PARENT:
                return None
        root = index.roots[node]
        return root, retention_paths(self._snapshot, root, chain[::-1])[-1]

    def _fragmentation(self) -> Iterator[Unreleasable]:
        blocks = self._blocks
        for device in {segment.device for segment in blocks.segments}:
            size = blocks.cache(device=device).unreleasable
            pinned = sum(n for at, n in blocks.stragglers.items() if blocks.device_of[at] == device)
            reserved = sum(each.size for each in blocks.segments if each.device == device)
            is_widespread = size >= max(2 * _LEAST_FRAGMENTATION, reserved / 10)
            if pinned >= _LEAST_FRAGMENTATION or is_widespread:
                yield self._fragmented(device, size)

    def _fragmented(self, device: int, size: int) -> Unreleasable:
        snapshot, stragglers = self._snapshot, self._blocks.stragglers
        here = [each for each in self._holders if each.device == device]
        pinning = sorted((h for h in here if h.pins >= size / 50), key=lambda each: -each.pins)
        names = [each.path for each in pinning]
        commands = []
        by_workspaces = sum(stragglers.get(address, 0) for address in snapshot.workspaces)
        if by_workspaces >= size / 50:
            names.append(_WORKSPACE)
        is_clearable = by_workspaces >= size / 50 and not snapshot.why_workspaces_stay
        if is_clearable or any(each.hidden for each in pinning):
            commands.append(CLEAN)
        if movable := self._movable(pinning[:_MOST_NAMES]):
            commands.append(Command("compact", movable))
        what = "fragmentation: the gaps between live tensors"
        if names:
            what = f"fragmentation: large segments that are kept by {_quoted(names)}"
        advice = "PyTorch still uses it for tensors that fit."
        if not any(segment.page for segment in self._blocks.segments):
            advice += f" {setting_to_expand_segments()}, set before CUDA starts, prevents it."
        fix = Fix(tuple(commands)) if commands else None
        return self._entry("fragmentation", (device, size), names, what, fix, advice)

    def _movable(self, pinning: list[Holder]) -> tuple[str, ...]:
        """The variables to compact, if that would move any straggler."""
        snapshot = self._snapshot
        names = [each._compactable for each in pinning if each._compactable]
        roots = sorted(snapshot.graph.variables_named(names), key=lambda r: names.index(r.label))
        plan = Planner(snapshot).plan("compact", [targets.of_variable(snapshot, r) for r in roots])
        if plan.freed.isdisjoint(self._blocks.stragglers):
            return ()
        return tuple(root.label for root in roots)


def _quoted(names: Sequence[str]) -> str:
    return listed([name if name == _WORKSPACE else f"`{name}`" for name in names])
