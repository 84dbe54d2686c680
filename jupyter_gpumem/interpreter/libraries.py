"""Tell the code of installed libraries from the user's own."""

import functools
import os
import sys
from pathlib import Path

from .objects import module_name, own_attributes

OUR_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_library_file(path: str) -> bool:
    if "site-packages" in path or "dist-packages" in path:
        return True
    if path.startswith((OUR_PACKAGE, _STANDARD_LIBRARY, "<frozen")):
        return True
    return os.path.isabs(path) and _was_installed(path)


def is_standard_file(path: str) -> bool:
    """Whether a file is in the standard library, and not in a package installed below it."""
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


def is_users_module(name: str | None) -> bool:
    """Whether a module is the notebook or one of the user's own files."""
    if name is None:
        return False
    if name == "__main__":
        return True
    file = _file_of(name)
    if not file.endswith(".py") or is_library_file(file):
        return False
    # A library may generate modules into a cache folder, as `torch.compile` does.
    package = name.partition(".")[0]
    return not is_library_file(_file_of(package))


def is_users_class(cls: type) -> bool:
    return is_users_module(module_name(cls))


def _file_of(module: str) -> str:
    """Return the path of an imported module, which is empty for a built-in one."""
    file = own_attributes(sys.modules.get(module)).get("__file__")
    if type(file) is str:
        return file
    return ""


@functools.lru_cache(maxsize=8192)
def _was_installed(path: str) -> bool:
    """Whether an installer put this file, or a folder above it, in place.

    `pip install --target` and Colab put packages in folders of any name.
    """
    folder, name = os.path.split(path)
    if not name:
        return False
    return name in _installed_names(folder) or _was_installed(folder)


@functools.lru_cache(maxsize=8192)
def _installed_names(folder: str) -> frozenset[str]:
    """Return the names in this folder that an installer's RECORD files list."""
    names: set[str] = set()
    try:
        for record in Path(folder).glob("*.dist-info/RECORD"):
            for line in record.read_text("utf-8", "replace").splitlines():
                installed_file = line.partition(",")[0]
                names.add(installed_file.partition("/")[0])
    except (OSError, ValueError):
        return frozenset()
    return frozenset(names)
