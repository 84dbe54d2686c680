"""Choose the folders in which this package may put the user's large files."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from ..interpreter.collector import first_use
from . import own_process

FOLDER = "JUPYTER_GPUMEM_DIR"
_FILE_SYSTEMS_IN_RAM = ("tmpfs", "ramfs")


def own(environment: Mapping[str, str] = os.environ) -> Path:
    """Return the package's own folder, which may not exist yet."""
    chosen = environment.get(FOLDER)
    if not chosen:
        chosen = platformdirs.user_cache_dir("jupyter-gpumem")
    return Path(chosen).expanduser().absolute()


def was_chosen_here() -> bool:
    """Whether this process set the folder itself, so that the next kernel will look elsewhere."""
    return os.environ.get(FOLDER) != own_process.environment_at_start().get(FOLDER)


def make(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def for_spilling() -> list[Path]:
    """Return the folders on disk that can take parked tensors, with the best first."""
    candidates = [own()]
    if not os.environ.get(FOLDER):
        # A home folder is often remote and under a quota, so the temporary folder is better.
        candidates.insert(0, Path(tempfile.gettempdir()))
    return [folder for folder in candidates if not _is_in_ram(folder)]


def free_space(folder: Path) -> int:
    """Return the free bytes on a folder's disk. The folder need not exist yet."""
    while not folder.exists() and folder != folder.parent:
        folder = folder.parent
    return shutil.disk_usage(folder).free


def _is_in_ram(folder: Path) -> bool:
    with first_use():
        import psutil

    mounts = psutil.disk_partitions(all=True)
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    folder = folder.resolve()
    for ancestor in (folder, *folder.parents):
        if ancestor in file_systems:
            return file_systems[ancestor] in _FILE_SYSTEMS_IN_RAM
    return False
