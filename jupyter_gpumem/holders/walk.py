"""Follow references from the roots, and index who refers to whom."""

import gc
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from itertools import compress
from types import TracebackType
from typing import Any, NamedTuple

from ..interpreter import collector
from ..interpreter.objects import is_a, is_importable, module_name, qualified_name
from ..pytorch import autograd, tensors
from . import plain_data
from .clock import Clock, OutOfTime
from .index import NO_PARENT, HeapIndex, Kind, Kinds, NativeEdges
from .roots import Root, Source, Start

CHUNK = 1000  # A larger container is walked this many items at a time.
_MOST_YOUNG = 30_000  # There are more young objects than this only while the collector is off.
_FEW_INSTANCES = 64
_LONGEST_BACKWARD = 5.0  # A walk waits this many seconds for another thread's backward pass.


class _Remainder(NamedTuple):
    """The items of a large container that have not been walked yet."""

    parent: int
    children: list[Any]


class _Skipped(NamedTuple):
    """A chunk of plain data that was left out of the index."""

    parent: int
    children: list[Any]
    exits: set[int]


class Walk:
    """Fills the index. A large container is put off once a chunk of it leads to no GPU memory."""

    def __init__(self, index: HeapIndex, kinds: Kinds, native: NativeEdges, clock: Clock) -> None:
        self._index = index
        self._kinds = kinds
        self._native = native
        self._clock = clock
        self._remainders: list[_Remainder] = []
        self._put_off: list[_Remainder] = []
        self._never_put_off: float = CHUNK  # A container with so few items left is finished.
        self._skipped: list[_Skipped] = []
        self._library_classes: list[type] = []
        # Our own containers are fenced off. They are kept here so that their ids are not reused.
        self._ours: list[object] = []
        self._ours += [self._ours, self._remainders, self._put_off, self._skipped]
        self._looked_at = 0
        self.has_swept = False

    def start(self, starts: Iterable[Start]) -> None:
        for root, referents in starts:
            self._index.roots[id(root)] = root
            self._index.fences.add(id(root))  # A sweep must not take it for an ordinary object.
            self._follow(id(root), referents)
            self._drain()

    def resume(self, most_items: float) -> None:
        """From now on, finish every container of up to this size."""
        self._never_put_off = most_items
        self._remainders += [rest for rest in self._put_off if len(rest.children) <= most_items]
        self._put_off[:] = [rest for rest in self._put_off if len(rest.children) > most_items]
        self._drain()

    def start_library_classes(self) -> None:
        """Make each library's class a root, or else every instance would hold the class's data."""
        while self._library_classes:
            cls = self._library_classes.pop()
            module = module_name(cls)
            label = f"{module}.{qualified_name(cls)}"
            root = Root(Source.LIBRARY, label, module=module, subject=cls)
            self.start([Start(root, gc.get_referents(cls))])

    def sweep_young(self) -> None:
        """Printing a traceback leaves garbage that refers to the failed function's locals."""
        young = self._list_the_heap(0) + self._list_the_heap(1)
        if len(young) < _MOST_YOUNG:
            self._sweep(young)

    def sweep_rare(self) -> None:
        """Look for garbage where it usually starts: at a trainer, a model, an optimizer or a frame.

        The classes of such objects have few instances, unlike those that make up most of a heap.
        """
        everything = self._list_the_heap()
        classes = list(map(id, map(type, everything)))
        rare = {cls for cls, instances in Counter(classes).items() if instances <= _FEW_INSTANCES}
        self._sweep(list(compress(everything, map(rare.__contains__, classes))))

    def sweep(self) -> None:
        """Take in all that no root has led to: garbage, and what only C code refers to."""
        self._sweep(self._list_the_heap())

    def _list_the_heap(self, generation: int | None = None) -> list[Any]:
        if self._clock.remaining < self._clock.elapsed / 4:  # Listing cannot be interrupted.
            raise OutOfTime
        self.has_swept = True
        # The list will have our own containers too, and their references must not be indexed.
        self._ours += [chunk.children for chunk in self._skipped]
        self._ours += [rest.children for rest in self._put_off]
        self._index.fences.update(map(id, self._ours))
        return collector.tracked_objects(generation)

    def _sweep(self, everything: list[Any]) -> None:
        known = self._index.first_parent
        while everything:
            chunk = _pop_chunk(everything)
            # Neighbours in the list are alike, and a chunk of plain data is quicker left whole.
            if not known.keys().isdisjoint(map(id, chunk[::100])):
                chunk = [value for value in chunk if id(value) not in known]
            self._follow_chunk(NO_PARENT, chunk)
            self._drain()

    def revisit(self, relevant: AbstractSet[int]) -> bool:
        """Index the skipped chunks that lead to a `relevant` node, and return whether any did."""
        due = [chunk for chunk in self._skipped if not relevant.isdisjoint(chunk.exits)]
        self._skipped[:] = [chunk for chunk in self._skipped if relevant.isdisjoint(chunk.exits)]
        for chunk in due:
            self._follow(chunk.parent, chunk.children)
            chunk.children.clear()
            self._drain()
        return bool(due)

    def close(self) -> None:
        """Let go of the user's objects, even if something still refers to this walk."""
        for held in (self._remainders, self._put_off, self._skipped, self._ours):
            held.clear()
        self._library_classes.clear()

    def _drain(self) -> None:
        while self._remainders:
            remainder = self._remainders.pop()
            found_before = len(self._index.block_of)
            self._follow_chunk(remainder.parent, _pop_chunk(remainder.children))
            is_fruitless = len(self._index.block_of) == found_before
            if is_fruitless and len(remainder.children) > self._never_put_off:
                self._put_off.append(remainder)
            elif remainder.children:
                self._remainders.append(remainder)

    def _follow_chunk(self, parent: int, chunk: list[Any]) -> None:
        self._looked_at += len(chunk)
        self._check_clock()
        exits = None
        if len(chunk) == CHUNK:
            exits = plain_data.exits(chunk, self._kinds)
        if exits is None:
            if parent == NO_PARENT:
                # A storage is not garbage, because PyTorch keeps it while any tensor uses it.
                chunk = [value for value in chunk if not is_a(value, tensors.reader().storage_type)]
            self._follow(parent, chunk)
            return
        self._follow(NO_PARENT, exits)
        nodes = set(map(id, exits)) - self._index.fences
        if nodes:
            self._skipped.append(_Skipped(parent, chunk, nodes))

    def _follow(self, parent: int, children: Sequence[Any]) -> None:
        """Index these references and all that they lead to, except for large containers.

        This is the hot loop, so it keeps what it needs in local variables.
        """
        index, known_kind, kind_of = self._index, self._kinds.by_class.get, self._kinds.of
        fences, first_parent, objects = index.fences, index.first_parent, index.objects
        leaf, container = Kind.LEAF, Kind.CONTAINER
        pending = [(parent, children)]
        while pending:
            parent, children = pending.pop()
            for child in children:
                cls = type(child)
                # Hashing a class of another metaclass could run the user's code.
                kind = (type(cls) is type and known_kind(cls)) or kind_of(child)
                if kind is leaf:
                    continue
                node = id(child)
                if node in fences:
                    continue
                if node in first_parent:
                    if parent != NO_PARENT:
                        index.more_parents.setdefault(node, []).append(parent)
                    continue
                if kind is not container and self._is_library_class(child, kind):
                    continue
                first_parent[node], objects[node] = parent, child
                # This is safe even while another thread is still building the object.
                referents = gc.get_referents(child)
                if kind is not container:
                    owned = self._add_what_gc_omits(node, child, kind, referents)
                    if owned:
                        pending.append((NO_PARENT, owned))
                elif cls is TracebackType:
                    index.uncounted.add(id(child.tb_frame))
                if len(referents) > CHUNK:
                    self._remainders.append(_Remainder(node, referents))
                else:
                    pending.append((node, referents))
                self._looked_at += 1
                if not self._looked_at % CHUNK:
                    self._check_clock()

    def _is_library_class(self, value: Any, kind: Kind) -> bool:
        if kind != Kind.CLASS or not is_importable(value):
            return False
        self._index.fences.add(id(value))
        self._library_classes.append(value)
        return True

    def _add_what_gc_omits(
        self, node: int, value: Any, kind: Kind, referents: list[Any]
    ) -> list[Any]:
        """Add Python references to `referents`, and return what the value owns in C++."""
        if kind is Kind.TENSOR:
            return self._native.add_tensor(node, value, referents)
        if kind is Kind.AUTOGRAD_NODE:
            self._wait_for_backward()
            return self._native.add_autograd_node(node, value, referents)
        if kind is Kind.STORAGE:
            self._native.add_storage(node, value)
        elif kind is Kind.NUMPY_ARRAY:
            referents += self._kinds.held_by_array(value)
        return []

    def _check_clock(self) -> None:
        to_report = len(self._index.block_of) + len(self._index.autograd_nodes)
        self._clock.check(self._looked_at, to_report)

    def _wait_for_backward(self) -> None:
        give_up = time.monotonic() + _LONGEST_BACKWARD
        while autograd.backward_is_running_elsewhere():
            if time.monotonic() > give_up:
                raise OutOfTime
            self._check_clock()
            time.sleep(0.001)


def _pop_chunk(items: list[Any]) -> list[Any]:
    chunk = items[-CHUNK:]
    del items[-CHUNK:]
    return chunk
