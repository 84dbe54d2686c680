"""Write variables so that they share what they shared, and yet each can fail alone.

A trial run finds each object's owners, which are the variables that lead to it. The objects with
the same owners form one part, and are pickled together. A part refers only to parts with more
owners. So there are no cycles between parts, and a part that fails costs only its owners.
"""

import functools
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from ...errors import GpumemError
from ...pytorch.transfers import Advance
from ...units import listed
from . import archive, arrays, losses, raw_data
from .losses import Loss
from .pickler import PersistentId, Pickler, Surroundings
from .raw_data import DataMembers
from .values import Place, has_identity

_OUR_REFERENCES = 2  # One is in our dict, and the other is the argument of `getrefcount`.


class _Owners:
    """The names of the variables that lead to an object. Objects with the same owners share this.

    It is a linked list, so that adding an owner takes constant time however many there are.
    """

    def __init__(self, earlier: "_Owners | None", newest: str) -> None:
        self._earlier = earlier
        self._newest = newest
        self.count: int = 1
        if earlier:
            self.count += earlier.count

    @functools.cached_property
    def names(self) -> frozenset[str]:
        names = []
        link: _Owners | None = self
        while link:
            names.append(link._newest)
            link = link._earlier
        return frozenset(names)


class _Sink:
    """Counts what is written to it, and passes that on to a file if there is one."""

    def __init__(self, advance: Advance, file: IO[bytes] | None = None) -> None:
        self._advance = advance
        self._file = file
        self.bytes = 0

    def write(self, chunk: Any) -> None:
        for piece in arrays.in_pieces(pickle.PickleBuffer(chunk).raw()):
            if self._file:
                raw_data.write_piece(self._file, piece)
            self.bytes += len(piece)
            self._advance(len(piece))


@dataclass
class _Part:
    number: int
    # The items are variables' values, and the objects that other parts refer to.
    items: list[Any] = field(default_factory=list)
    storages: set[int] = field(default_factory=set)


class _Slot(NamedTuple):
    part: int
    item: int


class _Findings(NamedTuple):
    """What a pickler has learnt about a value."""

    drops_a_graph: bool
    places: set[Place]


class Writer:
    """Call `try_variable` for each variable, and then `write` once."""

    def __init__(self, surroundings: Surroundings, advance: Advance) -> None:
        self._surroundings = surroundings
        self._advance = advance
        self._objects: dict[int, Any] = {}  # The objects stay alive, so that no id is used again.
        self._owners: dict[int, _Owners] = {}
        self._pickled_bytes = 0.0  # This is an estimate, since variables share objects.
        self._largest_pickle = 0
        self._data_sizes: dict[int, int] = {}
        self.values: dict[str, Any] = {}  # These variables have passed the trial.
        self.lost: dict[str, Loss] = {}
        self.with_graphs: list[str] = []
        self.places: set[Place] = set()  # The variables refer to the modules' objects at these.

    @property
    def estimated_bytes(self) -> int:
        return self.least_bytes + max(0, int(self._pickled_bytes) - self._largest_pickle)

    @property
    def least_bytes(self) -> int:
        return self._largest_pickle + sum(self._data_sizes.values())

    def has_reached(self, key: int) -> bool:
        """Whether a variable leads to the object with this id, or to the storage with this key."""
        return key in self._owners or key in self._data_sizes

    def try_variable(self, name: str, value: object) -> None:
        """Pickle the variable without writing it, and add it to `values` or to `lost`."""
        reached: dict[int, Any] = {}
        data_sizes: dict[int, int] = {}

        def on_object(member: Any) -> None:
            reached[id(member)] = member

        def on_data(source: Any) -> int:
            data_sizes[raw_data.key_of(source)] = raw_data.size_of(source)
            return 0

        sink = _Sink(self._advance)
        try:
            findings = _dump(value, sink, self._surroundings, on_object, on_data)
        except MemoryError:  # A lack of RAM is not this variable's fault.
            raise
        except Exception as error:
            self.lost[name] = losses.from_error(error, value)
            return
        _drop_temporaries(reached)
        self._add_to_the_estimate(reached, sink.bytes)
        self._add_owner(name, reached)
        self.values[name] = value
        self._data_sizes |= data_sizes
        self.places |= findings.places
        if findings.drops_a_graph:
            self.with_graphs.append(name)

    def write(
        self,
        file: zipfile.ZipFile,
        part_numbers: Iterator[int],
        members: DataMembers,
        advance: Advance,
    ) -> list[archive.Variable]:
        """Write the variables that have passed the trial, and return their index entries."""
        parts = _Parts(self._surroundings, self._owners, part_numbers, members)
        slots = {name: parts.slot_of_variable(name, value) for name, value in self.values.items()}
        parts.write(file, advance)
        members.write_new(file, advance)

        parts_by_name: dict[str, list[_Part]] = {name: [] for name in self.values}
        for owners, part in parts.by_owners.items():
            for name in owners.names:
                parts_by_name[name].append(part)
        return [_index_entry(name, slots[name], parts_by_name[name]) for name in parts_by_name]

    def _add_to_the_estimate(self, reached: dict[int, Any], pickle_size: int) -> None:
        """Count a pickle by the share of its objects that no earlier variable has reached."""
        share = 1.0
        if reached:
            share = sum(key not in self._owners for key in reached) / len(reached)
        self._pickled_bytes += pickle_size * share
        self._largest_pickle = max(self._largest_pickle, pickle_size)

    def _add_owner(self, name: str, reached: dict[int, Any]) -> None:
        self._objects |= reached
        extended: dict[_Owners | None, _Owners] = {}
        for key in reached:
            earlier = self._owners.get(key)
            if earlier not in extended:
                extended[earlier] = _Owners(earlier, name)
            self._owners[key] = extended[earlier]


