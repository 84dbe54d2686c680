"""Where kept files are, whose each is, and when they go. One that still waits never goes."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import GpumemError
from ..machine import folders
from . import trust

_NAME = re.compile(r".*\.[\d-]+\.(?P<place>[0-9a-f]{8})\.(?P<kernel>[0-9a-f]{8}|none)\.kept")
_UNFINISHED, _RESTORED = ".unfinished", ".restored"
_DAY = 24 * 3600


class Identity(NamedTuple):
    """What a process has in common with the one that will follow it."""

    notebook: str | None
    kernel: str | None  # its id, which lasts through a restart
    folder: str  # in which it started

    @property
    def keys(self) -> tuple[str, str]:
        """As they are in a file's name: of the notebook or else the folder, and of the kernel."""
        place = os.path.join(self.folder, self.notebook or "")
        return _digest(place), _digest(self.kernel) if self.kernel else "none"


class KeptFile(NamedTuple):
    """One file in our folder."""

    written: float
    path: Path
    bytes: int
    place: str
    kernel: str

    @property
    def mark(self) -> Path:
        """It has contents once every variable has been restored."""
        return Path(f"{self.path}{_RESTORED}")

    @property
    def is_waiting(self) -> bool:
        try:
            return self.mark.stat().st_size == 0
        except OSError:
            return True


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def new_path(identity: Identity) -> Path:
    """No file has it yet."""
    stem = re.sub(r"[^\w-]+", "_", Path(identity.notebook or "variables").stem)[:40]
    when = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    while True:
        path = folders.own() / ".".join([stem, when, *identity.keys, "kept"])
        if not os.path.exists(path):
            return path
        when += "-2"


def everyones() -> list[KeptFile]:
    """Newest first."""
    found = []
    for path in folders.own().glob("*.kept"):
        with contextlib.suppress(OSError):  # Another kernel may just have removed it.
            if name := _NAME.fullmatch(path.name):
                status = path.stat()
                found.append(KeptFile(status.st_mtime, path, status.st_size, *name.groups()))
    return sorted(found, reverse=True)


def of(identity: Identity) -> list[KeptFile]:
    """Newest first. The kernel's id finds a notebook's files after it has been renamed."""
    place, kernel = identity.keys
    files = everyones()
    kernels = [file for file in files if identity.kernel and file.kernel == kernel]
    if kernels and not identity.notebook:
        return kernels
    return [file for file in files if file.place == place or file in kernels]


def unfinished(path: Path) -> Path:
    """The name that a file has while it is written."""
    return Path(f"{path}{_UNFINISHED}")


@contextlib.contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """The file has its name only once it is whole and synced."""
    folders.make(path.parent)
    try:
        with open(unfinished(path), "x+b", opener=_open_privately) as file:
            if doubt := trust.doubt_about(file, path):
                raise GpumemError(f"a file there could not be trusted later, as {doubt.reason}")
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished(path).replace(path)
        _sync_folder(path.parent)
    except BaseException:
        _remove(unfinished(path), path)
        raise


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def mark_restored(path: Path) -> None:
    """Only in our own folder: a file elsewhere is the user's to look after."""
    for file in everyones():
        with contextlib.suppress(OSError):
            if file.path.samefile(path):
                file.mark.write_text("all", encoding="ascii")


def remove_spent() -> None:
    """Remove what was restored over a day ago, and what a killed kernel left half written."""
    for file in everyones():
        if not file.is_waiting and _age(file.mark) > _DAY:
            _remove(file.path, file.mark)
    for path in folders.own().glob(f"*.kept{_UNFINISHED}"):
        if _age(path) > _DAY:
            _remove(path)
    for mark in folders.own().glob(f"*.kept{_RESTORED}"):
        if not mark.with_suffix("").exists():
            _remove(mark)


def remove_restored(identity: Identity) -> None:
    """A new file that has all the variables takes the place of these."""
    for file in of(identity):
        # Kernels with no notebook share a folder, and each replaces only its own files.
        is_own = identity.notebook or (file.place, file.kernel) == identity.keys
        if is_own and not file.is_waiting:
            _remove(file.path, file.mark)


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0


def _remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
