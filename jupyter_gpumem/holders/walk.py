"""Follow references from roots, and note who refers to whom.

Objects are known by `id`. `objects` keeps each one alive meanwhile, and is the only reference
that the walk has to it, which is what lets reference counts be checked afterwards.
"""

import gc
import sys
import time
from collections.abc import Container, Iterable
from itertools import compress, repeat
from operator import is_, is_not, not_
from types import TracebackType
from typing import Any

from ..probes.tensors import TensorReader
from .barren import CHUNK, classes_if_barren, starts_barren
from .kinds import Kind, Kinds, class_name, home_of
from .roots import Root, Source

NOBODY = 0  # the parent of an object that was found lying in the heap
_SECONDS_PER_BLOCK = 5e-8
_STRIDE = 64  # objects between looks at the clock
_LEAF, _PLAIN, _COLLECTION = Kind.LEAF, Kind.PLAIN, Kind.COLLECTION
_CLASS, _TENSOR = Kind.CLASS, Kind.TENSOR

# An object to look into, or more of one's referents to take in.
Task = int | tuple[int, list[Any]]


class OutOfTime(Exception):
    pass


class Walk:
    def __init__(
        self, reader: TensorReader, blocks: Container[int] | None, fences: set[int], deadline: float
    ) -> None:
        self.reader = reader
        self.kinds = Kinds(reader)
        self.objects: dict[int, Any] = {}
        self.roots: dict[int, Root] = {}
        self.parent: dict[int, int] = {}  # the first Python reference to each object
        self.more_parents: dict[int, list[int]] = {}
        self.owners: dict[int, list[int]] = {}  # references from PyTorch's C++ side
        self.block_of: dict[int, int] = {}  # of each tensor and storage
        self.storage_at: dict[int, int] = {}
        self.tensors: set[int] = set()
        self.movable: set[int] = set()  # ordinary tensors, which can be given a new storage
        self.plain_tensors: set[int] = set()  # of no subclass, not even Parameter
        self.has_swept = False
        self.base_of: dict[int, int] = {}
        self.gradients: set[int] = set()
        self.uncounted: set[int] = set()  # objects whose references were not all noted
        self._blocks = blocks  # None where the allocator has no map: then any GPU address counts
        self._tensors: list[int] = []  # waiting to be looked into together
        self._deadline = deadline
        self._fences = fences | {id(self), id(self.objects), id(self.roots), id(vars(self))}
        self._batches: dict[int, list[Any]] = {}
        self._postponed: list[list[Task]] = []
        self._classes: dict[int, type | None] = {}  # of libraries; None once walked

    def close(self) -> None:
        """Let go of everything now: a sweep takes in our own objects too, which makes cycles."""
        for batch in self._batches.values():
            batch.clear()
        self.objects.clear()
        self.roots.clear()
        self._postponed.clear()
        self._classes.clear()
        self.kinds.forget()

    @property
    def has_time_for_the_heap(self) -> bool:
        """A pass over the collector's objects cannot be cut short, so reckon its cost first."""
        return self._deadline - time.monotonic() > sys.getallocatedblocks() * _SECONDS_PER_BLOCK

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def start(self, root: Root, referents: list[Any], patience: int | None = None) -> None:
        """Walk from a root. Postpone the rest after `patience` objects without a find."""
        self.roots[id(root)] = root
        self._fences.add(id(root))
        self._drain([self._batch(id(root), referents)], patience)

    def resume(self, patience: int | None = None) -> None:
        stacks, self._postponed = self._postponed, []
        for stack in stacks:
            self._drain(stack, patience)

    def visit_library_classes(self) -> None:
        while waiting := [cls for cls in self._classes.values() if cls is not None]:
            for cls in waiting:
                self._classes[id(cls)] = None
                module, name = home_of(cls), class_name(cls)
                code = f"__import__('sys').modules[{module!r}].{name}"
                root = Root(Source.LIBRARY, f"{module}.{name}", code, module=module, subject=cls)
                self.start(root, gc.get_referents(cls))

    def sweep(self, found: list[Any], patience: int | None = None) -> None:
        """Take in objects that no root has led to: garbage, or what only C code refers to."""
        known = self._fences.union(self.objects)
        fresh = list(compress(found, map(not_, map(known.__contains__, map(id, found)))))
        found.clear()
        self.has_swept = True
        self._drain([self._batch(NOBODY, fresh)], patience)

    def block_users(self) -> dict[int, int]:
        """`block_of`, less the storage objects that merely came with a tensor."""
        idle = {
            key
            for key in self.block_of.keys() & self.storage_at.values()
            if self.parent.get(key) == NOBODY
            and key not in self.more_parents
            and self.reader.storage_users([self.objects[key]])[0]
        }
        return {k: a for k, a in self.block_of.items() if k not in idle} if idle else self.block_of

    def _batch(self, parent: int, referents: list[Any]) -> Task:
        self._fences.add(id(referents))
        self._batches[id(referents)] = referents
        return parent, referents

    def _drain(self, stack: list[Task], patience: int | None) -> None:
        heavy: list[Task] | None = None if patience is None else []
        idle = 0
        while stack and (patience is None or idle < patience):
            self.check_time()
            found = len(self.block_of)
            self._take_steps(stack, heavy)
            while self._tensors:
                self._look_into_tensors(stack)
            idle = idle + _STRIDE if len(self.block_of) == found else 0
        if stack or heavy:
            self._postponed.append([*(heavy or ()), *stack])

    def _take_steps(self, stack: list[Task], heavy: list[Task] | None) -> None:
        """A short stretch of the walk. Large collections of plain data are put aside in `heavy`."""
        objects, by_type = self.objects, self.kinds.by_type
        for _ in range(_STRIDE):
            if not stack:
                return
            task = stack.pop()
            if not isinstance(task, int):
                self._take_chunk(*task, stack)
                return
            value = objects[task]
            kind = by_type[id(type(value))]
            if (
                heavy is not None
                and kind is _COLLECTION
                and starts_barren(value, self.kinds, self._fences)
            ):
                heavy.append(task)
                continue
            referents = gc.get_referents(value)
            if type(value) is TracebackType:
                # Garbage from printing a traceback refers to its frames, and little else does.
                self.uncounted.add(id(value.tb_frame))
            elif kind is not _PLAIN and kind is not _COLLECTION:
                self._look_inside(task, value, kind, referents, stack)
            if len(referents) > CHUNK:
                stack.append(self._batch(task, referents))
            else:
                self._take(task, referents, stack)

    def _take_chunk(self, parent: int, referents: list[Any], stack: list[Task]) -> None:
        chunk = referents[-CHUNK:]
        del referents[-CHUNK:]
        if referents:
            stack.append((parent, referents))
        else:
            self._fences.discard(id(referents))
            del self._batches[id(referents)]
        classes = (
            classes_if_barren(chunk, self.kinds, self._fences) if len(chunk) == CHUNK else None
        )
        if classes is not None:
            self.uncounted.update(map(id, classes))
        self._take(parent, chunk if classes is None else classes, stack)

    def _take(self, parent: int, referents: Iterable[Any], stack: list[Task]) -> None:
        """Note a Python reference from `parent` to each of `referents`."""
        by_type, first, fences = self.kinds.by_type, self.parent, self._fences
        for child in referents:
            kind = by_type.get(id(type(child))) or self.kinds.learn(type(child))
            if kind is _LEAF or (key := id(child)) in fences:
                continue
            if key in first:
                if parent != NOBODY:
                    self.more_parents.setdefault(key, []).append(parent)
            elif kind is _CLASS and home_of(child):
                fences.add(key)
                self._classes[key] = child
            else:
                first[key] = parent
                self.objects[key] = child
                (self._tensors if kind is _TENSOR else stack).append(key)

    def _take_native(self, owner: int, child: Any, stack: list[Task]) -> None:
        self.owners.setdefault(id(child), []).append(owner)
        self._take(NOBODY, (child,), stack)

    def _look_into_tensors(self, stack: list[Task]) -> None:
        keys, self._tensors = self._tensors, []
        tensors = list(map(self.objects.__getitem__, keys))
        storages = self.reader.storages(tensors)
        self._note_blocks(keys, storages)
        reader, fences = self.reader, self._fences
        self.tensors.update(keys)
        is_exact = map(is_, map(type, tensors), repeat(reader.plain_tensor_type))
        self.plain_tensors.update(compress(keys, is_exact))
        self.movable.update(reader.plain_among(keys, tensors))
        if reader.are_bare(tensors) and all(map(is_not, storages, repeat(None))):
            referents = gc.get_referents(*tensors)
            if fences.issuperset(map(id, referents)):  # only their classes
                return
        for key, tensor, storage in zip(keys, tensors, storages, strict=True):
            referents = gc.get_referents(tensor)
            if len(referents) != 1 or id(referents[0]) not in fences:  # more than its class
                self._take(key, referents, stack)
            if storage is None:
                parts = reader.sparse_storages(tensor)
                stand_ins = {id(each): each for each in (object() for _ in parts)}
                self.objects.update(stand_ins)
                self.owners.update((each, [key]) for each in stand_ins)
                self._note_blocks(list(stand_ins), parts)
            if (base := reader.base(tensor)) is not None:
                self.base_of[key] = id(base)
                self._take_native(key, base, stack)
            grad_fn = reader.grad_fn(tensor)
            # The collector does see a custom function's node when the tensor is its only owner.
            if grad_fn is not None and not any(each is grad_fn for each in referents):
                self._take_native(key, grad_fn, stack)
            if (grad := reader.grad(tensor)) is not None:
                self.gradients.add(id(grad))
                self._take_native(key, grad, stack)

    def _note_blocks(self, keys: list[int], storages: list[Any]) -> None:
        if self._blocks is None:
            addresses = [0 if each is None else self.reader.address(each) for each in storages]
            on_gpu = list(map(bool, addresses))
        else:
            addresses = self.reader.addresses(storages)
            on_gpu = list(map(self._blocks.__contains__, addresses))
        if not all(on_gpu):
            keys, storages = list(compress(keys, on_gpu)), list(compress(storages, on_gpu))
            addresses = list(compress(addresses, on_gpu))
        self.block_of.update(zip(keys, addresses, strict=True))
        self.storage_at.update(zip(addresses, map(id, storages), strict=True))
        self.objects.update(zip(map(id, storages), storages, strict=True))

    def _look_inside(
        self, key: int, value: Any, kind: Kind, referents: list[Any], stack: list[Task]
    ) -> None:
        """Add what the collector does not see."""
        if kind is Kind.STORAGE:
            self._note_blocks([key], [value])
        elif kind is Kind.NODE:
            self.uncounted.add(key)
            native, hooked = self.reader.node_references(value)
            referents += hooked
            for child in native:
                self._take_native(key, child, stack)
        elif kind is Kind.ARRAY:
            array = self.kinds.array_type
            dtype, base = array.dtype.__get__(value), array.base.__get__(value)
            if dtype.hasobject and base is not None:
                referents.append(base)
            elif dtype.hasobject:
                referents += [array.tolist(value)] if dtype.names else array.flat.__get__(value)
