"""Describe one root's share of the memory: where most of it lies, and what it is."""

import sys
import types
from collections import deque
from collections.abc import Collection
from functools import cached_property
from typing import Any

from ..interpreter.objects import class_name, is_a, package_of
from ..pytorch import tensors
from ..results.holders import (
    GRADIENTS,
    GRAPH,
    MODEL_ROLES,
    OPTIMIZER_STATE,
    PARAMETERS,
    TENSORS,
    Content,
)
from ..units import KIB, MIB, counted, listed, size
from .attribution import Attribution, Share
from .contents import Contents, Group
from .index import Kind
from .paths import RetentionPath, without_internals
from .roots import Source
from .snapshot import HeapSnapshot

VIEWED_BLOCK = 64 * KIB  # A view is not worth copying out of a smaller block than this.
# These are fractions of the holder's bytes.
_BULK = 0.9
_MOSTLY_A_MODEL = 0.75
_WORTH_NAMING = 0.15
_NEGLIGIBLE = 0.01

_MOST_NARROW_PATHS = 6
_ROLE_NAMES = {
    PARAMETERS: "parameters",
    GRADIENTS: "gradients",
    OPTIMIZER_STATE: "optimizer state",
    GRAPH: "autograd graphs",
    TENSORS: "other tensors",
}


