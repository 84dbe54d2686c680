"""List the files of kept variables that have not been restored."""

from collections.abc import Callable
from pathlib import Path

from ..errors import GpumemError
from ..results.actions import Waiting, WaitingFile
from . import files
from .files import Identity, KeptFile
from .pickling import archive


def everyones() -> Waiting:
    """Return the waiting files of all notebooks, for `restore --list`."""
    return Waiting(tuple(describe(file) for file in files.everyones() if file.is_waiting))


def for_this_notebook(identify: Callable[[], Identity], but_not: Path | None = None) -> Waiting:
    """`identify` may have to ask the Jupyter server, so it is called only if some file waits."""
    waiting = [file for file in files.everyones() if file.is_waiting and file.path != but_not]
    if not waiting:
        return Waiting(())
    own_files = files.of(identify())
    described = []
    others_bytes = 0
    for file in waiting:
        if file in own_files:
            described.append(describe(file))
        else:
            others_bytes += file.bytes
    newest = str(own_files[0].path) if own_files else None
    return Waiting(tuple(described), _newest=newest, _others_bytes=others_bytes)


def describe(file: KeptFile) -> WaitingFile:
    """Read only the index, and unpickle nothing. A file that cannot be read is listed too."""
    try:
        with file.path.open("rb") as opened:
            _, index = archive.open_to_read(opened, file.path)
    except (OSError, GpumemError):
        return WaitingFile(str(file.path), None, file.written, file.bytes, ())
    names = archive.names_with_imports_last(index.variables)
    return WaitingFile(str(file.path), index.notebook, file.written, file.bytes, names)
