"""The part of the heap that leads to GPU memory, and what would die if references were cut."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import chain, repeat

from ..probes import tensors
from . import counts
from .kinds import Kind
from .notes import Notes
from .roots import Root, Source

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

    def __init__(self, notes: Notes) -> None:
        self.reader, self.kinds = tensors.reader(), notes.kinds
        self.objects, self.base_of, self.lots = notes.objects, notes.base_of, notes.lots
        self.owners, self.gradients = notes.owners, notes.gradients
        self.tensors, self.movable = notes.tensors, notes.movable
        self.plain_tensors = notes.plain_tensors
        self.block_of = counts.block_users(notes)
        self._has_swept = notes.has_swept
        self.parents: dict[int, list[int]] = {}
        self.children: dict[int, list[int]] = {}
        self._collect_edges(notes)
        self.roots = {key: notes.roots[key] for key in self.parents.keys() & notes.roots.keys()}
        self.autograd_nodes = self.parents.keys() & notes.autograd_nodes
        self._users = Counter(self.block_of.values())
        self.blocks = self._users.keys()
        self._sharing: dict[int, list[int]] = {}  # the users of each block that has several
        if len(self._users) < len(self.block_of):
            for key, address in self.block_of.items():
                if self._users[address] > 1:
                    self._sharing.setdefault(address, []).append(key)
        self.short_of_referrers, used_by_cpp = counts.with_unseen_references(notes, self.parents)
        self.unseen = self.short_of_referrers | used_by_cpp
        self.pinned = counts.blocks_with_unseen_users(notes, self.block_of, self._users)
        self.garbage: Root | None = None

    def add_unnamed_roots(self) -> None:
        """Root what no name leads to. Call it once, when the walk is over."""
        for key in self.unseen:
            self._add_root(Root(Source.NATIVE, ""), [key])
        if not self._has_swept:  # then every node was reached from a root
            return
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
        parents = chain.from_iterable(map(self.parents.__getitem__, nodes))
        return [self.roots[key] for key in reach(parents, self.parents) if key in self.roots]

    def roots_sharing(self, users: dict[int, int]) -> list[Root]:
        """`roots_holding`, faster for having one user of each block."""
        others = (self._sharing[address] for address in self._sharing.keys() & users.keys())
        return self.roots_above(chain(users.values(), *others))

    def blocks_under(self, roots: Iterable[Root], cuts: Cuts | None = None) -> set[int]:
        below = reach(map(id, roots), {**self.children, **cuts} if cuts else self.children)
        return set(map(self.block_of.__getitem__, below & self.block_of.keys()))

    def blocks_outside_graphs(self) -> set[int]:
        below = reach(self.roots, self.children, self.autograd_nodes)
        return set(map(self.block_of.__getitem__, below & self.block_of.keys()))

    def kind(self, key: int) -> Kind:
        return self.kinds.of(self.objects.get(key))

    def visible_bytes(self, key: int) -> int:
        """How much of its block a tensor shows. Those in a lot show all of theirs."""
        return sys.maxsize if key in self.lots else self.reader.visible_bytes(self.objects[key])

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
        freed = set(filter(None, map(self.block_of.get, gone)))
        shared = self._sharing.keys() & freed if self._sharing else ()
        freed -= {a for a in shared if not all(key in gone for key in self._sharing[a])}
        return freed

    def _add_root(self, root: Root, keys: Iterable[int]) -> None:
        self.roots[id(root)] = root
        self.parents[id(root)], self.children[id(root)] = [], list(keys)
        for key in self.children[id(root)]:
            self.parents[key].append(id(root))

    def _collect_edges(self, notes: Notes) -> None:
        parents, children = self.parents, self.children
        first, more, owners = notes.parent, notes.more_parents, notes.owners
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