class HolderSummary:
    """Describes some of a share's blocks, such as those on one GPU.

    If the user has asked about one path, `focus` has that path's nodes.
    """

    def __init__(
        self,
        snapshot: HeapSnapshot,
        attribution: Attribution,
        share: Share,
        blocks: Collection[int],
        focus: Group | None = None,
    ) -> None:
        self._snapshot = snapshot
        self._attribution = attribution
        self._share = share
        self._focus = focus
        self.root = share.root
        self.role_of = {address: attribution.role[share.blocks[address]] for address in blocks}
        bytes_by_role = dict.fromkeys(self.role_of.values(), 0)
        for address, role in self.role_of.items():
            bytes_by_role[role] += snapshot.blocks.sizes[address]
        self.roles = dict(sorted(bytes_by_role.items(), key=lambda item: (-item[1], item[0])))
        self.bytes = sum(bytes_by_role.values())

    @property
    def path(self) -> str:
        if self._main_path is None:
            return self.root.label
        return self._main_path.text

    @property
    def description(self) -> str:
        what = self._what_it_is()
        if self.root.source is Source.GARBAGE:
            makers = _makers_of_cycles(self._snapshot, self._share.nodes[1:])
            if makers:
                return f"{listed(makers)}, {what}"
            return what
        parts = [f"{path} ({size(amount)})" for path, amount in self._largest_parts()]
        if parts:
            return f"{what}; mostly {listed(parts)}"
        if self._main_path:
            elsewhere = self.bytes - self._bytes_below[self._main_path.node]
            if elsewhere >= max(MIB, self.bytes * _NEGLIGIBLE):
                return f"{what}, counting {size(elsewhere)} elsewhere in {self.root.label}"
        return what

    @property
    def contents(self) -> tuple[Content, ...]:
        if self._focus is None:
            return ()
        return self._contents.rows(self._focus)

    @cached_property
    def dispensable(self) -> set[int]:
        """The blocks that a fix must free.

        If much of a model's memory is stray tensors, a fix frees those and keeps the weights.
        """
        if 0 < self._model_bytes <= self.bytes * _MOSTLY_A_MODEL:
            return {address for address, role in self.role_of.items() if role not in MODEL_ROLES}
        return set(self.role_of)

    def narrow_paths(self, protected: Collection[int] = ()) -> dict[str, int]:
        """Return a few paths, with their bytes, that lead to the dispensable blocks alone.

        No path leads to the root's other blocks, or to a `protected` one. The result is empty if
        the root itself leads to none of those.
        """
        if not self.root.is_nameable:
            return {}
        if self._focus and self._focus.word != self.root.label:
            return {self._focus.word: self.bytes}
        snapshot = self._snapshot
        staying = (self._share.blocks.keys() - self.dispensable).union(protected)
        unwanted = snapshot.above_in_python(snapshot.graph.users_of(staying))
        if id(self.root) not in unwanted:
            return {}

        top = Group(self.root.label, [snapshot.node_of(self.root)])
        wanted = self._sum_upwards(self.dispensable)
        least = wanted[id(self.root)] * _NEGLIGIBLE
        paths = {}
        for group in self._contents.cover(top, wanted, unwanted):
            if group.bytes(wanted) >= least:
                paths[self._contents.path_of(group)] = group.bytes(wanted)
        if len(paths) > _MOST_NARROW_PATHS:
            return {}
        return paths

    @cached_property
    def paths_to_parts(self) -> dict[int, list[RetentionPath]]:
        """The few nodes that are worth naming, largest first, with the paths down to each."""
        if self.root.source is Source.GARBAGE:
            return {}
        parts = []
        pending = [id(self.root)]
        while pending:
            node = pending.pop()
            children = self._children_worth_naming(node)
            bytes_in_children = sum(self._bytes_below[child] for child in children)
            if bytes_in_children >= self._bytes_below[node] / 2:
                pending += children
            elif node != id(self.root):
                parts.append(node)

        parts.sort(key=lambda node: -self._bytes_below[node])
        paths = {}
        for node in parts:
            paths[node] = without_internals(self._snapshot, self._attribution.paths_to(node))
        return paths

    @cached_property
    def small_views(self) -> dict[int, int]:
        """The blocks of which the holder's tensors show less than half, with the bytes shown."""
        index = self._snapshot.index
        sizes = self._snapshot.blocks.sizes
        shown = {address: 0 for address in self.role_of if sizes[address] >= VIEWED_BLOCK}
        if not shown:
            return {}
        for node in self._share.nodes[1:]:
            address = index.block_of.get(node, 0)
            is_only_a_base = index.base_of.get(self._attribution.parent[node]) == node
            if address not in shown or is_only_a_base:
                continue
            if node in index.tensors and self._attribution.role[node] != GRAPH:
                shown[address] += tensors.reader().visible_bytes(index.objects[node])
            else:
                shown[address] += sizes[address]
        return {address: amount for address, amount in shown.items() if amount < sizes[address] / 2}

    @cached_property
    def _contents(self) -> Contents:
        return Contents(self._snapshot, self._attribution, self._bytes_below, self._weights_below)

    @property
    def _model_bytes(self) -> int:
        return sum(self.roles.get(role, 0) for role in MODEL_ROLES)

    @cached_property
    def _bytes_below(self) -> dict[int, int]:
        return self._sum_upwards(self.role_of)

    @cached_property
    def _weights_below(self) -> dict[int, int]:
        roles = (PARAMETERS, GRADIENTS)
        return self._sum_upwards([block for block, role in self.role_of.items() if role in roles])

    def _sum_upwards(self, blocks: Collection[int]) -> dict[int, int]:
        """For each node of the share, sum the sizes of those blocks that are at or below it."""
        totals = dict.fromkeys(self._share.nodes, 0)
        for address in blocks:
            totals[self._share.blocks[address]] = self._snapshot.blocks.sizes[address]
        for node in reversed(self._share.nodes[1:]):
            totals[self._attribution.parent[node]] += totals[node]
        return totals

    def _children_worth_naming(self, node: int) -> list[int]:
        """A graph, an optimizer or a model's weights are one thing to the user, and have none."""
        snapshot = self._snapshot
        graph = snapshot.graph
        if node in graph.autograd_nodes or snapshot.is_optimizer(node):
            return []
        bulk = _BULK * self._bytes_below[node]
        if snapshot.is_module(node) and self._weights_below[node] >= bulk:
            return []

        least = self.bytes * _WORTH_NAMING
        if node in snapshot.index.tensors or is_a(snapshot.object(node), list, tuple, set, deque):
            least = self.bytes * _BULK  # Such children are alike, so only an outlier is named.
        children = []
        for child in dict.fromkeys(graph.children.get(node, ())):
            if self._bytes_below.get(child, 0) < least or self._attribution.parent[child] != node:
                continue
            is_inside_a_graph = child in graph.autograd_nodes and node != id(self.root)
            if not is_inside_a_graph and snapshot.kind(child) is not Kind.LEAF:
                children.append(child)
        return children

    @cached_property
    def _main_path(self) -> RetentionPath | None:
        """The longest path that still has the bulk of the bytes below it."""
        if not self.paths_to_parts:
            return None
        to_largest = next(iter(self.paths_to_parts.values()))
        bulky = [path for path in to_largest if self._bytes_below[path.node] >= _BULK * self.bytes]
        if not to_largest[-1].is_private:
            bulky = [path for path in bulky if not path.is_private]
        if not bulky:
            return None
        return without_internals(self._snapshot, bulky)[-1]

    def _largest_parts(self) -> list[tuple[str, int]]:
        """Return the paths and bytes of a model's stray tensors, or else of the largest parts."""
        if len(self.dispensable) < len(self.role_of):
            strays = self.narrow_paths()
            if strays:
                return list(strays.items())
        parts = []
        for node, paths in self.paths_to_parts.items():
            text = paths[-1].text
            if text != self.path:
                parts.append((text.removeprefix(self.path).lstrip(" →"), self._bytes_below[node]))
        return parts

    def _what_it_is(self) -> str:
        node = id(self.root)
        if self._main_path:
            node = self._main_path.node
        if self._model_bytes >= self.bytes / 2:
            return self._describe_model(node)
        count = len(self.role_of) - list(self.role_of.values()).count(GRAPH)
        what = self._describe_tensors(node, count)
        if self.roles.get(GRAPH, 0) < self.bytes / 10:
            return what
        if count == 1 or node in self._snapshot.index.tensors:
            return f"{what} with its autograd graph"
        return f"{what} with their autograd graphs"

    def _describe_tensors(self, node: int, count: int) -> str:
        snapshot = self._snapshot
        viewed = snapshot.blocks.bytes_of(self.small_views)
        if viewed >= self.bytes / 4:
            shown = size(sum(self.small_views.values()))
            if count == 1:
                return f"a view of {shown} that keeps {size(viewed)} alive"
            return f"views of {shown} that keep {size(viewed)} alive"
        if count <= 1 and node in snapshot.index.tensors:
            return tensors.reader().summary(snapshot.object(node))
        if snapshot.kind(node) is Kind.STORAGE:
            return "a storage"
        if count == 0:
            return "tensors"
        return counted(count, "tensor")

    def _describe_model(self, node: int) -> str:
        roles = [role for role, amount in self.roles.items() if amount >= self.bytes * _NEGLIGIBLE]
        if len(roles) == 1:
            what = _ROLE_NAMES[roles[0]]
        else:
            what = ", ".join(f"{_ROLE_NAMES[role]} {size(self.roles[role])}" for role in roles)
        if self._snapshot.is_module(node) or self._snapshot.is_optimizer(node):
            return f"{class_name(type(self._snapshot.object(node)))} ({what})"
        return what


