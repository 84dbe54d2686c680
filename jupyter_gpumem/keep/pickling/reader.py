"""Read variables one at a time, and only the parts and storages that each one needs."""

import contextlib
import importlib
import pickle
import sys
import zipfile
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import IO, Any
from weakref import WeakValueDictionary

from ...errors import GpumemError, first_line
from ...holders.roots import RootProvider
from ...interpreter.objects import is_a
from ...pytorch import moved, tensors, transfers
from ...pytorch.transfers import Advance
from . import archive, arrays, rebuild
from .archive import Variable

_LONGEST_ERROR = 200


class _Unloadable(GpumemError):
    """A part cannot be read."""

    def __init__(self, reason: str, needs_a_global: bool = False) -> None:
        super().__init__(reason)
        self.needs_a_global = needs_a_global  # If so, it may load once the other variables exist.

    def without_traceback(self) -> "_Unloadable":
        """Return a copy to store. The traceback would keep alive all that was half loaded."""
        return _Unloadable(str(self), self.needs_a_global)


class EarlierRestores:
    """What this process has already restored from one file. This keeps no object alive."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.items: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
        self.storages: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Reader:
    """Reads each part and each storage once, so that the variables share what they shared."""

    def __init__(
        self,
        file: zipfile.ZipFile,
        records: list[archive.Storage],
        roots: RootProvider,
        advance: Advance,
    ) -> None:
        self._file = file
        self._records = records
        self._roots = roots
        self._advance = advance
        self._functions = dict(rebuild.BY_NAME)
        self._new_gpu_numbers: dict[int, int] = {}
        self._empty_storages: dict[int, Any] = {}
        self._earlier_items: dict[tuple[int, int], Any] = {}
        self._parts: dict[int, list[Any]] = {}
        self._failures: dict[int, _Unloadable] = {}
        self._buffers: dict[int, Any] = {}
        self.storages: dict[int, Any] = {}
        self.parts_with_mutable_items: set[int] = set()  # Only items that were used count.

    def use_gpus(
        self, records: list[archive.Storage], new_numbers: dict[int, int], storages: dict[int, Any]
    ) -> None:
        """Take the GPUs' numbers in this process, and the empty storages that wait on them.

        `records` has the new numbers. A storage that is not in `storages` is read into CPU RAM.
        """
        self._records = records
        self._new_gpu_numbers = new_numbers
        self._empty_storages = storages

    def share_with(self, earlier: EarlierRestores, variables: list[Variable]) -> None:
        """Reuse the objects of these variables, which an earlier restore has made."""
        parts: set[int] = set()
        storages: set[int] = set()
        for variable in variables:
            parts.update(variable.parts)
            storages.update(variable.storages)
        for (part, number), item in earlier.items.items():
            if part in parts:
                self._earlier_items[part, number] = item
        for number, storage in earlier.storages.items():
            if number in storages:
                self.storages[number] = storage

    def record_in(self, earlier: EarlierRestores) -> None:
        """Let a later restore share the objects that this reader has made."""
        earlier.storages.update(self.storages)
        for part, items in self._parts.items():
            for number, item in enumerate(items):
                with contextlib.suppress(TypeError):  # A list or a dict can have no weak reference.
                    earlier.items[part, number] = self._earlier_items.get((part, number), item)

    def read_all(
        self, variables: Sequence[Variable], bind: Callable[[Variable, Any], None]
    ) -> dict[str, str]:
        """Read the variables, and return the reason for each that fails.

        `bind` gets each value at once, because the code that loads the next may use it as a global.
        """
        reasons = {}
        to_try_again = []
        for variable in sorted(variables, key=lambda variable: not variable.imported):
            failure = self._read_variable(variable, bind)
            if failure and failure.needs_a_global:
                to_try_again.append(variable)
            elif failure:
                reasons[variable.name] = str(failure)
        self._failures.clear()
        for variable in to_try_again:
            failure = self._read_variable(variable, bind)
            if failure:
                reasons[variable.name] = str(failure)
        return reasons

    def process_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._load(archive.PROCESS_STATE)
        return state

    def let_go(self) -> None:
        """Drop all that was read. The unpicklers put this reader in cycles, so it lives on."""
        self._earlier_items.clear()
        self._buffers.clear()
        self._parts.clear()
        self.storages.clear()
        self._empty_storages.clear()

    def _read_variable(
        self, variable: Variable, bind: Callable[[Variable, Any], None]
    ) -> _Unloadable | None:
        try:
            bind(variable, self._value_of(variable))
        except _Unloadable as failure:
            return failure.without_traceback()
        return None

    def _value_of(self, variable: Variable) -> Any:
        return self._item(variable.part, variable.item)

    def _item(self, part: int, number: int) -> Any:
        if (part, number) in self._earlier_items:
            return self._earlier_items[part, number]
        if part in self._failures:
            raise self._failures[part].without_traceback()
        if part not in self._parts:
            try:
                self._parts[part] = self._load(archive.part_name(part))
            except _Unloadable as failure:
                self._failures[part] = failure.without_traceback()
                raise
        item = self._parts[part][number]
        if _is_mutable(item):
            self.parts_with_mutable_items.add(part)
        return item

    def _load(self, member_name: str) -> Any:
        """Unpickle a member, and turn whatever goes wrong into `_Unloadable`."""
        try:
            return self._unpickle(member_name)
        except _Unloadable:
            raise
        except GpumemError as error:
            reason = str(error)
            needs_a_global = False
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {first_line(error)[:_LONGEST_ERROR]}"
            needs_a_global = isinstance(error, NameError)
        # Raised out here, the new error does not keep the old one's frames as its context.
        raise _Unloadable(reason, needs_a_global)

    def _unpickle(self, member_name: str) -> Any:
        self._verify(member_name)  # A damaged pickle could do anything.
        with self._file.open(member_name) as member:
            value = _Unpickler(member, self._find).load()
        utilities = sys.modules.get("torch._utils")
        if utilities:  # PyTorch refers to each sparse tensor that it has loaded until this call.
            utilities._validate_loaded_sparse_tensors()
        return value

    def _verify(self, member_name: str) -> None:
        """Read a member to its end, where `zipfile` compares its checksum."""

        def read_to_the_end(member: IO[bytes]) -> None:
            while True:
                piece = member.read(transfers.PIECE)
                if not piece:
                    return
                self._advance(len(piece))

        self._read_member(member_name, read_to_the_end)

    def _read_member(self, name: str, read: Callable[[Any], None]) -> None:
        try:
            with self._file.open(name) as member:
                read(member)
        except archive.DAMAGE as error:
            raise GpumemError(f"the file is damaged ({first_line(error)})") from None

    def _find(self, persistent_id: Any) -> Any:
        match persistent_id:
            case ("item", part, number):
                return self._item(part, number)
            case ("storage", number):
                if number not in self.storages:
                    self.storages[number] = self._read_storage(number)
                return self.storages[number]
            case ("buffer", number):
                if number not in self._buffers:
                    self._buffers[number] = self._read_buffer(number)
                return self._buffers[number]
            case ("gpu", number):
                torch = importlib.import_module("torch")
                return torch.device("cuda", self._new_gpu_numbers.get(number, number))
            case ("function", name):
                return self._functions[name]
            case ("import", *origin):
                return rebuild.imported(*origin)
            case ("globals", module):
                return vars(importlib.import_module(module))
            case ("namespace",):
                return self._roots.namespace
            case ("machinery", label):
                return self._roots.machinery()[label]
        raise pickle.UnpicklingError(f"unknown reference {persistent_id!r}")

    def _read_storage(self, number: int) -> Any:
        importlib.import_module("torch")
        record = self._records[number]
        storage = self._empty_storages.get(number)
        if storage is None:
            storage = transfers.new_storage(record.bytes, None)
        with tensors.undisturbed():
            name = archive.storage_name(number)
            self._read_member(name, lambda member: transfers.read(member, storage, self._advance))
        gpu = record.card
        if gpu is None:
            gpu = record.offloaded_from
        if gpu is not None and not storage.is_cuda:  # `resume` can bring it back to that GPU.
            moved.add(storage, moved.Moved(gpu, record.bytes))
        return storage

    def _read_buffer(self, number: int) -> Any:
        buffer = bytearray(self._records[number].bytes)

        def fill(member: Any) -> None:
            for piece in arrays.in_pieces(memoryview(buffer)):
                if member.readinto(piece) != len(piece):
                    raise EOFError("the file ends too soon")
                self._advance(len(piece))

        self._read_member(archive.storage_name(number), fill)
        return buffer


def _is_mutable(item: object) -> bool:
    has_attributes = bool(type(item).__dictoffset__) and not is_a(item, type, FunctionType)
    return has_attributes or not is_a(item, Hashable)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, find: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._find = find

    def persistent_load(self, persistent_id: Any) -> Any:
        return self._find(persistent_id)
