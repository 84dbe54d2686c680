"""Find a notebook's waiting files of kept variables, without any help from its kernel."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from ...keep import files, waiting
from ...keep.files import Identity, KeptFile
from ...machine import folders, processes
from .kernels import Kernel

_MOST_NAMES = 20

_describe = functools.lru_cache(maxsize=256)(waiting.describe)  # A file never changes.


class Listed(NamedTuple):
    file: KeptFile
    lost_notebook: str | None  # This names the file's notebook, if that is not the one asked about.


def waiting_files(root: str, notebook: str | None, kernel: Kernel | None) -> list[Listed]:
    """Return the notebook's own files, and then those of notebooks that are no longer there.

    `notebook` is a path below the server's `root`. A console has none.
    """
    if not notebook and not kernel:
        return []
    identity = Identity(
        notebook=str(Path(root, notebook)) if notebook else None,
        kernel=kernel.connection_file if kernel else None,
        folder=root,
    )
    folder = _folder_of(kernel)
    own = files.of(identity, folder)
    listed = [Listed(file, None) for file in own if file.is_waiting]
    for file in files.everyones(folder):
        if file.is_waiting and file not in own and _has_lost_its_notebook(file, root):
            listed.append(Listed(file, Path(_describe(file).notebook or "").name))
    return listed


def _has_lost_its_notebook(file: KeptFile, root: str) -> bool:
    """A notebook that was renamed or moved while it had no kernel has left its files behind."""
    notebook = Path(_describe(file).notebook or "")
    return notebook.suffix == ".ipynb" and notebook.is_relative_to(root) and not notebook.exists()


def entry(listed: Listed) -> dict[str, Any]:
    described = _describe(listed.file)
    return {
        "path": described.path,
        "lost_notebook": listed.lost_notebook,
        "time": described.time,
        "bytes": described.bytes,
        "variable_count": len(described.variables),
        "variables": described.variables[:_MOST_NAMES],
    }


def _folder_of(kernel: Kernel | None) -> Path:
    """A kernel's environment can name another folder than the server's does."""
    if kernel is None or kernel.pid is None:
        return folders.own()
    if kernel.state and kernel.state.kept_folder:
        return Path(kernel.state.kept_folder)
    process = processes.find(kernel.pid)
    if process is None:
        return folders.own()
    return folders.own(processes.environment(process))
