"""Search only as far as it takes to account for every block, and for every reference to one."""

import contextlib
import math
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..interpreter import collector
from ..interpreter.objects import is_a
from ..pytorch import caches, cuda_graphs, memory_map, pools, runtime, tensors
from ..pytorch.detaching import Detachment
from ..pytorch.layouts import Layout, layout_of
from ..pytorch.memory_map import MemoryMap, PoolId
from ..pytorch.moved import Moved, MovedBlocks
from ..units import MIB
from .clock import Clock, OutOfTime
from .graph import Cuts, ReferenceGraph
from .index import HeapIndex, Kind, Kinds, NativeEdges
from .reference_counts import Unseen, unseen_references
from .roots import HiddenReference, Root, RootProvider, Roots, Source
from .walk import Walk

# A container with more items than this takes longer to walk than all the libraries do.
_MEDIUM_CONTAINER = 100_000
# The same is true of listing a heap with more allocations than this.
_LARGE_HEAP = 4_000_000


@dataclass
class HeapSnapshot:
    """The blocks, and all that holds them. The objects are available only inside `take()`."""

    blocks: MemoryMap
    index: HeapIndex
    kinds: Kinds
    graph: ReferenceGraph
    unseen: Unseen
    namespace: dict[str, Any]
    complete: bool  # This is false if the time ran out.
    parked: frozenset[int]  # These blocks stand for storages that are off the GPUs.
    spilled: frozenset[int] = frozenset()  # These blocks are in CPU RAM.

    @property
    def off_the_gpus(self) -> frozenset[int]:
        return self.parked | self.spilled

    @cached_property
    def workspaces(self) -> set[int]:
        return self.blocks.workspaces(self.blocks.sizes.keys() - self.graph.users.keys())

    @cached_property
    def unfound(self) -> set[int]:
        """The blocks that no object was seen to use, apart from the workspaces."""
        return self.blocks.sizes.keys() - self.graph.users.keys() - self.workspaces

    @cached_property
    def cuda_graph_blocks(self) -> set[int]:
        if self.spilled and cuda_graphs.captures.any_may_replay():
            return cuda_graphs.captures.blocks_in_use(self.blocks) | self.spilled
        return cuda_graphs.captures.blocks_in_use(self.blocks)

    @cached_property
    def pool_owners(self) -> dict[PoolId, pools.Owners]:
        return pools.owners(self.blocks)

    @cached_property
    def why_workspaces_stay(self) -> str | None:
        return caches.why_workspaces_stay(self.blocks, self.pool_owners)

    @cached_property
    def autocast_may_cache(self) -> bool:
        """Autocast's cache cannot be read. It is safe to clear unless a CUDA graph captured it."""
        return caches.autocast_is_open() and not self.cuda_graph_blocks

    @property
    def code_for_torch(self) -> str:
        if self.namespace.get("torch") is runtime.loaded():
            return "torch"
        return "__import__('torch')"

    @cached_property
    def modules(self) -> set[int]:
        return self.instances(lambda cls: issubclass(cls, tensors.reader().module_type))

    @cached_property
    def optimizers(self) -> set[int]:
        return self.instances(lambda cls: issubclass(cls, tensors.reader().optimizer_type))

    @cached_property
    def weights(self) -> set[int]:
        return self.instances(lambda cls: issubclass(cls, tensors.reader().parameter_type))

    def instances(self, is_wanted: Callable[[type], bool]) -> set[int]:
        """Return the graph's nodes whose class is wanted. Each class is tested only once."""
        instances: set[int] = set()
        for nodes in self._nodes_by_class.values():
            if is_wanted(type(self.object(nodes[0]))):
                instances.update(nodes)
        return instances

    @cached_property
    def _nodes_by_class(self) -> dict[int, list[int]]:
        """The keys are ids, because hashing a class could run the user's code."""
        objects = self.index.objects
        groups: dict[int, list[int]] = defaultdict(list)
        for node in self.graph.parents:
            groups[id(type(objects.get(node)))].append(node)
        return groups

    @cached_property
    def without_bases(self) -> Cuts:
        """These cuts separate every view from its base."""
        base_of = self.index.base_of
        children = self.graph.children
        cuts = {}
        for view in base_of.keys() & children.keys():
            cuts[view] = [child for child in children[view] if child != base_of[view]]
        return cuts

    def below_in_python(self, nodes: Iterable[int]) -> set[int]:
        """Return these nodes and all that they lead to, except autograd graphs and views' bases."""
        return self.graph.below(nodes, self.without_bases, avoid=self.graph.autograd_nodes)

    def tensors_under(self, nodes: Iterable[int]) -> set[int]:
        return self.below_in_python(nodes) & self.index.tensors

    def above_in_python(self, nodes: Iterable[int]) -> set[int]:
        """Return these nodes and all that leads to them, except through a graph or a view."""
        seen = set(nodes)
        pending = list(seen)
        while pending:
            node = pending.pop()
            for parent in self.graph.parents[node]:
                is_its_view = self.index.base_of.get(parent) == node
                is_native = is_its_view or parent in self.graph.autograd_nodes
                if parent not in seen and not is_native:
                    seen.add(parent)
                    pending.append(parent)
        return seen

    def models_of_loose_weights(self, nodes: set[int]) -> list[int]:
        """Return the models of the weights that are among these nodes without their modules.

        An optimizer holds weights in that way. Its model could not run if only those weights moved.
        """
        loose = (nodes & self.weights) - self.below_in_python(nodes & self.modules)
        return list(self.above_in_python(loose) & self.modules)

    def callbacks(self) -> list[types.CodeType]:
        """Return the code of the user's functions that something other than a variable refers to.

        Examples are a hook, a `collate_fn` and a method. The index is searched instead of the
        graph, because a function's globals are fenced off and so lead to no block.
        """
        index = self.index
        found = []
        for node, value in index.objects.items():
            if type(value) is types.FunctionType and value.__globals__ is self.namespace:
                parents = set(index.parents_of(node)) - index.roots.keys() - index.uncounted
                if parents:
                    found.append(value.__code__)
        return found

    def object(self, node: int) -> Any:
        """Return the node's object, or None for a root."""
        return self.index.objects.get(node)

    def kind(self, node: int) -> Kind:
        return self.kinds.of(self.object(node))

    def node_of(self, variable: Root) -> int:
        return self.graph.children[id(variable)][0]

    def detachment(self, node: int) -> Detachment:
        owner = self.index.gradient_of.get(node)
        if owner is None:
            return Detachment(self.object(node), None)
        return Detachment(self.object(node), self.object(owner))

    def layouts(self, nodes: Iterable[int]) -> dict[int, Layout]:
        return {node: layout_of(self.object(node)) for node in nodes}

    def is_module(self, node: int) -> bool:
        return is_a(self.object(node), tensors.reader().module_type)

    def is_weight(self, node: int) -> bool:
        return is_a(self.object(node), tensors.reader().parameter_type)

    def is_optimizer(self, node: int) -> bool:
        return is_a(self.object(node), tensors.reader().optimizer_type)


