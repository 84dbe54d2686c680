"""Find a notebook's waiting files of kept variables, without any help from its kernel."""

import functools
from pathlib import Path
from typing import Any

from ...keep import files, waiting
from ...keep.files import Identity, KeptFile
from ...machine import folders, processes
from .kernels import Kernel

_MOST_NAMES = 20


def waiting_files(root: str, notebook: str | None, kernel: Kernel | None) -> list[KeptFile]:
    """`notebook` is a path below the server's `root`. A console has none."""
    if not notebook and not kernel:
        return []
    identity = Identity(
        notebook=str(Path(root, notebook)) if notebook else None,
        kernel=kernel.connection_file if kernel else None,
        folder=root,
    )
    return [file for file in files.of(identity, _folder_of(kernel)) if file.is_waiting]


@functools.lru_cache(maxsize=64)
def entry(file: KeptFile) -> dict[str, Any]:
    described = waiting.describe(file)
    return {
        "path": described.path,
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
