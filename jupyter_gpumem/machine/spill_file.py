"""Hold parked tensors in a file with no name, which goes with its last extent or the process."""

import contextlib
import ctypes
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO

from . import folders

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


class SpillFile:
    """A private temporary file that is written once, one extent after another."""

    def __init__(self, folder: Path) -> None:
        folders.make(folder)
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder, prefix="gpumem-")  # noqa: SIM115
        self._pid = os.getpid()
        weakref.finalize(self, _close, self.file)

    def new_extent(self, size: int) -> "Extent":
        """Claim the next `size` bytes. Their disk space is freed when the extent is dropped."""
        extent = Extent(self, self.file.tell())
        finalizer = weakref.finalize(extent, self._punch_hole, extent.start, size)
        finalizer.atexit = False
        return extent

    def sync(self) -> None:
        """Write everything to disk. Some file systems report a full disk only at this point."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def _punch_hole(self, start: int, size: int) -> None:
        # A fork shares the file. When it drops an extent, the parent may still need the data.
        if sys.platform == "linux" and os.getpid() == self._pid:
            fallocate = ctypes.CDLL(None).fallocate
            fallocate(self.file.fileno(), _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(size))


class Extent:
    """A stretch of a spill file."""

    def __init__(self, spill: SpillFile, start: int) -> None:
        self._spill = spill
        self.start = start

    def open(self) -> IO[bytes]:
        """Return the shared file, positioned at this extent's start."""
        self._spill.file.seek(self.start)
        return self._spill.file


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # The disk may be full, but nobody needs the data now.
        file.close()
