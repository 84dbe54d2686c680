"""The part of the heap that leads to GPU memory, and what would die if references were cut."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import chain, repeat
from typing import Any

from .kinds import Kind
from .roots import Root, Source
from .walk import Walk

Edges = Mapping[int, Sequence[int]]
Cuts = dict[int, Sequence[int]]  # for each node, the children that it keeps


def reach(start: Iterable[int], edges: Edges, avoid: AbstractSet[int] = frozenset()) -> set[int]:
    seen = set(start)
    frontier = seen
    while frontier:
        frontier = set(chain.from_iterable(map(edges.get, frontier, repeat(())))) - seen
        if avoid:
            frontier -= avoid
        seen |= frontier
    return seen


class Graph:
    """Every node is alive through some root. Reference counts vouch that no edge is missing:
    a node with more references than the walk saw gets a root of its own, of source NATIVE."""

    def __init__(self, walk: Walk) -> None:
        self.objects, self.base_of = walk.objects, walk.base_of
        self.block_of = walk.block_users()
        self.owners, self.gradients = walk.owners, walk.gradients
        self.reader, self.kinds = walk.reader, walk.kinds
        self.parents: dict[int, list[int]] = {}
        self.children: dict[int, list[int]] = {}
        self._collect_edges(walk)
        self.roots = {key: walk.roots[key] for key in self.parents.keys() & walk.roots.keys()}
        self.autograd_nodes = {k for k in self.parents.keys() & walk.uncounted if self._is_node(k)}
        self._users = Counter(self.block_of.values())
        self.unseen = self._with_unseen_references(walk)
        self.pinned = self._storages_with_unseen_users(walk)
        self.garbage: Root | None = None

    def add_unnamed_roots(self) -> None:
        """Root what no name leads to. Call it once, when the walk is over."""
        for key in self.unseen:
            self._add_root(Root(Source.NATIVE, ""), [key])
        unreachable = self.parents.keys() - reach(self.roots, self.children)
        stuck = self._uncollectable(set(unreachable))
        if stuck:
            self._add_root(Root(Source.AUTOGRAD_CYCLE, ""), stuck)
        if unreachable - stuck:
            self.garbage = Root(Source.GARBAGE, "unreachable cycles")
            self._add_root(self.garbage, unreachable - stuck)

    def roots_from(self, *sources: Source) -> list[Root]:
        return [root for root in self.roots.values() if root.source in sources]

    def roots_holding(self, blocks: Collection[int]) -> list[Root]:
        users = [key for key, address in self.block_of.items() if address in blocks]
        return self.roots_above(users)

    def roots_above(self, nodes: Iterable[int]) -> list[Root]:
        return [self.roots[key] for key in reach(nodes, self.parents) & self.roots.keys()]

    def blocks_under(self, roots: Iterable[Root], cuts: Cuts | None = None) -> set[int]:
        below = reach(map(id, roots), {**self.children, **cuts} if cuts else self.children)
        return set(map(self.block_of.__getitem__, below & self.block_of.keys()))

    def blocks_outside_graphs(self) -> set[int]:
        below = reach(self.roots, self.children, self.autograd_nodes)
        return set(map(self.block_of.__getitem__, below & self.block_of.keys()))

    def kind(self, key: int) -> Kind:
        return self.kinds.of(self.objects.get(key))

    def dying_nodes(self, cuts: Cuts) -> set[int]:
        """What would be gone after these cuts and a collection."""
        if self.garbage:
            cuts = {**cuts, id(self.garbage): ()}
        children = self.children
        loosened = chain.from_iterable(children.get(key, ()) for key in cuts)
        affected = reach(loosened, children)
        outside = set(chain.from_iterable(map(self.parents.__getitem__, affected))) - affected
        held = chain.from_iterable(cuts.get(key, children[key]) for key in outside)
        remaining: Edges = {**children, **cuts} if affected & cuts.keys() else children
        dying = affected - reach(affected.intersection(held), remaining)
        if not dying.isdisjoint(self.autograd_nodes):
            dying -= self._uncollectable(set(dying), remaining)
        return dying

    def freed_blocks(self, gone: AbstractSet[int]) -> set[int]:
        """The blocks of which every user is among the nodes that are `gone`."""
        lost = Counter(map(self.block_of.__getitem__, self.block_of.keys() & gone))
        return {address for address, _ in lost.items() & self._users.items()}

    def _is_node(self, key: int) -> bool:
        return self.kind(key) is Kind.NODE

    def _add_root(self, root: Root, keys: Iterable[int]) -> None:
        self.roots[id(root)] = root
        self.parents[id(root)], self.children[id(root)] = [], list(keys)
        for key in self.children[id(root)]:
            self.parents[key].append(id(root))

    def _collect_edges(self, walk: Walk) -> None:
        parents, children = self.parents, self.children
        first, more, owners = walk.parent, walk.more_parents, walk.owners
        pending = list(self.block_of)
        while pending:
            key = pending.pop()
            if key in parents:
                continue
            above = [parent] if (parent := first.get(key)) else []
            if key in more:
                above += more[key]
            if key in owners:
                above += owners[key]
            parents[key] = above
            for parent in above:
                if parent in children:
                    children[parent].append(key)
                else:
                    children[parent] = [key]
                    pending.append(parent)

    def _spare_references(self, keys: Iterable[int]) -> Iterable[int]:
        """Each object's reference count, less the walk's own reference and this call's."""
        probe = {0: object()}
        ours = next(map(sys.getrefcount, map(probe.__getitem__, [0])))
        return (n - ours for n in map(sys.getrefcount, map(self.objects.__getitem__, keys)))

    def _with_unseen_references(self, walk: Walk) -> set[int]:
        keys = list(self.parents.keys() - self.roots.keys() - walk.uncounted)
        counts = list(self._spare_references(keys))
        unseen = set()
        for key, references in zip(keys, counts, strict=True):
            seen = len(self.parents[key])
            if references <= seen and key not in self.owners:
                continue  # then C++ has none either, where it takes a Python reference
            owners = len(self.owners.get(key, ()))
            users = self._native_users(self.objects[key])
            expected = seen - owners + (self.reader.native_reference if users else 0)
            if references > expected or (users > owners and self.kind(key) is Kind.TENSOR):
                unseen.add(key)
        if not self.reader.native_reference:
            tensors = (key for key in self.block_of if self.kind(key) is Kind.TENSOR)
            users_of = self.reader.tensor_users
            unseen.update(k for k in tensors if k not in self.owners and users_of(self.objects[k]))
        return unseen

    def _native_users(self, value: Any) -> int:
        kind = self.kinds.of(value)
        if kind is Kind.TENSOR:
            return self.reader.tensor_users(value)
        return self.reader.storage_users(value) if kind is Kind.STORAGE else 0

    def _storages_with_unseen_users(self, walk: Walk) -> set[int]:
        keys = list(walk.storage_at.values())
        counts = list(self._spare_references(keys))
        users = map(self.reader.storage_users, map(self.objects.__getitem__, keys))
        native, seen, walked = self.reader.native_reference, self._users, self.block_of
        return {
            address
            for address, key, references, tensors in zip(
                walk.storage_at, keys, counts, users, strict=True
            )
            if (
                tensors > seen[address] - 1
                if key in walked
                else tensors > seen[address] or references > native
            )
        }

    def _uncollectable(self, dead: set[int], edges: Edges | None = None) -> set[int]:
        """The unreachable nodes that stay all the same: the collector cannot see a cycle that
        passes through PyTorch's C++ side, and takes such a reference as coming from outside."""
        edges = self.children if edges is None else edges
        while dead:
            counts = Counter(chain.from_iterable(edges.get(key, ()) for key in dead))
            unreferenced = [key for key in dead if not counts[key]]
            while unreferenced:
                key = unreferenced.pop()
                dead.discard(key)
                for child in edges.get(key, ()):
                    counts[child] -= 1
                    if not counts[child] and child in dead:
                        unreferenced.append(child)
            held = (
                key
                for key in dead
                if any(o in dead and key in edges.get(o, ()) for o in self.owners.get(key, ()))
            )
            kept = reach(held, edges) & dead
            if kept == dead:
                break
            dead = kept
        return dead
