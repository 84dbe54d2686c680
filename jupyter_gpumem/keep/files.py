"""Where the files of kept variables are, whose each is, which are trusted, and when they go.

Only the user can remove a file that has not been restored. `%load_ext` and the server import this
module, so it imports little.
"""

import contextlib
import hashlib
import os
import re
import shlex
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import GpumemError
from ..machine import folders

_NAME = re.compile(r".*\.[\d-]+\.(?P<place>[0-9a-f]{8})\.(?P<kernel>[0-9a-f]{8}|none)\.kept")
_LONGEST_STEM = 40
_UNFINISHED = ".unfinished"
_RESTORED = ".restored"
_DAY = 24 * 3600


class Identity(NamedTuple):
    """What a process has in common with the process that will restore its variables."""

    notebook: str | None
    kernel: str | None  # A kernel's id lasts through a restart.
    folder: str  # The process started in this folder.

    @property
    def place_key(self) -> str:
        """The digest in a file's name that stands for the notebook, or else for the folder."""
        return _digest(os.path.join(self.folder, self.notebook or ""))

    @property
    def kernel_key(self) -> str:
        return _digest(self.kernel) if self.kernel else "none"


class KeptFile(NamedTuple):
    """A file of kept variables in our folder."""

    written: float
    path: Path
    bytes: int
    place_key: str
    kernel_key: str

    @property
    def mark(self) -> Path:
        """The file beside this one, which has contents once every variable has been restored."""
        return Path(f"{self.path}{_RESTORED}")

    @property
    def is_waiting(self) -> bool:
        try:
            return self.mark.stat().st_size == 0
        except OSError:
            return True


class Doubt(NamedTuple):
    """Why a file is not trusted, with the shell command that mends it if there is one."""

    reason: str
    command: str | None = None


def everyones(folder: Path | None = None) -> list[KeptFile]:
    """Return the files of all notebooks, from the newest."""
    files = []
    for path in (folder or folders.own()).glob("*.kept"):
        name = _NAME.fullmatch(path.name)
        if name is None:
            continue
        with contextlib.suppress(OSError):  # Another kernel may just have removed the file.
            status = path.stat()
            files.append(KeptFile(status.st_mtime, path, status.st_size, *name.groups()))
    return sorted(files, reverse=True)


def of(identity: Identity, folder: Path | None = None) -> list[KeptFile]:
    """Return this notebook's files, from the newest. The kernel's id finds them after a rename."""
    files = everyones(folder)
    of_this_kernel = []
    if identity.kernel:
        of_this_kernel = [file for file in files if file.kernel_key == identity.kernel_key]
    if of_this_kernel and not identity.notebook:
        return of_this_kernel
    place_key = identity.place_key
    return [file for file in files if file.place_key == place_key or file in of_this_kernel]


def new_path(identity: Identity) -> Path:
    """Return a path for this notebook that no file has yet."""
    stem = re.sub(r"[^\w-]+", "_", Path(identity.notebook or "variables").stem)[:_LONGEST_STEM]
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    while True:
        path = folders.own() / f"{stem}.{stamp}.{identity.place_key}.{identity.kernel_key}.kept"
        if not os.path.exists(path):
            return path
        stamp += "-2"


def unfinished(path: Path) -> Path:
    """Return the name that a file has while it is being written."""
    return Path(f"{path}{_UNFINISHED}")


@contextlib.contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """Open a new private file, which gets its name only once it is whole and on the disk."""
    folders.make(path.parent)
    try:
        with open(unfinished(path), "x+b", opener=_open_privately) as file:
            doubt = doubt_about(file, path)
            if doubt:
                raise GpumemError(f"`restore` would refuse the new file, because {doubt.reason}")
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished(path).replace(path)
        _sync_folder(path.parent)
    except BaseException:
        _remove(unfinished(path), path)
        raise


@contextlib.contextmanager
def open_trusted(path: Path) -> Iterator[IO[bytes]]:
    """Open a file only if nobody else could have written it, since loading a pickle runs code."""
    if not path.is_file():
        raise GpumemError(f"There is no file at {path}.")
    with path.open("rb") as file:
        doubt = doubt_about(file, path.resolve())
        if doubt:
            remedy = "copy it to a folder of your own, and restore the copy"
            if doubt.command:
                remedy = f"run `{doubt.command}` in a shell, and restore again"
            raise GpumemError(
                f"Nothing was restored, because someone else could have written {path}: "
                f"{doubt.reason}. Restoring runs code from the file. If you trust it, {remedy}."
            )
        yield file


def doubt_about(file: IO[bytes], path: Path) -> Doubt | None:
    if sys.platform == "win32":  # Access lists make the user's own folders private there.
        return None
    status = os.fstat(file.fileno())
    folder_mode = path.parent.stat().st_mode
    if status.st_uid != os.geteuid():
        return Doubt("it belongs to another user")
    group_may_write = status.st_mode & stat.S_IWGRP and not _may_write_at_home(status.st_gid)
    if group_may_write or status.st_mode & stat.S_IWOTH:
        mode = stat.filemode(status.st_mode)
        return Doubt(f"others may write to it ({mode})", f"chmod 600 {shlex.quote(str(path))}")
    if folder_mode & stat.S_IWOTH and not folder_mode & stat.S_ISVTX:
        return Doubt(f"anyone may write to its folder ({stat.filemode(folder_mode)})")
    return None


def mark_restored(path: Path) -> None:
    """Mark a file in our folder as restored. A file elsewhere is the user's to look after."""
    for file in everyones():
        with contextlib.suppress(OSError):
            if file.path.samefile(path):
                file.mark.write_text("all", encoding="ascii")


def delete(file: KeptFile) -> None:
    """Delete a file that the user no longer wants. Unlike the clean-ups below, this can fail."""
    file.path.unlink()
    _remove(file.mark)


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
    """Remove this notebook's restored files, now that a new file has all its variables."""
    for file in of(identity):
        has_both_keys = (
            file.place_key == identity.place_key and file.kernel_key == identity.kernel_key
        )
        # Kernels with no notebook share a folder, and each may remove only its own files.
        is_own = identity.notebook or has_both_keys
        if is_own and not file.is_waiting:
            _remove(file.path, file.mark)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _may_write_at_home(group: int) -> bool:
    """Whether the group may write to the home folder, and so can already run code as this user.

    Kubernetes gives a pod's group all of the home folder at each start.
    """
    try:
        home = Path.home().stat()
    except (OSError, RuntimeError):
        return False
    return home.st_gid == group and bool(home.st_mode & stat.S_IWGRP)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot do this.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0


def _remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
