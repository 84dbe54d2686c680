"""A private file with no name, so that it goes with its last extent or with the process."""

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
    """It is written once, an extent after another."""

    def __init__(self, folder: Path) -> None:
        folders.make(folder)
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder, prefix="gpumem-")  # noqa: SIM115
        self._pid = os.getpid()
        weakref.finalize(self, _close, self.file)

    def new_extent(self, size: int) -> "Extent":
        """For what is about to be written."""
        extent = Extent(self, self.file.tell())
        weakref.finalize(extent, self._give_back, extent.start, size).atexit = False
        return extent

    def sync(self) -> None:
        """Some file systems report a full disk only now."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def _give_back(self, start: int, size: int) -> None:
        # A fork shares the file, and its variables die without the parent's.
        if sys.platform == "linux" and os.getpid() == self._pid:
            span = ctypes.c_int64(start), ctypes.c_int64(size)
            ctypes.CDLL(None).fallocate(self.file.fileno(), _PUNCH_HOLE, *span)


class Extent:
    """A stretch of a spill file."""

    def __init__(self, spill: SpillFile, start: int) -> None:
        self._spill, self.start = spill, start

    def open(self) -> IO[bytes]:
        """The file, at this extent's start."""
        self._spill.file.seek(self.start)
        return self._spill.file


def _close(file: IO[bytes]) -> None:
    try:
        file.close()
    except OSError:  # it could not write out its buffer, which nobody needs now
        return
