"""Write variables so that they share what they shared, and yet each can fail alone.

A trial run finds which variables lead to each object. The objects that the same variables lead to
are one part, pickled together. A part refers only to parts that more variables lead to, so there
are no cycles between parts, and a part that fails costs only the variables that need it.
"""

import sys
import zipfile
from collections.abc import Callable
from typing import IO, Any

from ..errors import GpumemError, first_line
from ..pytorch import moved, tensors, transfers
from ..pytorch.transfers import Advance
from ..system.spill_file import Extent
from ..units import listed
from . import archive
from .pickler import PersistentId, Pickler, Surroundings, has_identity

Owners = int  # a set of variables, with one bit for each

_ONLY_OURS = 2  # references: that of our dict, and the argument of `getrefcount`


class _Sink:
    """Counts what is written to it, and passes it on to a file if there is one."""

    def __init__(self, advance: Advance, file: IO[bytes] | None = None) -> None:
        self._advance, self._file = advance, file
        self.bytes = 0

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.bytes += len(view)
        for start in range(0, len(view), transfers.PIECE):
            piece = view[start : start + transfers.PIECE]
            if self._file:
                self._file.write(piece)
            self._advance(len(piece))


class Writer:
    """Call `try_variable` for each, and then `write` once."""

    def __init__(self, surroundings: Surroundings, why_unreadable: str | None) -> None:
        """`why_unreadable` is given if nothing on the cards can be read."""
        self._surroundings, self._why_unreadable = surroundings, why_unreadable
        self._values: dict[str, Any] = {}  # in the order of their bits
        self._objects: dict[int, Any] = {}  # kept alive, so that no id is reused
        self._owners: dict[int, Owners] = {}
        self._pickled_bytes = 0.0  # an estimate, since variables share objects
        self._largest_pickle = 0
        self._storages: dict[int, Any] = {}  # by handle: those of the variables that passed
        self._items: dict[Owners, list[Any]] = {}  # of each part: what others refer to
        self._places: dict[int, tuple[int, int]] = {}  # of those: their parts' and own numbers
        self._part_numbers: dict[Owners, int] = {}
        self.lost: dict[str, str] = {}
        self.with_graphs: list[str] = []

    @property
    def names(self) -> list[str]:
        return list(self._values)

    @property
    def bytes(self) -> int:
        """About how large the file will be."""
        return self.least_bytes + max(0, int(self._pickled_bytes) - self._largest_pickle)

    @property
    def least_bytes(self) -> int:
        return self._largest_pickle + sum(each.nbytes() for each in self._storages.values())

    def try_variable(self, name: str, value: object, advance: Advance) -> None:
        reached: dict[int, Any] = {}
        storages: dict[int, Any] = {}

        def on_object(each: Any) -> None:
            reached[id(each)] = each

        def on_storage(storage: Any) -> PersistentId:
            if self._why_unreadable and storage.is_cuda and not moved.entry_of(storage):
                raise GpumemError(self._why_unreadable)
            storages[storage._cdata] = storage
            return ("storage",)

        sink = _Sink(advance)
        try:
            drops_a_graph = self._dump(value, sink, on_object, on_storage)
        except MemoryError:  # no fault of this variable's
            raise
        except Exception as error:
            self.lost[name] = _reason(error)
            return
        self._note_owner(1 << len(self._values), reached, sink.bytes)
        self._values[name] = value
        self._storages |= storages
        if drops_a_graph:
            self.with_graphs.append(name)

    def _dump(
        self,
        value: object,
        sink: _Sink,
        on_object: Callable[..., Any],
        on_storage: Callable[..., Any],
    ) -> bool:
        """True if a graph was dropped. The pickler's memo ends with this call."""
        pickler = Pickler(sink, self._surroundings, on_object, on_storage)
        pickler.dump(value)
        return pickler.drops_a_graph

    def _note_owner(self, bit: Owners, reached: dict[int, Any], size: int) -> None:
        # What was made only to be pickled, such as a copy of an object's state, can go now.
        for key in list(reached):
            if sys.getrefcount(reached[key]) <= _ONLY_OURS:
                del reached[key]
        new = len(reached.keys() - self._owners.keys())
        self._pickled_bytes += size * new / len(reached) if reached else size
        self._largest_pickle = max(self._largest_pickle, size)
        self._objects |= reached
        for key in reached:
            self._owners[key] = self._owners.get(key, 0) | bit

    def write(
        self, file: zipfile.ZipFile, origins: dict[str, tuple[str, ...]], advance: Advance
    ) -> tuple[list[archive.Variable], list[archive.Storage]]:
        bits = {name: 1 << number for number, name in enumerate(self._values)}
        places = {name: self._place(value, bits[name]) for name, value in self._values.items()}
        storages = _Storages()
        while self._items:  # a part adds items only to those with more owners, which come later
            fewest = min(map(int.bit_count, self._items))
            for owners in [each for each in self._items if each.bit_count() == fewest]:
                self._write_part(file, owners, storages, advance)
        variables = []
        for name, bit in bits.items():
            parts = tuple(number for owners, number in self._part_numbers.items() if owners & bit)
            needs = parts, storages.of(bit)
            variables.append(archive.Variable(name, *places[name], *needs, origins.get(name, ())))
        return variables, storages.write(file, advance)

    def _place(self, value: object, otherwise: Owners) -> tuple[int, int]:
        """Make it an item of its part."""
        if has_identity(value) and id(value) in self._places:
            return self._places[id(value)]
        owners = self._owners.get(id(value), otherwise)
        items = self._items.setdefault(owners, [])
        place = self._part_numbers.setdefault(owners, len(self._part_numbers)), len(items)
        items.append(value)
        if id(value) in self._owners:
            self._places[id(value)] = place
        return place

    def _write_part(
        self, file: zipfile.ZipFile, owners: Owners, storages: "_Storages", advance: Advance
    ) -> None:
        def on_object(value: Any) -> PersistentId | None:
            theirs = self._owners.get(id(value), owners)
            is_elsewhere = theirs != owners and theirs & owners == owners
            return ("item", *self._place(value, theirs)) if is_elsewhere else None

        items, name = self._items.pop(owners), archive.part_name(self._part_numbers[owners])
        with file.open(name, "w", force_zip64=True) as member:
            sink = _Sink(advance, member)
            try:
                self._dump(items, sink, on_object, lambda each: storages.add(each, owners))
            except (OSError, MemoryError):
                raise
            except Exception as error:  # the user has been told that it would be kept
                names = [f"`{each}`" for bit, each in enumerate(self._values) if owners >> bit & 1]
                reason = f"{listed(names)} changed while being written ({_reason(error)})"
                raise GpumemError(reason) from None


