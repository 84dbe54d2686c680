"""Read a kept file with no GPU, and with its large data mapped and not copied."""

import contextlib
import ctypes
import importlib
import mmap
import struct
import sys
import zipfile
from typing import IO, Any

from ...holders.roots import RootProvider
from .. import archive, arrays
from ..reader import Reader

_LOCAL_HEADER = struct.Struct("<26xHH")  # Its last fields are the lengths of what follows it.
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses to map a file that is larger than the RAM.


class MappedReader(Reader):
    """Whatever loading writes to the data stays in this process."""

    def __init__(
        self, file: IO[bytes], records: list[archive.Storage], roots: RootProvider
    ) -> None:
        super().__init__(zipfile.ZipFile(file), records, roots, lambda size: None)
        self._functions |= {"generator": _cpu_generator, "default_generator": _cpu_generator}
        if sys.platform == "linux":
            self._mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._start = _address(self._mapping)

    def drop_from_ram(self, piece: memoryview) -> None:
        """It does nothing unless the piece is a part of the file."""
        if piece.readonly or len(piece) < arrays.LARGE or sys.platform == "win32":
            return
        offset = _address(piece) - self._start
        first_page = offset + -offset % mmap.PAGESIZE
        length = (offset + len(piece) - first_page) // mmap.PAGESIZE * mmap.PAGESIZE
        if 0 <= offset < len(self._mapping):
            with contextlib.suppress(OSError):
                self._mapping.madvise(mmap.MADV_DONTNEED, first_page, length)

    def _read_storage(self, number: int) -> Any:
        if self._records[number].bytes < arrays.LARGE:
            return super()._read_storage(number)
        torch = importlib.import_module("torch")
        return torch.frombuffer(self._mapped(number), dtype=torch.uint8).untyped_storage()

    def _read_buffer(self, number: int) -> Any:
        # A storage's data is always compared with the original's, but a library's array is not.
        self._from_member(archive.storage_name(number), self._check)
        return self._mapped(number)

    def _mapped(self, number: int) -> memoryview:
        member = self._file.getinfo(archive.storage_name(number))
        lengths = _LOCAL_HEADER.unpack_from(self._mapping, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return memoryview(self._mapping)[start : start + member.file_size]


def _address(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _cpu_generator(device: Any, state: bytes | None = None) -> Any:
    """A generator for a GPU cannot be made here."""
    torch = importlib.import_module("torch")
    generator = torch.Generator()
    if state and device.type == "cpu":
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
    return generator
