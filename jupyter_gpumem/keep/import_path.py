"""The folders that a new process needs in `sys.path`, to import what this one has imported."""

import os
import site
import sys
from pathlib import Path

from ..interpreter.libraries import is_users_module
from ..interpreter.objects import own_attributes


def users_folders() -> list[tuple[int, str]]:
    """Each with its place in `sys.path`. This Python's own folders are left out."""
    pythons_own = (
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.__file__),
    )
    folders = []
    for place, folder in enumerate(search_path()):
        if os.path.exists(folder) and not folder.startswith(pythons_own):
            folders.append((place, folder))
    return folders


def search_path() -> list[str]:
    """`sys.path`, and then the folders that the user's modules came from. The two differ once
    the working folder has changed."""
    folders = _absolute_path()
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("__") or not is_users_module(name):
            continue
        file = Path(own_attributes(module)["__file__"]).absolute()
        folder = file.parent.parent if file.stem == "__init__" else file.parent
        if str(folder) not in folders:
            folders.append(str(folder))
    return folders


def add_folders(folders: list[tuple[int, str]]) -> None:
    present = set(_absolute_path())
    for place, folder in folders:
        if folder not in present and os.path.exists(folder):
            sys.path.insert(place, folder)
            present.add(folder)


def _absolute_path() -> list[str]:
    folders = []
    for entry in sys.path:
        try:
            folders.append(os.path.abspath(entry))
        except (FileNotFoundError, TypeError):  # The working folder may have been deleted.
            continue
    return folders
