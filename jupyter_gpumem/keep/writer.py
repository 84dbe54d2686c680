"""Write variables so that they share what they shared, and yet each can fail alone.

A trial run finds which variables lead to each object. The objects that the same variables lead to
are one part, pickled together. A part refers only to parts that more variables lead to, so there
are no cycles between parts, and a part that fails costs only the variables that need it.
"""

import functools
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from ..errors import GpumemError
from ..pytorch.transfers import Advance
from ..units import listed
from . import archive, data, losses
from .data import DataMembers
from .losses import Loss
from .module_places import Place
from .owners import Owners
from .pickler import PersistentId, Pickler, Surroundings, bounded_recursion
from .reducers import has_identity

_ONLY_OURS = 2  # references: that of our dict, and the argument of `getrefcount`


class _Sink:
    """Counts what is written to it, and passes it on to a file if there is one."""

    def __init__(self, advance: Advance, file: IO[bytes] | None = None) -> None:
        self._advance, self._file = advance, file
        self.bytes = 0

    def write(self, chunk: Any) -> None:
        for piece in data.slices(pickle.PickleBuffer(chunk).raw()):
            if self._file:
                self._file.write(data.still_copy(piece))
            self.bytes += len(piece)
            self._advance(len(piece))


@dataclass
class _Part:
    number: int
    items: list[Any] = field(default_factory=list)  # the variables, and what other parts refer to
    storages: set[int] = field(default_factory=set)


class Writer:
    """Call `try_variable` for each, and then `write` once."""

    def __init__(self, surroundings: Surroundings, advance: Advance) -> None:
        self._surroundings, self._advance = surroundings, advance
        self._objects: dict[int, Any] = {}  # They are kept alive, so that no id is used again.
        self._owners: dict[int, Owners] = {}
        self._pickled_bytes = 0.0  # This is an estimate, since variables share objects.
        self._largest_pickle = 0
        self._data_sizes: dict[int, int] = {}
        self.values: dict[str, Any] = {}  # of the variables that have passed
        self.lost: dict[str, Loss] = {}
        self.with_graphs: list[str] = []
        self.places: set[Place] = set()  # of the modules' objects that the variables refer to

    @property
    def bytes(self) -> int:
        """About how large the file will be."""
        return self.least_bytes + max(0, int(self._pickled_bytes) - self._largest_pickle)

    @property
    def least_bytes(self) -> int:
        return self._largest_pickle + sum(self._data_sizes.values())

    def has_reached(self, key: int) -> bool:
        """`key` is an object's id, or a storage's key."""
        return key in self._owners or key in self._data_sizes

    def try_variable(self, name: str, value: object) -> None:
        reached: dict[int, Any] = {}
        data_sizes: dict[int, int] = {}

        def on_object(found: Any) -> None:
            reached[id(found)] = found

        def on_data(source: Any) -> int:
            data_sizes[data.key_of(source)] = data.size_of(source)
            return 0

        sink = _Sink(self._advance)
        try:
            drops_a_graph, places = _dump(value, sink, self._surroundings, on_object, on_data)
        except MemoryError:  # That is no fault of this variable's.
            raise
        except Exception as error:
            self.lost[name] = losses.from_error(error, value)
            return
        self._note_owner(name, reached, sink.bytes)
        self.values[name] = value
        self._data_sizes |= data_sizes
        self.places |= places
        if drops_a_graph:
            self.with_graphs.append(name)

    def _note_owner(self, name: str, reached: dict[int, Any], size: int) -> None:
        # What was made only to be pickled, such as a copy of an object's state, can go now.
        for key in list(reached):
            if sys.getrefcount(reached[key]) <= _ONLY_OURS:
                del reached[key]
        new = sum(key not in self._owners for key in reached)
        self._pickled_bytes += size * new / len(reached) if reached else size
        self._largest_pickle = max(self._largest_pickle, size)
        self._objects |= reached
        joined = functools.cache(lambda earlier: Owners(earlier, name))
        for key in reached:
            self._owners[key] = joined(self._owners.get(key))

    def write(
        self, file: zipfile.ZipFile, numbers: Iterator[int], members: DataMembers, advance: Advance
    ) -> list[archive.Variable]:
        """`numbers` gives the numbers of the parts."""
        parts = _Parts(self._surroundings, self._owners, numbers, members)
        slots = {name: parts.slot_of_variable(name, value) for name, value in self.values.items()}
        parts.write(file, advance)
        members.write_new(file, advance)
        needed: dict[str, list[_Part]] = {name: [] for name in self.values}
        for owners, part in parts.by_owners.items():
            for name in owners.names:
                needed[name].append(part)
        variables = []
        for name, its_parts in needed.items():
            part_numbers = tuple(part.number for part in its_parts)
            storages = set().union(*(part.storages for part in its_parts))
            variables.append(archive.Variable(name, *slots[name], part_numbers, tuple(storages)))
        return variables


