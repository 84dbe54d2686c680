"""Follow references from roots, and note who refers to whom.

Objects are known by `id`. `objects` keeps each one alive meanwhile, and is the only reference
that the walk has to it, which is what lets reference counts be checked afterwards.
"""

import gc
import time
from collections.abc import Container, Iterable
from itertools import compress, islice
from typing import Any

from ..probes.tensors import TensorReader
from .kinds import Kind, Kinds, class_name, collection_type, home_of
from .roots import Root, Source

NOBODY = 0  # the parent of an object that was found lying in the heap
_CHUNK = 1000
_SAMPLE = 16
_LEAF, _PLAIN, _COLLECTION, _CLASS = Kind.LEAF, Kind.PLAIN, Kind.COLLECTION, Kind.CLASS

# An object to look into, or more of one's referents to take in.
Task = int | tuple[int, list[Any]]


class OutOfTime(Exception):
    pass


class Walk:
    def __init__(
        self, reader: TensorReader, blocks: Container[int], fences: set[int], deadline: float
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
        self.base_of: dict[int, int] = {}
        self.gradients: set[int] = set()
        self.uncounted: set[int] = set()  # objects whose references were not all noted
        self._blocks = blocks
        self._deadline = deadline
        self._fences = fences | {id(self), id(self.objects), id(self.roots), id(vars(self))}
        self._postponed: list[list[Task]] = []
        self._classes: dict[int, type | None] = {}  # of libraries; None once walked

    def close(self) -> None:
        self.objects.clear()
        self.roots.clear()
        self._postponed.clear()
        self._classes.clear()
        self.kinds.forget()

    def start(self, root: Root, referents: list[Any], patience: int | None = None) -> None:
        """Walk from a root. Postpone the rest after `patience` objects without a find."""
        self.roots[id(root)] = root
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
        fresh = list(compress(found, [key not in self.parent for key in map(id, found)]))
        found.clear()
        self._drain([self._batch(NOBODY, fresh)], patience)

    def block_users(self) -> dict[int, int]:
        """`block_of`, less the storage objects that merely came with a tensor."""
        idle = {
            key
            for key in self.block_of.keys() & self.storage_at.values()
            if self.parent[key] == NOBODY
            and key not in self.more_parents
            and self.reader.storage_users(self.objects[key])
        }
        return {k: a for k, a in self.block_of.items() if k not in idle} if idle else self.block_of

    def _batch(self, parent: int, referents: list[Any]) -> Task:
        self._fences.add(id(referents))
        return parent, referents

    def _drain(self, stack: list[Task], patience: int | None) -> None:
        objects, by_type = self.objects, self.kinds.by_type
        found, idle, steps = len(self.block_of), 0, 0
        heavy: list[Task] = []
        while stack:
            steps += 1
            if not steps & 63:
                if time.monotonic() > self._deadline:
                    raise OutOfTime
                idle = idle + 64 if len(self.block_of) == found else 0
                found = len(self.block_of)
                if patience is not None and idle >= patience:
                    break
            task = stack.pop()
            if type(task) is tuple:
                self._take_chunk(*task, stack)
                if task[1]:
                    steps |= 63  # a chunk is slow enough to look at the clock after each
                continue
            assert type(task) is int
            value = objects[task]
            kind = by_type[id(type(value))]
            if kind is Kind.TENSOR:
                self._look_into_tensor(task, value, stack)
                continue
            if kind is _COLLECTION and patience is not None and self._looks_barren(value):
                heavy.append(task)
                continue
            referents = gc.get_referents(value)
            if kind is not _PLAIN and kind is not _COLLECTION:
                self._look_inside(task, value, kind, referents, stack)
            if len(referents) > _CHUNK:
                stack.append(self._batch(task, referents))
            else:
                self._take(task, referents, stack)
        if stack or heavy:
            self._postponed.append(heavy + stack)

    def _take_chunk(self, parent: int, referents: list[Any], stack: list[Task]) -> None:
        chunk = referents[-_CHUNK:]
        del referents[-_CHUNK:]
        if referents:
            stack.append((parent, referents))
        else:
            self._fences.discard(id(referents))
        classes = self._classes_if_barren(chunk) if len(chunk) == _CHUNK else None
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
                stack.append(key)

    def _take_native(self, owner: int, child: Any, stack: list[Task]) -> None:
        self.owners.setdefault(id(child), []).append(owner)
        self._take(NOBODY, (child,), stack)

    def _look_into_tensor(self, key: int, tensor: Any, stack: list[Task]) -> None:
        reader = self.reader
        referents = gc.get_referents(tensor)
        if len(referents) != 1 or id(referents[0]) not in self._fences:  # more than its class
            self._take(key, referents, stack)
        storage = reader.storage(tensor)
        if storage is not None:
            self._note_block(key, storage)
        else:
            for address in reader.sparse_addresses(tensor):
                if address in self._blocks:
                    part = object()
                    self.objects[id(part)], self.block_of[id(part)] = part, address
                    self.owners[id(part)] = [key]
        if (base := reader.base(tensor)) is not None:
            self.base_of[key] = id(base)
            self._take_native(key, base, stack)
        grad_fn = reader.grad_fn(tensor)
        # The collector does see a custom function's node when the tensor is its only owner.
        if grad_fn is not None and not any(each is grad_fn for each in referents):
            self._take_native(key, grad_fn, stack)
        if (grad := reader.grad(tensor, grad_fn)) is not None:
            self.gradients.add(id(grad))
            self._take_native(key, grad, stack)

    def _note_block(self, key: int, storage: Any) -> None:
        address = self.reader.address(storage)
        if address in self._blocks:
            self.block_of[key] = address
            self.storage_at[address] = id(storage)
            self.objects[id(storage)] = storage

    def _look_inside(
        self, key: int, value: Any, kind: Kind, referents: list[Any], stack: list[Task]
    ) -> None:
        """Add what the collector does not see."""
        if kind is Kind.STORAGE:
            self._note_block(key, value)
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

    def _looks_barren(self, collection: Any) -> bool:
        """Whether this is a large collection whose first items lead to no tensor."""
        base = collection_type(collection)
        if base.__len__(collection) <= _CHUNK:
            return False
        items = dict.values(collection) if base is dict else base.__iter__(collection)
        try:
            return self._classes_if_barren(list(islice(items, _SAMPLE))) is not None
        except RuntimeError:  # another thread has changed it
            return True

    def _classes_if_barren(self, items: list[Any]) -> list[Any] | None:
        """If plain data is all that `items` lead to, the classes of that data; else None.

        This goes a level at a time with no Python code for each object, which is several times
        faster than noting references, and most of a large heap is such data.
        """
        classes: dict[int, Any] = {}
        allowance = 64 * len(items)
        for _ in range(8):
            type_ids = list(map(id, map(type, items)))
            present = set(type_ids)
            for unknown in present - self.kinds.by_type.keys():
                self.kinds.learn(type(items[type_ids.index(unknown)]))
            kinds = {each: self.kinds.by_type[each] for each in present}
            if not {*kinds.values()} <= {_LEAF, _PLAIN, _COLLECTION, _CLASS}:
                return None
            if metaclasses := {each for each, kind in kinds.items() if kind is _CLASS}:
                found = list(compress(items, map(metaclasses.__contains__, type_ids)))
                classes.update(zip(map(id, found), found, strict=True))
            inner = {each for each, kind in kinds.items() if kind in (_PLAIN, _COLLECTION)}
            if not inner:
                return list(classes.values())
            if inner != present:
                items = list(compress(items, map(inner.__contains__, type_ids)))
            if not self._fences.isdisjoint(map(id, items)):
                items = [item for item in items if id(item) not in self._fences]
            items = gc.get_referents(*items)
            allowance -= len(items)
            if allowance < 0:
                break
        return None
