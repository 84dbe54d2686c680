"""Follow references from roots, and note who refers to whom."""

import gc
import sys
import time
from collections.abc import Container, Iterable
from itertools import compress
from operator import not_
from types import TracebackType
from typing import Any

from ..probes.objects import class_name, home_of
from .barren import CHUNK, classes_if_barren, starts_barren
from .insides import Insides
from .kinds import Kind
from .lots import Lots
from .notes import NOBODY, Notes
from .roots import Root, Source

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
        self, notes: Notes, blocks: Container[int] | None, lots: Lots | None, deadline: float
    ) -> None:
        self.notes = notes
        self._kinds, self._fences = notes.kinds, notes.fences
        self._insides, self._lots = Insides(notes, blocks), lots
        self._deadline = deadline
        self._tensors: list[int] = []  # waiting to be looked into together
        self._batches: dict[int, list[Any]] = {}
        self._postponed: list[list[Task]] = []
        self._classes: dict[int, type | None] = {}  # of libraries; None once walked
        self._fences.update([id(self), id(vars(self)), id(self._classes)])

    def close(self) -> None:
        """Let go of everything now: a sweep takes in our own objects too, which makes cycles."""
        for held in (*self._batches.values(), self._postponed):
            held.clear()
        self._classes.clear()
        self.notes.clear()
        if self._lots:
            self._lots.clear()

    @property
    def has_time_for_the_heap(self) -> bool:
        """A pass over the collector's objects cannot be cut short, so reckon its cost first."""
        return self._deadline - time.monotonic() > sys.getallocatedblocks() * _SECONDS_PER_BLOCK

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def start(self, root: Root, referents: list[Any], patience: int | None = None) -> None:
        """Walk from a root. Postpone the rest after `patience` objects without a find."""
        self.notes.roots[id(root)] = root
        self._fences.add(id(root))
        self._drain([self._batch(id(root), referents)], patience)

    def resume(self, patience: int | None = None) -> None:
        stacks, self._postponed = self._postponed, []
        for stack in stacks:
            self._drain(stack, patience)

    def resume_at(self, keys: Container[int]) -> None:
        """Finish with those of these objects that were postponed."""
        due: list[Task] = []
        for stack in self._postponed:
            is_due = [(task if isinstance(task, int) else task[0]) in keys for task in stack]
            due += compress(stack, is_due)
            stack[:] = compress(stack, map(not_, is_due))
        self._drain(due, None)

    def visit_library_classes(self, only: Container[int] | None = None) -> None:
        while waiting := [
            cls
            for key, cls in self._classes.items()
            if cls is not None and (only is None or key in only)
        ]:
            for cls in waiting:
                self._classes[id(cls)] = None
                module, name = home_of(cls), class_name(cls)
                code = f"__import__('sys').modules[{module!r}].{name}"
                root = Root(Source.LIBRARY, f"{module}.{name}", code, module=module, subject=cls)
                self.start(root, gc.get_referents(cls))

    def sweep(self, found: list[Any], patience: int | None = None) -> None:
        """Take in objects that no root has led to: garbage, or what only C code refers to."""
        known = self._fences.union(self.notes.objects)
        fresh = list(compress(found, map(not_, map(known.__contains__, map(id, found)))))
        found.clear()
        self.notes.has_swept = True
        self._drain([self._batch(NOBODY, fresh)], patience)
        fresh.clear()  # what is left of it would add to the reference counts

    def take_in(self, few: list[Any]) -> None:
        """Like `sweep`, for objects that are known to matter even if they look like plain data."""
        stack: list[Task] = []
        self._take(NOBODY, few, stack)
        few.clear()
        self.notes.has_swept = True
        self._look_into_tensors(stack)
        self._drain(stack, None)

    def _batch(self, parent: int, referents: list[Any]) -> Task:
        self._fences.add(id(referents))
        self._batches[id(referents)] = referents
        return parent, referents

    def _drain(self, stack: list[Task], patience: int | None) -> None:
        heavy: list[Task] | None = None if patience is None else []
        idle = 0
        while stack and (patience is None or idle < patience):
            self.check_time()
            found = len(self.notes.block_of)
            self._take_steps(stack, heavy)
            self._look_into_tensors(stack)
            idle = idle + _STRIDE if len(self.notes.block_of) == found else 0
        if stack or heavy:
            self._postponed.append([*(heavy or ()), *stack])

    def _look_into_tensors(self, stack: list[Task]) -> None:
        while self._tensors:
            keys, self._tensors = self._tensors, []
            for parent, children in self._insides.of_tensors(keys):
                self._take(parent, children, stack)

    def _take_steps(self, stack: list[Task], heavy: list[Task] | None) -> None:
        """A short stretch of the walk. Large collections of plain data are put aside in `heavy`."""
        objects, by_type = self.notes.objects, self._kinds.by_type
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
                and starts_barren(value, self._kinds, self._fences)
            ):
                heavy.append(task)
                continue
            referents = gc.get_referents(value)
            if type(value) is TracebackType:
                # Garbage from printing a traceback refers to its frames, and little else does.
                self.notes.uncounted.add(id(value.tb_frame))
            elif kind is not _PLAIN and kind is not _COLLECTION:
                for parent, children in self._insides.of_other(task, kind):
                    if parent == task:
                        referents += children
                    else:
                        self._take(parent, children, stack)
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
        if len(chunk) == CHUNK:
            if (classes := classes_if_barren(chunk, self._kinds, self._fences)) is not None:
                chunk = self._skim(classes) if parent != NOBODY else []
            elif self._lots and parent != NOBODY:
                chunk = self._lots.thinned(chunk)
        self._take(parent, chunk, stack)

    def _skim(self, classes: list[Any]) -> list[Any]:
        """Each class once. Its other references are counted, and not noted one by one."""
        keys = list(map(id, classes))
        distinct = dict(zip(keys, classes, strict=True))
        self.notes.skimmed.update(keys)
        self.notes.skimmed.subtract(distinct.keys())
        return list(distinct.values())

    def _take(self, parent: int, referents: Iterable[Any], stack: list[Task]) -> None:
        """Note a Python reference from `parent` to each of `referents`."""
        notes, by_type, fences = self.notes, self._kinds.by_type, self._fences
        first = notes.parent
        for child in referents:
            kind = by_type.get(id(type(child))) or self._kinds.learn(type(child))
            if kind is _LEAF or (key := id(child)) in fences:
                continue
            if key in first:
                if parent != NOBODY:
                    notes.more_parents.setdefault(key, []).append(parent)
            elif kind is _CLASS and home_of(child):
                fences.add(key)
                self._classes[key] = child
            else:
                first[key] = parent
                notes.objects[key] = child
                (self._tensors if kind is _TENSOR else stack).append(key)
