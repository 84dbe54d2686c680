"""Follow references from the roots, and index who refers to whom."""

import gc
import time
from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from types import TracebackType
from typing import Any, NamedTuple

from ..interpreter import collector
from ..interpreter.objects import is_a, is_importable, module_name, qualified_name
from ..pytorch import autograd, tensors
from . import plain_data
from .clock import Clock, OutOfTime
from .index import NO_PARENT, HeapIndex
from .kinds import Kind, Kinds
from .native_edges import NativeEdges
from .roots import Root, Source, Start

CHUNK = 256  # a container with more items is taken this many at a time
_LONGEST_BACKWARD = 5.0  # seconds


class _Remainder(NamedTuple):
    """The items of a large container that are still to be taken."""

    parent: int
    items: list[Any]


class _Skipped(NamedTuple):
    """A chunk of plain data that was left out of the index."""

    parent: int
    items: tuple[Any, ...]
    exits: set[int]


class Walk:
    """A large container is put off as soon as a chunk of it leads to no GPU memory."""

    def __init__(self, index: HeapIndex, kinds: Kinds, native: NativeEdges, clock: Clock) -> None:
        self._index, self._kinds, self._native, self._clock = index, kinds, native, clock
        self._unvisited: list[int] = []
        self._remainders: list[_Remainder] = []
        self._put_off: list[_Remainder] = []
        self._never_put_off: float = CHUNK  # the most items
        self._skipped: list[_Skipped] = []
        self._library_classes: list[type] = []
        self._looked_at = 0
        self.has_swept = False

    def start(self, starts: Iterable[Start]) -> None:
        for root, referents in starts:
            self._index.roots[id(root)] = root
            self._add_children(id(root), referents)
            self._drain()

    def resume(self, most_items: float) -> None:
        """From now on, finish every container of up to this size."""
        self._never_put_off = most_items
        self._remainders += [each for each in self._put_off if len(each.items) <= most_items]
        self._put_off = [each for each in self._put_off if len(each.items) > most_items]
        self._drain()

    def start_library_classes(self) -> None:
        """Each class that a module keeps is a root, or all its instances would hold its data."""
        while self._library_classes:
            cls = self._library_classes.pop()
            module = module_name(cls)
            label = f"{module}.{qualified_name(cls)}"
            root = Root(Source.LIBRARY, label, module=module, subject=cls)
            self.start([(root, gc.get_referents(cls))])

    def sweep(self) -> None:
        """Take in what no root has led to: garbage, and what only C code refers to."""
        if self._clock.remaining < self._clock.elapsed / 4:  # listing it cannot be cut short
            raise OutOfTime
        self.has_swept = True
        index, storage_type = self._index, tensors.reader().storage_type
        index.fences.update(id(each) for each in (self._skipped, *self._skipped))
        unknown = collector.tracked_objects()
        while unknown:
            # PyTorch keeps a storage's Python object for as long as any tensor uses the storage.
            chunk = [
                value
                for value in _pop_chunk(unknown)
                if id(value) not in index.first_parent and not is_a(value, storage_type)
            ]
            self._take_chunk(NO_PARENT, chunk)
            self._drain()

    def revisit(self, relevant: AbstractSet[int]) -> bool:
        """Index the skipped chunks that lead to a `relevant` node after all. True if any did."""
        due = [each for each in self._skipped if not relevant.isdisjoint(each.exits)]
        self._skipped[:] = [each for each in self._skipped if relevant.isdisjoint(each.exits)]
        for each in due:
            self._index.fences.discard(id(each))
            self._take(each.parent, each.items)
            self._drain()
        return bool(due)

    def close(self) -> None:
        """Let go of the user's objects, whoever may still refer to this."""
        for held in (self._remainders, self._put_off, self._skipped, self._library_classes):
            held.clear()

    def _drain(self) -> None:
        self._visit_all()
        while self._remainders:
            remainder = self._remainders.pop()
            found_before = len(self._index.block_of)
            self._take_chunk(remainder.parent, _pop_chunk(remainder.items))
            self._visit_all()
            is_fruitless = len(self._index.block_of) == found_before
            if is_fruitless and len(remainder.items) > self._never_put_off:
                self._put_off.append(remainder)
            elif remainder.items:
                self._remainders.append(remainder)

    def _visit_all(self) -> None:
        unvisited, objects, by_type = self._unvisited, self._index.objects, self._kinds.by_type
        container = Kind.CONTAINER
        while unvisited:
            self._looked_at += 1
            if not self._looked_at % CHUNK:
                self._check_clock()
            node = unvisited.pop()
            value = objects[node]
            referents = gc.get_referents(value)  # the one way into a container that is always safe
            kind = by_type.get(id(type(value)))
            if kind is not container:
                self._add_what_gc_omits(node, value, kind, referents)
            elif type(value) is TracebackType:
                self._index.traceback_frames.add(id(value.tb_frame))
            self._add_children(node, referents)

    def _add_what_gc_omits(
        self, node: int, value: Any, kind: Kind | None, referents: list[Any]
    ) -> None:
        if kind is Kind.TENSOR:
            if owned := self._native.of_tensor(node, value, referents):
                self._take(NO_PARENT, owned)
        elif kind is Kind.AUTOGRAD_NODE:
            self._wait_for_backward()
            self._take(NO_PARENT, self._native.of_autograd_node(node, value, referents))
        elif kind is Kind.STORAGE:
            self._native.of_storage(node, value)
        elif kind is Kind.ARRAY:
            referents += self._kinds.held_by_array(value)

    def _add_children(self, parent: int, children: list[Any]) -> None:
        if len(children) > CHUNK:
            self._remainders.append(_Remainder(parent, children))
        else:
            self._take(parent, children)

    def _take_chunk(self, parent: int, chunk: list[Any]) -> None:
        self._looked_at += len(chunk)
        self._check_clock()
        exits = plain_data.exits(chunk, self._index, self._kinds)
        if exits is None:
            self._take(parent, chunk)
            return
        self._take(NO_PARENT, exits)
        if nodes := {id(each) for each in exits} - self._index.fences:
            self._skipped.append(_Skipped(parent, tuple(chunk), nodes))

    def _take(self, parent: int, children: Iterable[Any]) -> None:
        """Index a reference from `parent` to each of `children`. This is the hot loop."""
        index, by_type, leaf = self._index, self._kinds.by_type, Kind.LEAF
        fences, first_parent = index.fences, index.first_parent
        for child in children:
            kind = by_type.get(id(type(child))) or self._kinds.of(child)
            if kind is leaf or (node := id(child)) in fences:
                continue
            if node in first_parent:
                if parent != NO_PARENT:
                    index.more_parents.setdefault(node, []).append(parent)
            elif kind is Kind.CLASS and is_importable(child):
                fences.add(node)
                self._library_classes.append(child)
            else:
                first_parent[node] = parent
                index.objects[node] = child
                self._unvisited.append(node)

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
