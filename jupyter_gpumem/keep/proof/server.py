"""The second process's side of the proof. It answers pickled requests until the kernel ends it."""

import builtins
import contextlib
import ctypes
import enum
import gc
import importlib
import mmap
import os
import pickle
import struct
import sys
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from ...holders.roots import RootProvider
from ...interpreter.objects import MISSING
from ..pickling import archive, arrays, raw_data
from ..pickling.archive import ModuleValue, Variable
from ..pickling.fingerprint import Fingerprint, Fingerprinter, Summary
from ..pickling.reader import Reader
from ..pickling.values import Place
from ..state import settings
from .write_guard import WriteGuard

# A zip member's header ends with the lengths of its name and its extra field. Its data follows.
_MEMBER_HEADER = struct.Struct("<26xHH")
_MAP_NORESERVE = 0x4000  # Without this, Linux refuses to map a file that is larger than the RAM.


class Message(enum.Enum):
    """The kinds of message that the second process sends to the kernel."""

    ANSWER = enum.auto()  # It has the result of the oldest open request.
    LOADING = enum.auto()  # It names the variable to blame if the process now crashes.
    NEW_PATH = enum.auto()  # It names a file or a folder that the kernel must remove afterwards.
    HARM = enum.auto()  # It has a module's name, and what importing that would have destroyed.


Send = Callable[[Message, Any], None]


def main() -> None:
    # The user's code must not read the requests, nor print into the answers.
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    # If RAM runs out, Linux should end this process and not the kernel.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000", encoding="ascii")
    gc.disable()

    def send(kind: Message, content: Any) -> None:
        answers.write(pickle.dumps((kind, content)))  # One write cannot mix with another thread's.
        answers.flush()

    try:
        server = Server(send, *pickle.load(requests))
        while True:
            method, arguments = pickle.load(requests)
            send(Message.ANSWER, getattr(server, method)(*arguments))
    finally:
        os._exit(1)  # Exit handlers and finalizers could remove files that the kernel still uses.


class Server:
    """Each public method is a request that the kernel can make."""

    def __init__(self, send: Send, scratch: str, argv: list[str], machinery: list[str]) -> None:
        sys.argv = argv
        sys.modules["__main__"] = types.ModuleType("__main__")
        self._send = send
        self._roots = _Roots(machinery)
        self._roots.namespace["__builtins__"] = builtins
        self._guard = WriteGuard(scratch, lambda path: send(Message.NEW_PATH, path))
        self._values: dict[str, Any] = {}
        self._readers: list[_MappedReader] = []  # Nothing is ever freed, so no `__del__` runs.

    def import_modules(self, names: list[str]) -> None:
        for name in names:
            self._import(name)

    def fresh_settings(self) -> settings.Fresh:
        return settings.read_fresh()

    def summaries(self, places: list[Place]) -> dict[Place, Summary | None]:
        """Summarize each place, with None if it is empty. Failed imports are left out."""
        modules = dict.fromkeys(place.module for place in places)
        imported = set()
        for module in modules:
            self._import(module)
            if module in sys.modules:
                imported.add(module)
        fingerprinter = Fingerprinter(self._roots, self._checksum)
        summaries: dict[Place, Summary | None] = {}
        for place in places:
            if place.module not in imported:
                continue
            value = place.value()
            if value is MISSING:
                summaries[place] = None
            else:
                summaries[place] = fingerprinter.summary(value)
        return summaries

    def load(
        self, path: Path, records: list[archive.Storage], variables: list[Variable]
    ) -> dict[str, str]:
        """Load the variables, and return the reason for each that fails."""
        reader = _MappedReader(path.open("rb"), records, self._roots, self._send)
        self._readers.append(reader)
        return reader.read_all(variables, self._bind)

    def fingerprints(self, names: list[str], places: list[Place]) -> dict[str, Fingerprint]:
        """Fingerprint those of the variables that have loaded."""
        fingerprinter = Fingerprinter(self._roots, self._checksum, places)
        fingerprints = {}
        for name in names:
            if name in self._values:
                self._send(Message.LOADING, name)
                fingerprints[name] = fingerprinter.fingerprint(self._values[name])
        return fingerprints

    def _bind(self, variable: Variable, value: Any) -> None:
        self._values[variable.name] = value
        if not isinstance(variable, ModuleValue):
            self._roots.namespace[variable.name] = value

    def _checksum(self, source: Any) -> int:
        return raw_data.checksum(source, after_piece=self._drop_from_ram)

    def _drop_from_ram(self, piece: memoryview) -> None:
        for reader in self._readers:
            reader.drop_from_ram(piece)

    def _import(self, name: str) -> None:
        # If the import fails, each variable that needs the module will report the error.
        with self._guard.importing() as harms, contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)
        if harms:
            self._send(Message.HARM, (name, harms[0]))


class _StandIn:
    """Takes the place of the shell, or of another of the kernel's own objects."""


class _Roots(RootProvider):
    def __init__(self, labels: list[str]) -> None:
        stand_ins = {label: _StandIn() for label in labels}
        self._machinery = stand_ins | super().machinery()

    def machinery(self) -> dict[str, object]:
        return self._machinery


class _MappedReader(Reader):
    """Reads a file with no GPU, and maps its large data in place of copying it.

    The mapping is private, so whatever loading writes to the data stays in this process.
    """

    def __init__(
        self, file: IO[bytes], records: list[archive.Storage], roots: RootProvider, send: Send
    ) -> None:
        super().__init__(zipfile.ZipFile(file), records, roots, advance=lambda size: None)
        self._send = send
        self._functions["generator"] = _cpu_generator
        self._functions["default_generator"] = _cpu_generator
        if sys.platform == "linux":
            self._mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._start = _address(self._mapping)

    def drop_from_ram(self, piece: memoryview) -> None:
        """Give back the whole pages of a piece that has been read, if it lies in the mapping."""
        if piece.readonly or len(piece) < arrays.LARGE or sys.platform == "win32":
            return
        offset = _address(piece) - self._start
        if not 0 <= offset < len(self._mapping):
            return
        first_page = (offset + mmap.PAGESIZE - 1) // mmap.PAGESIZE
        end_page = (offset + len(piece)) // mmap.PAGESIZE
        length = (end_page - first_page) * mmap.PAGESIZE
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_DONTNEED, first_page * mmap.PAGESIZE, length)

    def _value_of(self, variable: Variable) -> Any:
        self._send(Message.LOADING, variable.name)
        return super()._value_of(variable)

    def _read_storage(self, number: int) -> Any:
        if self._records[number].bytes < arrays.LARGE:
            return super()._read_storage(number)
        torch = importlib.import_module("torch")
        return torch.frombuffer(self._mapped(number), dtype=torch.uint8).untyped_storage()

    def _read_buffer(self, number: int) -> Any:
        # A storage's data is always compared with the original's, but a library's array is not.
        self._verify(archive.storage_name(number))
        return self._mapped(number)

    def _mapped(self, number: int) -> memoryview:
        member = self._file.getinfo(archive.storage_name(number))
        lengths = _MEMBER_HEADER.unpack_from(self._mapping, member.header_offset)
        start = member.header_offset + _MEMBER_HEADER.size + sum(lengths)
        return memoryview(self._mapping)[start : start + member.file_size]


def _address(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _cpu_generator(device: Any, state: bytes | None = None) -> Any:
    """Stand in for any generator, since this process cannot make one for a GPU."""
    torch = importlib.import_module("torch")
    generator = torch.Generator()
    if state and device.type == "cpu":
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
    return generator