class _Storages:
    """Those that the parts refer to. Their data is written last, one at a time."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # by handle
        self._storages: list[Any] = []
        self._owners: list[Owners] = []

    def add(self, storage: Any, owners: Owners) -> PersistentId:
        number = self._numbers.setdefault(storage._cdata, len(self._storages))
        if number == len(self._storages):
            self._storages.append(storage)
            self._owners.append(0)
        self._owners[number] |= owners
        return "storage", number

    def of(self, variable: Owners) -> tuple[int, ...]:
        return tuple(number for number, owners in enumerate(self._owners) if owners & variable)

    def write(self, file: zipfile.ZipFile, advance: Advance) -> list[archive.Storage]:
        records = []
        for number, storage in enumerate(self._storages):
            entry = moved.entry_of(storage)
            with file.open(archive.storage_name(number), "w", force_zip64=True) as member:
                _write_data(storage, entry.copy if entry else None, member, advance)
            records.append(_record(storage, entry))
        return records


def _record(storage: Any, entry: moved.Moved | None) -> archive.Storage:
    if entry is None:
        return archive.Storage(storage.nbytes(), storage.device.index)
    if entry.is_parked:
        return archive.Storage(storage.nbytes(), entry.card, was_parked=True)
    return archive.Storage(storage.nbytes(), offloaded_from=entry.card)


def _write_data(storage: Any, parked: Any, member: IO[bytes], advance: Advance) -> None:
    if not isinstance(parked, Extent):
        with tensors.undisturbed():
            transfers.write(storage if parked is None else parked, member, advance)
        return
    source = parked.open()
    for start in range(0, storage.nbytes(), transfers.PIECE):
        advance(member.write(source.read(min(transfers.PIECE, storage.nbytes() - start))))


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return "it is nested too deeply to be pickled"
    return first_line(error)[:200].rstrip(".!")
