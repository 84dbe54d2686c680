"""Read and write the raw bytes of storages and large arrays, each in its own member of the file.

A source of bytes is a PyTorch storage, an `arrays.Buffer` or a `pickle.PickleBuffer`.
"""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from ...machine.spill_file import Extent
from ...pytorch import moved, transfers
from ...pytorch.transfers import PIECE, Advance
from . import archive
from .arrays import Buffer, in_pieces


class DataMembers:
    """Numbers each source as a pickle refers to it, and writes the sources afterwards."""

    def __init__(self) -> None:
        self.records: list[archive.Storage] = []
        self._numbers: dict[int, int] = {}
        self._sources: list[Any] = []  # The sources stay alive, so that no key is used again.
        self._written = 0

    def add(self, source: Any) -> int:
        key = key_of(source)
        if key not in self._numbers:
            self._numbers[key] = len(self._sources)
            self._sources.append(source)
            self.records.append(_record(source))
        return self._numbers[key]

    def write_new(self, file: zipfile.ZipFile, advance: Advance) -> None:
        """Write the sources that were added since the last call."""
        for number in range(self._written, len(self._sources)):
            with file.open(archive.storage_name(number), "w", force_zip64=True) as member:
                for piece in _pieces(self._sources[number]):
                    write_piece(member, piece)
                    advance(len(piece))
        self._written = len(self._sources)


def write_piece(member: IO[bytes], piece: memoryview) -> None:
    # `zipfile` reads a piece twice, for its checksum and to write it. Without the copy, another
    # thread could change it in between, and the member would be refused as damaged.
    member.write(bytes(piece))


def is_buffer(source: Any) -> bool:
    return type(source) is Buffer or type(source) is pickle.PickleBuffer


def key_of(source: Any) -> int:
    """Return an address that identifies the source for as long as it lives."""
    if type(source) is Buffer:
        return id(source.array)
    if type(source) is pickle.PickleBuffer:
        return id(source)
    return int(source._cdata)


def size_of(source: Any) -> int:
    if type(source) is Buffer:
        return int(source.nbytes)
    if type(source) is pickle.PickleBuffer:
        return len(source.raw())
    return int(source.nbytes())


def checksum(source: Any, after_piece: Callable[[memoryview], None] | None = None) -> int:
    total = 0
    for piece in _pieces(source):
        total = zlib.crc32(piece, total)
        if after_piece:
            after_piece(piece)
    return total


def _pieces(source: Any) -> Iterator[memoryview]:
    """Return the source's bytes in pieces. A piece is valid only until the next is asked for."""
    if type(source) is Buffer:
        return source.pieces()
    if type(source) is pickle.PickleBuffer:
        return in_pieces(source.raw())
    entry = moved.entry_of(source)
    if entry is None or not entry.is_parked:
        return transfers.pieces_on_cpu(source)
    if isinstance(entry.copy, Extent):
        return _pieces_on_disk(entry.copy, source.nbytes())
    return transfers.pieces_on_cpu(entry.copy)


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
