"""The raw bytes of storages and large arrays, which are members of the file by themselves."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..machine.spill_file import Extent
from ..pytorch import moved, tensors, transfers
from ..pytorch.transfers import PIECE, Advance
from . import archive
from .arrays import Buffer


class DataMembers:
    """Numbers each as a pickle refers to it, and writes them afterwards, a piece at a time."""

    def __init__(self) -> None:
        self.records: list[archive.Storage] = []
        self._numbers: dict[int, int] = {}
        self._sources: list[Any] = []  # They are kept alive, so that no key is used again.
        self._written = 0

    def add(self, source: Any) -> int:
        key = key_of(source)
        if key not in self._numbers:
            self._numbers[key] = len(self._sources)
            self._sources.append(source)
            self.records.append(_record(source))
        return self._numbers[key]

    def __contains__(self, source: Any) -> bool:
        return key_of(source) in self._numbers

    def write_new(self, file: zipfile.ZipFile, advance: Advance) -> None:
        for number in range(self._written, len(self._sources)):
            source = self._sources[number]
            with file.open(archive.storage_name(number), "w", force_zip64=True) as member:
                for piece in pieces(source):
                    member.write(still_copy(piece))
                    advance(len(piece))
        self._written = len(self._sources)


def still_copy(piece: memoryview) -> bytes:
    """The zip format reads a piece twice, for its checksum and to write it. Another thread could
    change it in between, and the member would then be refused as damaged."""
    return bytes(piece)


def is_buffer(source: Any) -> bool:
    return type(source) is Buffer or type(source) is pickle.PickleBuffer


def key_of(source: Any) -> int:
    """An address that stands for it while it lives."""
    if type(source) is Buffer:
        return id(source.array)
    return id(source) if is_buffer(source) else int(source._cdata)


def size_of(source: Any) -> int:
    if type(source) is pickle.PickleBuffer:
        return len(source.raw())
    return int(source.nbytes if is_buffer(source) else source.nbytes())


def checksum(source: Any, after_piece: Callable[[memoryview], None]) -> int:
    total = 0
    for piece in pieces(source):
        total = zlib.crc32(piece, total)
        after_piece(piece)
    return total


def pieces(source: Any) -> Iterator[memoryview]:
    """Each is valid until the next is asked for."""
    if type(source) is Buffer:
        return source.pieces()
    if type(source) is pickle.PickleBuffer:
        return slices(source.raw())
    entry = moved.entry_of(source)
    if entry is None or not entry.is_parked:
        return _storage_pieces(source)
    if isinstance(entry.copy, Extent):
        return _pieces_on_disk(entry.copy, source.nbytes())
    return _storage_pieces(entry.copy)


def slices(memory: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(memory), PIECE):
        yield memory[start : start + PIECE]


def _storage_pieces(storage: Any) -> Iterator[memoryview]:
    for start in range(0, storage.nbytes(), PIECE):
        with tensors.undisturbed():
            on_cpu = transfers.as_bytes(storage)[start : start + PIECE].cpu()
            piece = transfers.as_buffer(on_cpu)
        yield piece


def _pieces_on_disk(extent: Extent, size: int) -> Iterator[memoryview]:
    file = extent.open()
    for start in range(0, size, PIECE):
        yield memoryview(file.read(min(PIECE, size - start)))


def _record(source: Any) -> archive.Storage:
    size = size_of(source)
    if is_buffer(source):
        return archive.Storage(size)
    entry = moved.entry_of(source)
    if entry is None:
        return archive.Storage(size, source.device.index)
    if entry.is_parked:
        return archive.Storage(size, entry.card, was_parked=True)
    return archive.Storage(size, offloaded_from=entry.card)
