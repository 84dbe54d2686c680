"""Read variables one at a time, and only the parts and storages that each one needs."""

import contextlib
import importlib
import pickle
import sys
import zipfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from ..errors import GpumemError, first_line
from ..holders.roots import RootProvider
from ..interpreter.objects import is_a
from ..pytorch import moved, tensors, transfers
from ..pytorch.transfers import Advance
from . import archive, data, gpu_numbers, rebuild
from .archive import Variable


class Unloadable(GpumemError):
    """A part cannot be read."""

    needs_a_global = False  # Then it may load once the other variables are there.


class Earlier:
    """What this process has restored from one file. It keeps no object alive."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.items: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
        self.storages: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Reader:
    """A part is read once, so the variables share what they shared."""

    def __init__(
        self,
        file: zipfile.ZipFile,
        records: list[archive.Storage],
        roots: RootProvider,
        advance: Advance,
    ) -> None:
        self._file, self._records, self._roots, self._advance = file, records, roots, advance
        self._functions = dict(rebuild.BY_NAME)
        self._known: dict[tuple[int, int], Any] = {}  # the items that an earlier restore has read
        self._failures: dict[int, Unloadable] = {}
        self._buffers: dict[int, Any] = {}
        self.parts: dict[int, list[Any]] = {}
        self.used_parts: set[int] = set()  # those from which an object that can change was taken
        self.storages: dict[int, Any] = {}
        self.on_cards: dict[int, Any] = {}  # the empty storages that have been got there
        self._new_numbers: dict[int, int] = {}  # of the GPUs that this process numbers otherwise

    def renumber(self, new_numbers: dict[int, int]) -> None:
        self._new_numbers = new_numbers
        self._records = gpu_numbers.renumbered(self._records, new_numbers)

    def go_on_from(self, earlier: Earlier, variables: list[Variable]) -> None:
        """What is read now will share the objects of these, which exist."""
        parts = {number for variable in variables for number in variable.parts}
        storages = {number for variable in variables for number in variable.storages}
        self._known = {place: item for place, item in earlier.items.items() if place[0] in parts}
        self.storages = {n: storage for n, storage in earlier.storages.items() if n in storages}

    def note_in(self, earlier: Earlier) -> None:
        earlier.storages.update(self.storages)
        for part, items in self.parts.items():
            for number, item in enumerate(items):
                with contextlib.suppress(TypeError):  # A list or a dict can have no weak reference.
                    earlier.items[part, number] = self._known.get((part, number), item)

    def read_all(
        self,
        variables: Sequence[Variable],
        bind: Callable[[Variable, Any], None],
        before: Callable[[Variable], None] = lambda variable: None,
    ) -> dict[str, str]:
        """Returns the reason for each failure. `bind` gets each value as soon as it is read,
        since the code that loads the next one may use it as a global."""
        imports_first = sorted(variables, key=lambda variable: not variable.imported)
        failures = dict(self._read_each(imports_first, bind, before))
        early = [variable for variable, failure in failures.items() if failure.needs_a_global]
        self._failures.clear()
        for variable in early:
            del failures[variable]
        failures.update(self._read_each(early, bind, before))
        return {variable.name: str(failure) for variable, failure in failures.items()}

    def process_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._load_or_say_why(archive.PROCESS_STATE)
        return state

    def let_go(self) -> None:
        """The unpicklers' callbacks put this reader in cycles, which outlast their work."""
        for table in (self._known, self._buffers, self.parts, self.storages, self.on_cards):
            table.clear()

    def _read_each(
        self,
        variables: list[Variable],
        bind: Callable[[Variable, Any], None],
        before: Callable[[Variable], None],
    ) -> Iterator[tuple[Variable, Unloadable]]:
        for variable in variables:
            before(variable)
            try:
                bind(variable, self._item(variable.part, variable.item))
            except Unloadable as failure:
                yield variable, _without_frames(failure)

    def _item(self, part: int, number: int) -> Any:
        if (part, number) in self._known:
            return self._known[part, number]
        if part in self._failures:
            raise _without_frames(self._failures[part])
        if part not in self.parts:
            try:
                self.parts[part] = self._load_or_say_why(archive.part_name(part))
            except Unloadable as failure:
                self._failures[part] = _without_frames(failure)
                raise
        item = self.parts[part][number]
        if _can_change(item):
            self.used_parts.add(part)
        return item

    def _load_or_say_why(self, name: str) -> Any:
        try:
            return self._load(name)
        except Unloadable:
            raise
        except GpumemError as error:
            failure = Unloadable(str(error))
        except (Exception, SystemExit) as error:
            failure = Unloadable(f"{type(error).__name__}: {first_line(error)[:200]}")
            failure.needs_a_global = isinstance(error, NameError)
        raise failure

    def _load(self, name: str) -> Any:
        self._from_member(name, self._check)  # A damaged pickle could do anything.
        with self._file.open(name) as member:
            found = _Unpickler(member, self._find).load()
        if utilities := sys.modules.get("torch._utils"):  # It keeps each sparse tensor until then.
            utilities._validate_loaded_sparse_tensors()
        return found

    def _check(self, member: Any) -> None:
        while piece := member.read(transfers.PIECE):
            self._advance(len(piece))

    def _from_member(self, name: str, read: Callable[[Any], None]) -> None:
        try:
            with self._file.open(name) as member:
                read(member)
        except archive.DAMAGE as error:
            raise GpumemError(f"the file is damaged ({first_line(error)})") from None

    def _find(self, kind: str, *where: Any) -> Any:
        finders: dict[str, Callable[..., Any]] = {
            "item": self._item,
            "storage": lambda number: _made_once(self.storages, number, self._read_storage),
            "buffer": lambda number: _made_once(self._buffers, number, self._read_buffer),
            "gpu": self._device,
            "function": self._functions.__getitem__,
            "import": rebuild.imported,
            "globals": lambda module: vars(importlib.import_module(module)),
            "namespace": lambda: self._roots.namespace,
            "machinery": lambda label: self._roots.machinery()[label],
        }
        return finders[kind](*where)

    def _device(self, card: int) -> Any:
        return importlib.import_module("torch").device("cuda", self._new_numbers.get(card, card))

    def _read_storage(self, number: int) -> Any:
        importlib.import_module("torch")
        record, storage = self._records[number], self.on_cards.get(number)
        if storage is None:
            storage = transfers.new_storage(record.bytes, None)
        with tensors.undisturbed():
            name = archive.storage_name(number)
            self._from_member(name, lambda member: transfers.read(member, storage, self._advance))
        home = record.offloaded_from if record.card is None else record.card
        if home is not None and not storage.is_cuda:
            moved.add(storage, moved.Moved(home, record.bytes))
        return storage

    def _read_buffer(self, number: int) -> Any:
        buffer = bytearray(self._records[number].bytes)

        def fill(member: Any) -> None:
            for piece in data.slices(memoryview(buffer)):
                if member.readinto(piece) != len(piece):
                    raise EOFError("the file ends too soon")
                self._advance(len(piece))

        self._from_member(archive.storage_name(number), fill)
        return buffer


def _made_once(made: dict[int, Any], number: int, make: Callable[[int], Any]) -> Any:
    if number not in made:
        made[number] = make(number)
    return made[number]


def _without_frames(failure: Unloadable) -> Unloadable:
    """Its traceback would keep all that was half loaded."""
    copy = Unloadable(*failure.args)
    copy.needs_a_global = failure.needs_a_global
    return copy


def _can_change(item: object) -> bool:
    has_attributes = bool(type(item).__dictoffset__) and not is_a(item, type, FunctionType)
    return has_attributes or not is_a(item, Hashable)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, find: Callable[..., Any]) -> None:
        super().__init__(file)
        self._find = find

    def persistent_load(self, persistent_id: Any) -> Any:
        return self._find(*persistent_id)