@contextlib.contextmanager
def take(
    provider: RootProvider,
    clock: Clock,
    passing: Iterable[int] = (),
    parked: dict[int, Moved] | None = None,
    with_spilled: bool = False,
) -> Iterator[HeapSnapshot]:
    """Search for the holders of every block on the GPUs, and of the `parked` storages."""
    with collector.paused():
        blocks, moved = memory_map.read(), None
        if parked:
            moved = MovedBlocks(parked)
            blocks = blocks.including(moved.segments())
        in_ram = MemoryMap([])
        if with_spilled:
            in_ram = memory_map.read_spilled()
            blocks = blocks.including(in_ram.segments)
        with _Search(provider, blocks, clock, moved) as search:
            yield replace(search.snapshot(passing), spilled=frozenset(in_ram.sizes))


@contextlib.contextmanager
def take_spilled(provider: RootProvider, clock: Clock) -> Iterator[HeapSnapshot]:
    """Search for the holders of the spilled tensors alone."""
    in_ram = memory_map.read_spilled()
    with collector.paused(), _Search(provider, in_ram, clock) as search:
        yield replace(search.snapshot(()), spilled=frozenset(in_ram.sizes))


@contextlib.contextmanager
def take_moved(
    provider: RootProvider, entries: dict[int, Moved], clock: Clock
) -> Iterator[HeapSnapshot]:
    """Search for the holders of these storages, which have been moved off the GPUs."""
    moved = MovedBlocks(entries)
    with collector.paused(), _Search(provider, MemoryMap(moved.segments()), clock, moved) as search:
        yield search.snapshot(())


def hidden_references_without_a_map(
    provider: RootProvider, names: list[str]
) -> list[HiddenReference]:
    """Return the hidden references to GPU memory. `names` limits it to those variables' memory."""
    with collector.paused(), _Search(provider, None, Clock()) as search:
        graph = search.graph_of_variables()
        holding = list(graph.roots.values())
        if names:
            named = [id(root) for root in graph.variables_named(names)]
            holding = graph.roots_holding(graph.blocks_under(named))
        return [root.hidden for root in holding if root.hidden]


