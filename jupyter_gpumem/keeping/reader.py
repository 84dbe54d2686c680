"""Read variables one at a time, and only the parts and storages that each one needs."""

import importlib
import pickle
import sys
import zipfile
from collections.abc import Callable
from typing import Any

from ..errors import GpumemError, first_line
from ..heap.roots import RootProvider
from ..pytorch import moved, tensors, transfers
from ..pytorch.transfers import Advance
from . import archive, rebuild


class Reader:
    """A part is read once, so the variables share what they shared."""

    def __init__(
        self, file: zipfile.ZipFile, index: archive.Index, roots: RootProvider, advance: Advance
    ) -> None:
        self._file, self._index, self._roots, self._advance = file, index, roots, advance
        self._parts: dict[int, list[Any]] = {}
        self._failures: dict[int, str] = {}
        self._storages: dict[int, Any] = {}
        self.on_cards: dict[int, Any] = {}  # the empty storages that have been got there
        self.known: dict[tuple[int, int], Any] = {}  # the items that an earlier restore has read

    def item(self, part: int, number: int) -> Any:
        """Raises GpumemError with the reason why it cannot be read."""
        if (part, number) in self.known:
            return self.known[part, number]
        if part not in self._parts and part not in self._failures:
            try:
                self._parts[part] = self._load(archive.part_name(part))
            except GpumemError as error:
                self._failures[part] = str(error)
            except (Exception, SystemExit) as error:
                self._failures[part] = f"{type(error).__name__}: {first_line(error)[:200]}"
        if part in self._failures:
            raise GpumemError(self._failures[part])
        return self._parts[part][number]

    def process_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._load(archive.PROCESS_STATE)
        return state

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
        if number in self._storages:
            return self._storages[number]
        importlib.import_module("torch")
        record = self._index.storages[number]
        if record.card is None:
            storage = transfers.new_storage(record.bytes, None)
        else:
            storage = self.on_cards[number]
        with tensors.undisturbed():
            name = archive.storage_name(number)
            self._from_member(name, lambda member: transfers.read(member, storage, self._advance))
        if record.offloaded_from is not None:
            moved.add(storage, moved.Moved(record.offloaded_from, record.bytes, "offload"))
        self._storages[number] = storage
        return storage


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, find: Callable[..., Any]) -> None:
        super().__init__(file)
        self._find = find

    def persistent_load(self, persistent_id: Any) -> Any:
        return self._find(*persistent_id)
