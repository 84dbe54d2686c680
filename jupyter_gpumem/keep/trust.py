"""Reading a pickle runs code, so a file is read only if nobody else could have written it."""

import contextlib
import os
import shlex
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import GpumemError


class Doubt(NamedTuple):
    """Why a file is not trusted, and the shell command that mends it if one can."""

    reason: str
    command: str | None = None


@contextlib.contextmanager
def open_trusted(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise GpumemError(f"There is no file at {path}.")
    with path.open("rb") as file:
        if doubt := doubt_about(file, path.resolve()):
            remedy = "copy it to a folder of your own, and restore the copy"
            if doubt.command:
                remedy = f"run `{doubt.command}` in a shell, and restore again"
            raise GpumemError(
                f"Restoring runs code from the file, and someone else could have written {path}: "
                f"{doubt.reason}. If you trust it, {remedy}."
            )
        yield file


def doubt_about(file: IO[bytes], path: Path) -> Doubt | None:
    if sys.platform == "win32":  # The user's own folders are private by their access lists.
        return None
    status, folder = os.fstat(file.fileno()), path.parent.stat()
    if status.st_uid != os.geteuid():
        return Doubt("it belongs to another user")
    group_may_write = status.st_mode & stat.S_IWGRP and not _may_write_at_home(status.st_gid)
    if group_may_write or status.st_mode & stat.S_IWOTH:
        mode = stat.filemode(status.st_mode)
        return Doubt(f"others may write to it ({mode})", f"chmod 600 {shlex.quote(str(path))}")
    if folder.st_mode & stat.S_IWOTH and not folder.st_mode & stat.S_ISVTX:
        return Doubt(f"anyone may write to its folder ({stat.filemode(folder.st_mode)})")
    return None


def _may_write_at_home(group: int) -> bool:
    """Such a group can already run code as this user. Kubernetes gives a pod's group all of the
    home folder at each start."""
    try:
        home = Path.home().stat()
    except (OSError, RuntimeError):
        return False
    return home.st_gid == group and bool(home.st_mode & stat.S_IWGRP)
