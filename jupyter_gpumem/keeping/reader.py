"""Read variables one at a time, and only the parts and storages that each one needs."""

import contextlib
import importlib
import pickle
import sys
import zipfile
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from ..errors import GpumemError, first_line
from ..heap.roots import RootProvider
from ..interpreter.objects import is_a
from ..pytorch import moved, tensors, transfers
from ..pytorch.transfers import Advance
from . import archive, rebuild


class Earlier:
    """What this process has restored from one file. It keeps no object alive."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}  # the id of each variable's
        self.items: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
        self.storages: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Reader:
    """A part is read once, so the variables share what they shared."""

    def __init__(
        self, file: zipfile.ZipFile, index: archive.Index, roots: RootProvider, advance: Advance
    ) -> None:
        self._file, self._index, self._roots, self._advance = file, index, roots, advance
        self._known: dict[tuple[int, int], Any] = {}  # the items that an earlier restore has read
        self._failures: dict[int, str] = {}
        self.parts: dict[int, list[Any]] = {}
        self.used_parts: set[int] = set()  # those from which an object that can change was taken
        self.storages: dict[int, Any] = {}
        self.on_cards: dict[int, Any] = {}  # the empty storages that have been got there

    def go_on_from(self, earlier: Earlier, variables: list[archive.Variable]) -> None:
        """What is read now will share the objects of these, which exist."""
        parts = {number for each in variables for number in each.parts}
        storages = {number for each in variables for number in each.storages}
        self._known = {place: item for place, item in earlier.items.items() if place[0] in parts}
        self._known |= {(v.part, v.item): self._roots.namespace[v.name] for v in variables}
        self.storages = {n: each for n, each in earlier.storages.items() if n in storages}

    def note_in(self, earlier: Earlier) -> None:
        earlier.storages.update(self.storages)
        for part, items in self.parts.items():
            for number, item in enumerate(items):
                with contextlib.suppress(TypeError):  # a list or a dict can have no weak reference
                    earlier.items[part, number] = self._known.get((part, number), item)

    def item(self, part: int, number: int) -> Any:
        """Raises GpumemError with the reason why it cannot be read."""
        if (part, number) in self._known:
            return self._known[part, number]
        if part not in self.parts and part not in self._failures:
            try:
                self.parts[part] = self._load_or_say_why(archive.part_name(part))
            except GpumemError as error:
                self._failures[part] = str(error)
        if part in self._failures:
            raise GpumemError(self._failures[part])
        item = self.parts[part][number]
        if _can_change(item):
            self.used_parts.add(part)
        return item

    def forget_failures(self) -> None:
        self._failures.clear()

    def process_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._load_or_say_why(archive.PROCESS_STATE)
        return state

    def _load_or_say_why(self, name: str) -> Any:
        try:
            return self._load(name)
        except GpumemError:
            raise
        except (Exception, SystemExit) as error:
            raise GpumemError(f"{type(error).__name__}: {first_line(error)[:200]}") from None

    def _load(self, name: str) -> Any:
        self._from_member(name, self._check)  # a damaged pickle could do anything
        with self._file.open(name) as member:
            found = _Unpickler(member, self._find).load()
        if utilities := sys.modules.get("torch._utils"):  # it keeps each sparse tensor until then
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
            "item": self.item,
            "storage": self._storage,
            "function": rebuild.BY_NAME.__getitem__,
            "import": rebuild.imported,
            "globals": lambda module: vars(importlib.import_module(module)),
            "namespace": lambda: self._roots.namespace,
            "machinery": lambda label: self._roots.machinery()[label],
        }
        return finders[kind](*where)

    def _storage(self, number: int) -> Any:
        if number in self.storages:
            return self.storages[number]
        importlib.import_module("torch")
        record, storage = self._index.storages[number], self.on_cards.get(number)
        if storage is None:
            storage = transfers.new_storage(record.bytes, None)
        with tensors.undisturbed():
            name = archive.storage_name(number)
            self._from_member(name, lambda member: transfers.read(member, storage, self._advance))
        home = record.offloaded_from if record.card is None else record.card
        if home is not None and not storage.is_cuda:
            moved.add(storage, moved.Moved(home, record.bytes, "offload"))
        self.storages[number] = storage
        return storage


def _can_change(item: object) -> bool:
    has_attributes = bool(type(item).__dictoffset__) and not is_a(item, type, FunctionType)
    return has_attributes or not is_a(item, Hashable)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, find: Callable[..., Any]) -> None:
        super().__init__(file)
        self._find = find

    def persistent_load(self, persistent_id: Any) -> Any:
        return self._find(*persistent_id)
