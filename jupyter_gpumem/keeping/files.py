"""Where kept files are, whose each is, which can be trusted, and when they go."""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import GpumemError
from ..system import folders

_NAME = re.compile(r".*\.[\d-]+\.(?P<place>[0-9a-f]{8})\.(?P<kernel>[0-9a-f]{8}|none)\.kept")
_UNFINISHED, _RESTORED = ".unfinished", ".restored"
_DAY = 24 * 3600
DAYS_KEPT = 30
_OLDER_FILES_KEPT = 2  # for one notebook, beside its newest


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
        """It exists after a restore, and is empty unless that took every variable."""
        return Path(f"{self.path}{_RESTORED}")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def new_path(identity: Identity) -> Path:
    stem = re.sub(r"[^\w-]+", "_", Path(identity.notebook or "variables").stem)[:40]
    when = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return folders.own() / ".".join([stem, when, *identity.keys, "kept"])


def everyones() -> list[KeptFile]:
    """Newest first."""
    found = []
    for path in folders.own().glob("*.kept"):
        with contextlib.suppress(OSError):  # another kernel may just have removed it
            if name := _NAME.fullmatch(path.name):
                status = path.stat()
                found.append(KeptFile(status.st_mtime, path, status.st_size, *name.groups()))
    return sorted(found, reverse=True)


def of(identity: Identity) -> list[KeptFile]:
    """Newest first. The kernel's id finds a notebook's files after it has been renamed."""
    (place, kernel), files = identity.keys, everyones()
    kernels = [each for each in files if identity.kernel and each.kernel == kernel]
    if kernels and not identity.notebook:
        return kernels
    return [each for each in files if each.place == place or each in kernels]


@contextlib.contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """The file has its name only once it is whole and synced."""
    unfinished = Path(f"{path}{_UNFINISHED}")
    folders.make(path.parent)
    try:
        with open(unfinished, "xb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
            if doubt := _doubt(file, path):
                raise GpumemError(f"A file in {path.parent} could not be trusted later: {doubt}.")
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        _sync_folder(path.parent)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextlib.contextmanager
def open_trusted(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise GpumemError(f"There is no file at {path}.")
    with path.open("rb") as file:
        if doubt := _doubt(file, path.resolve()):
            raise GpumemError(
                f"Restoring runs code from the file, and someone else could have written {path}: "
                f"{doubt}. If you trust it, copy it to a folder of your own, and `chmod 600` it."
            )
        yield file


def _doubt(file: IO[bytes], path: Path) -> str | None:
    if sys.platform == "win32":  # the user's own folders are private by their access lists
        return None
    status, folder = os.fstat(file.fileno()), path.parent.stat()
    if status.st_uid != os.geteuid():
        return "it belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"others may write to it ({stat.filemode(status.st_mode)})"
    if folder.st_mode & stat.S_IWOTH and not folder.st_mode & stat.S_ISVTX:
        return f"anyone may write to its folder ({stat.filemode(folder.st_mode)})"
    return None


def mark_restored(path: Path, is_whole: bool) -> None:
    """Only in our own folder: a file elsewhere is the user's to look after."""
    for each in everyones():
        if each.path == path:
            with contextlib.suppress(OSError):
                each.mark.write_text("all" if is_whole else "", encoding="ascii")


def remove_expired() -> None:
    for each in everyones():
        is_spent = _was_wholly_restored(each) and _age(each.mark) > _DAY
        if is_spent or _age(each.path) > DAYS_KEPT * _DAY:
            _remove(each.path, each.mark)
    for path in folders.own().glob(f"*.kept{_UNFINISHED}"):
        if _age(path) > _DAY / 24:  # its kernel was killed as it wrote
            _remove(path)


def remove_superseded(newest: Path, identity: Identity, has_all_tensors: bool) -> None:
    """The largest of the older files stay, so that small ones cannot push them out."""
    older = [each for each in of(identity) if each.path != newest]
    if not identity.notebook:  # such kernels share a folder, and supersede only their own files
        older = [each for each in older if (each.place, each.kernel) == identity.keys]
    spent = [each for each in older if has_all_tensors and _was_wholly_restored(each)]
    others = sorted((each for each in older if each not in spent), key=lambda each: -each.bytes)
    for each in (*spent, *others[_OLDER_FILES_KEPT:]):
        _remove(each.path, each.mark)


def _was_wholly_restored(file: KeptFile) -> bool:
    try:
        return file.mark.stat().st_size > 0
    except OSError:
        return False


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0


def _remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