class _Parts:
    """Gives a slot to each object that is referred to from outside its part, and writes them."""

    def __init__(
        self,
        surroundings: Surroundings,
        owners: dict[int, _Owners],
        numbers: Iterator[int],
        members: DataMembers,
    ) -> None:
        self._surroundings = surroundings
        self._owners = owners
        self._numbers = numbers
        self._members = members
        self._slots: dict[int, _Slot] = {}
        self._unwritten: dict[int, list[_Owners]] = {}  # The keys are numbers of owners.
        self.by_owners: dict[_Owners, _Part] = {}

    def slot_of_variable(self, name: str, value: object) -> _Slot:
        if has_identity(value) and id(value) in self._owners:
            return self._slot(value)
        return self._add_item(value, _Owners(None, name))

    def write(self, file: zipfile.ZipFile, advance: Advance) -> None:
        # Writing a part adds items to parts with more owners, so those with fewer go first.
        while self._unwritten:
            for owners in self._unwritten.pop(min(self._unwritten)):
                self._write_part(file, owners, advance)

    def _slot(self, value: object) -> _Slot:
        if id(value) not in self._slots:
            self._slots[id(value)] = self._add_item(value, self._owners[id(value)])
        return self._slots[id(value)]

    def _add_item(self, value: object, owners: _Owners) -> _Slot:
        if owners not in self.by_owners:
            self.by_owners[owners] = _Part(next(self._numbers))
            self._unwritten.setdefault(owners.count, []).append(owners)
        part = self.by_owners[owners]
        part.items.append(value)
        return _Slot(part.number, len(part.items) - 1)

    def _write_part(self, file: zipfile.ZipFile, owners: _Owners, advance: Advance) -> None:
        part = self.by_owners[owners]

        @functools.cache
        def includes_these_owners(others: _Owners) -> bool:
            return others.names > owners.names

        def on_object(value: Any) -> PersistentId | None:
            its_owners = self._owners.get(id(value), owners)
            if its_owners is not owners and includes_these_owners(its_owners):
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
) -> _Findings:
    """Pickle the value. The pickler, whose memo refers to every object, ends with this call."""
    pickler = Pickler(sink, surroundings, on_object, on_data)
    pickler.dump(value)
    return _Findings(pickler.drops_a_graph, pickler.places)


def _drop_temporaries(reached: dict[int, Any]) -> None:
    """Let go of what was made only to be pickled, such as a copy of an object's state."""
    for key in list(reached):
        if sys.getrefcount(reached[key]) <= _OUR_REFERENCES:
            del reached[key]


def _index_entry(name: str, slot: _Slot, parts: list[_Part]) -> archive.Variable:
    part_numbers = []
    storages: set[int] = set()
    for part in parts:
        part_numbers.append(part.number)
        storages |= part.storages
    return archive.Variable(name, slot.part, slot.item, tuple(part_numbers), tuple(storages))