class _Parts:
    """Gives each object that is referred to from outside its part a slot in that part."""

    def __init__(
        self,
        surroundings: Surroundings,
        owners: dict[int, Owners],
        numbers: Iterator[int],
        members: DataMembers,
    ) -> None:
        self._surroundings, self._owners = surroundings, owners
        self._numbers, self._members = numbers, members
        self._slots: dict[int, tuple[int, int]] = {}
        self._unwritten: dict[int, list[Owners]] = {}  # by how many owners they have
        self.by_owners: dict[Owners, _Part] = {}

    def slot_of_variable(self, name: str, value: object) -> tuple[int, int]:
        if has_identity(value) and id(value) in self._owners:
            return self._slot(value)
        return self._add_item(value, Owners(None, name))

    def write(self, file: zipfile.ZipFile, advance: Advance) -> None:
        while self._unwritten:  # A part adds items only to those with more owners.
            for owners in self._unwritten.pop(min(self._unwritten)):
                self._write_part(file, owners, advance)

    def _slot(self, value: object) -> tuple[int, int]:
        if id(value) not in self._slots:
            self._slots[id(value)] = self._add_item(value, self._owners[id(value)])
        return self._slots[id(value)]

    def _add_item(self, value: object, owners: Owners) -> tuple[int, int]:
        if owners not in self.by_owners:
            self.by_owners[owners] = _Part(next(self._numbers))
            self._unwritten.setdefault(owners.count, []).append(owners)
        part = self.by_owners[owners]
        part.items.append(value)
        return part.number, len(part.items) - 1

    def _write_part(self, file: zipfile.ZipFile, owners: Owners, advance: Advance) -> None:
        part = self.by_owners[owners]
        is_wider = functools.cache(lambda theirs: theirs.names > owners.names)

        def on_object(value: Any) -> PersistentId | None:
            theirs = self._owners.get(id(value), owners)
            if theirs is not owners and is_wider(theirs):
                return "item", *self._slot(value)
            return None

        def on_data(source: Any) -> int:
            number = self._members.add(source)
            part.storages.add(number)
            return number

        with file.open(archive.part_name(part.number), "w", force_zip64=True) as member:
            try:
                _dump(part.items, _Sink(advance, member), self._surroundings, on_object, on_data)
            except (OSError, MemoryError):
                raise
            except Exception as error:
                names = listed([f"`{name}`" for name in sorted(owners.names)])
                reason = losses.from_error(error, None).reason
                raise GpumemError(f"{names} changed while being written: {reason}") from None


def _dump(
    value: object,
    sink: _Sink,
    surroundings: Surroundings,
    on_object: Callable[[Any], PersistentId | None],
    on_data: Callable[[Any], int],
) -> tuple[bool, set[Place]]:
    """Returns whether a graph was dropped, and the modules' objects that were referred to. The
    pickler's memo ends with this call."""
    pickler = Pickler(sink, surroundings, on_object, on_data)
    with bounded_recursion():
        pickler.dump(value)
    return pickler.drops_a_graph, pickler.places