def _makers_of_cycles(snapshot: HeapSnapshot, garbage: list[int]) -> list[str]:
    """Name the objects that refer to each other: two of the user's, and one from each library."""
    graph = snapshot.graph
    # The object that the others refer back to, such as a trainer, has the most parents.
    nodes = sorted(graph.on_cycles(set(garbage)), key=lambda node: -len(graph.parents[node]))
    users_own: dict[str, None] = {}
    by_library: dict[str, str] = {}
    for node in nodes:
        package, name = _package_and_name(snapshot.object(node))
        if package == "__main__":
            users_own[name] = None
        elif package and package not in sys.stdlib_module_names:
            by_library.setdefault(package, f"{package}'s {name}")
    return [*list(users_own)[:2], *by_library.values()]


def _package_and_name(value: Any) -> tuple[str, str]:
    """Name an object's class, or the function that a frame or a closure belongs to."""
    if type(value) is types.FrameType:
        module = value.f_globals.get("__name__")
        name = f"{value.f_code.co_name}()"
    elif type(value) is types.FunctionType:
        module = value.__module__
        name = f"{value.__name__}()"
    else:
        cls = value if is_a(value, type) else type(value)
        module = package_of(cls)
        name = class_name(cls)
    if type(module) is not str:
        return "", name
    return module.partition(".")[0], name
