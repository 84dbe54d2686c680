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
    """Packages can be installed inside the standard library's folder too."""
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


def is_users_module(name: str | None) -> bool:
    """True for the cells and for the user's own files. A built-in module has no file."""
    if name == "__main__":
        return True
    file = _file_of(name or "")
    if not file.endswith(".py") or is_library_file(file):
        return False
    # A library may generate modules into a cache folder, as `torch.compile` does.
    return not is_library_file(_file_of(str(name).partition(".")[0]))


def _file_of(module: str) -> str:
    file = own_attributes(sys.modules.get(module)).get("__file__")
    return file if type(file) is str else ""


def is_users_class(cls: type) -> bool:
    return is_users_module(module_name(cls))


@functools.lru_cache(maxsize=8192)
def _was_installed(path: str) -> bool:
    """`pip install --target` and Colab put packages in folders of any name."""
    folder, name = os.path.split(path)
    if not name:
        return False
    return name in _installed_names(folder) or _was_installed(folder)


@functools.lru_cache(maxsize=8192)
def _installed_names(folder: str) -> frozenset[str]:
    """The files and folders that an installer's records list as put into this folder."""
    names: set[str] = set()
    try:
        for record in Path(folder).glob("*.dist-info/RECORD"):
            for line in record.read_text("utf-8", "replace").splitlines():
                installed_file = line.partition(",")[0]
                names.add(installed_file.partition("/")[0])
    except (OSError, ValueError):
        return frozenset()
    return frozenset(names)
