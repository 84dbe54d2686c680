"""The kept files that have not been restored."""

from collections.abc import Callable
from pathlib import Path

from ..errors import GpumemError
from ..results.actions import Waiting, WaitingFile
from . import archive, files
from .files import Identity, KeptFile


def everyones() -> Waiting:
    """For `restore --list`."""
    return Waiting(tuple(_described(file) for file in files.everyones() if file.is_waiting))


def for_this_notebook(identify: Callable[[], Identity], but_not: Path | None = None) -> Waiting:
    """Finding out which notebook this is can take a request, so it is done only if needed."""
    everything = [file for file in files.everyones() if file.is_waiting and file.path != but_not]
    if not everything:
        return Waiting(())
    ours = files.of(identify())
    return Waiting(
        tuple(_described(file) for file in everything if file in ours),
        _newest=str(ours[0].path) if ours else None,
        _others_bytes=sum(file.bytes for file in everything if file not in ours),
    )


def _described(file: KeptFile) -> WaitingFile:
    """It unpickles nothing. A file that cannot be read is listed all the same."""
    try:
        with file.path.open("rb") as opened:
            _, index = archive.open_to_read(opened, file.path)
    except (OSError, GpumemError):
        return WaitingFile(str(file.path), None, file.written, file.bytes, ())
    users_first = sorted(index.variables, key=lambda variable: bool(variable.imported))
    names = tuple(variable.name for variable in users_first)
    return WaitingFile(str(file.path), index.notebook, file.written, file.bytes, names)