class _Search(contextlib.ExitStack):
    def __init__(
        self,
        provider: RootProvider,
        blocks: MemoryMap | None,
        clock: Clock,
        moved: MovedBlocks | None = None,
    ) -> None:
        super().__init__()
        self._provider = provider
        self._roots = Roots(provider)
        self._blocks = blocks or MemoryMap([])
        self._parked = frozenset(moved.entries if moved else ())
        self._index = HeapIndex(self._roots.fences)
        self._kinds = Kinds(self._index)
        native = NativeEdges(self._index, blocks.sizes if blocks else None, moved)
        self._walk = Walk(self._index, self._kinds, native, clock)
        # A tensor can have the size of a workspace. The search for one cannot be interrupted.
        self._may_list_tensors = clock.remaining > 1 or sys.getallocatedblocks() < _LARGE_HEAP
        self.callback(self._index.objects.clear)
        self.callback(self._walk.close)

    def __enter__(self) -> "_Search":
        self.enter_context(tensors.undisturbed())
        return self

    def graph_of_variables(self) -> ReferenceGraph:
        with contextlib.suppress(OutOfTime):
            self._walk.start(self._roots.variables())
            self._walk.resume(math.inf)
            return self._graph()
        return ReferenceGraph(self._index)

    def snapshot(self, passing: Iterable[int]) -> HeapSnapshot:
        self._index.uncounted.update(passing)
        try:
            graph, unseen = self._widen()
            complete = True
        except OutOfTime as error:
            error.__traceback__ = None  # Its frames would add to the reference counts.
            complete = False
            graph = ReferenceGraph(self._index)
            unseen = unseen_references(self._index, graph)
        for node in unseen.from_python | unseen.from_cpp:
            graph.add_root(Root(Source.NATIVE, ""), [node])
        for address in unseen.blocks:
            graph.add_unseen_user(address)
        if self._walk.has_swept:
            graph.root_the_unreachable()
        namespace = self._provider.namespace
        return HeapSnapshot(
            self._blocks, self._index, self._kinds, graph, unseen, namespace, complete, self._parked
        )

    def _stages(self) -> list[Callable[[], None]]:
        """Return the stages of the search, with the cheapest and likeliest first."""
        walk, roots = self._walk, self._roots
        stages: list[Callable[[], None]] = [
            lambda: walk.start(roots.variables()),
            lambda: walk.resume(_MEDIUM_CONTAINER),
            walk.sweep_young,
            lambda: walk.start(roots.threads()),
        ]
        if sys.getallocatedblocks() < _LARGE_HEAP:
            stages.append(walk.sweep_rare)
        return [
            *stages,
            lambda: walk.start(roots.libraries()),
            walk.start_library_classes,
            lambda: walk.resume(math.inf),
            walk.sweep,
            walk.start_library_classes,  # The last two stages may have met more classes.
        ]

    def _widen(self) -> tuple[ReferenceGraph, Unseen]:
        """Run stages until all is explained. No Python object holds what the last stage leaves."""
        checked = None
        for stage in self._stages():
            stage()
            if not self._has_found_every_block():
                continue
            if checked:
                self._walk.revisit(checked[0].parents.keys())
            # Building a large graph is slow, and pointless unless some node has a new parent.
            if checked is None or self._has_grown(checked[0]):
                graph = self._graph()
                checked = graph, unseen_references(self._index, graph)
                if not checked[1]:
                    return checked
        graph = self._graph()
        return graph, unseen_references(self._index, graph)

    def _has_found_every_block(self) -> bool:
        unfound = self._blocks.sizes.keys() - self._index.block_of.values()
        if unfound != self._blocks.workspaces(unfound):
            return False
        has_round_size = any(self._blocks.sizes[address] % MIB == 0 for address in unfound)
        if self._may_list_tensors and has_round_size:
            self._may_list_tensors = False
            self._blocks.rule_out_tensors(tensors.addresses_in_the_heap(self._index.first_parent))
        return unfound == self._blocks.workspaces(unfound)

    def _has_grown(self, graph: ReferenceGraph) -> bool:
        index = self._index
        if len(index.block_of) != len(graph.block_of):
            return True
        return any(len(index.parents_of(n)) != len(above) for n, above in graph.parents.items())

    def _graph(self) -> ReferenceGraph:
        graph = ReferenceGraph(self._index)
        while self._walk.revisit(graph.parents.keys()):
            graph = ReferenceGraph(self._index)
        return graph
