"""What the user's import statements did, beyond binding names to modules, classes and functions."""

import ast
import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ..interpreter import libraries
from ..interpreter.objects import MISSING, is_a, own_attributes
from .reducers import is_importable, name_of_module


class Imports:
    """Read from the cells that were run."""

    def __init__(self, cells: Iterable[str], variables: dict[str, Any]) -> None:
        self.submodules: list[str] = []
        self.origins: dict[str, tuple[str, ...]] = {}  # of variables: a module, and a name in it
        for statement in _statements(cells):
            if isinstance(statement, ast.Import):
                names = [alias.name for alias in statement.names if "." in alias.name]
                for name in names:
                    if name in sys.modules and name not in self.submodules:
                        self.submodules.append(name)
            elif statement.module in sys.modules:
                self._note_names(statement.module, statement.names, variables)
        for name, value in variables.items():
            if is_a(value, ModuleType) and (module := name_of_module(value)):
                self.origins[name] = (module,)
            elif is_a(value, type, FunctionType) and is_importable(value):
                self.origins[name] = value.__module__, value.__qualname__

    def _note_names(self, module: str, aliases: list[ast.alias], variables: dict[str, Any]) -> None:
        """A library's object, such as `os.environ`, must not come back as a copy. That of the
        user's own module must, since they may have changed it."""
        contents = own_attributes(sys.modules[module])
        file = contents.get("__file__") or "<frozen"  # a built-in module has none
        if module == "__main__" or not libraries.is_library_file(file):
            return
        pairs = [(alias.asname or alias.name, alias.name) for alias in aliases]
        if pairs == [("*", "*")]:
            pairs = [(name, name) for name in contents.keys() & variables.keys()]
        for variable, name in pairs:
            if variables.get(variable, MISSING) is contents.get(name):
                self.origins[variable] = module, name


def _statements(cells: Iterable[str]) -> Iterator[ast.Import | ast.ImportFrom]:
    for cell in dict.fromkeys(cell for cell in cells if "import" in cell):
        nodes: list[ast.AST] = []
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes += ast.walk(ast.parse(cell))
        yield from (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))


def users_folders() -> list[tuple[int, str]]:
    """Those in `sys.path` that do not belong to this Python, with their places."""
    folders = [os.path.abspath(each) for each in sys.path if isinstance(each, str)]
    return [
        (place, folder)
        for place, folder in enumerate(folders)
        if os.path.isdir(folder) and not libraries.is_library_file(folder + os.sep)
    ]


def add_folders(folders: list[tuple[int, str]]) -> None:
    present = {os.path.abspath(each) for each in sys.path if isinstance(each, str)}
    for place, folder in folders:
        if folder not in present and os.path.isdir(folder):
            sys.path.insert(place, folder)
            present.add(folder)


def is_bound_to(value: object, origin: tuple[str, ...]) -> bool:
    """Whether an import in this process has already given a variable that same value."""
    if not origin or origin[0] not in sys.modules:
        return False
    found: object = sys.modules[origin[0]]
    for name in origin[1].split(".") if origin[1:] else ():
        found = own_attributes(found).get(name, MISSING)
    return value is found
