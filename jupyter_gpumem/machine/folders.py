"""Where this package may put large files of the user's."""

import os
import shutil
import tempfile
from pathlib import Path

import platformdirs
import psutil

from . import own_process

FOLDER = "JUPYTER_GPUMEM_DIR"
_IN_RAM = ("tmpfs", "ramfs")


def own() -> Path:
    """It may not exist yet."""
    chosen = os.environ.get(FOLDER) or platformdirs.user_cache_dir("jupyter-gpumem")
    return Path(chosen).expanduser().absolute()


def was_chosen_here() -> bool:
    """Whether this process has named the folder itself, so that the next will look elsewhere."""
    return os.environ.get(FOLDER) != own_process.environment_at_start().get(FOLDER)


def make(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def for_spilling() -> list[Path]:
    """The temporary folder comes first, since a home folder is often remote and under a quota."""
    folders = [own()] if os.environ.get(FOLDER) else [Path(tempfile.gettempdir()), own()]
    return [folder for folder in folders if not _is_in_ram(folder)]


def free_space(folder: Path) -> int:
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def _is_in_ram(folder: Path) -> bool:
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    mount = next((each for each in (folder, *folder.parents) if each in kinds), None)
    return mount is not None and kinds[mount] in _IN_RAM
