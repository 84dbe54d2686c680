"""The objects that modules have, as their globals or as attributes of their classes."""

import random
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..interpreter.libraries import is_users_class, is_users_module
from ..interpreter.objects import (
    MISSING,
    class_attribute,
    is_a,
    module_name,
    own_attributes,
    package_of,
    qualified_name,
)
from ..pytorch import runtime
from .reducers import SCALARS, is_importable, name_of_module

# The interpreter keeps the user's last result and last error in these.
_NOT_THE_MODULES_OWN = {("builtins", "_"), ("sys", "last_value"), ("sys", "last_exc")}


class Place(NamedTuple):
    """A module, and a dotted name in it."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def value(self) -> Any:
        """MISSING if there is none. It imports nothing, and runs none of the module's code."""
        found = sys.modules.get(self.module, MISSING)
        for name in self.name.split("."):
            found = own_attributes(found).get(name, MISSING)
        return found


class Survey:
    """One pass over all that is imported."""

    def __init__(self) -> None:
        self.owned: dict[int, Place] = {}  # by id: the objects that a copy could not stand in for
        self.users_modules: list[str] = []
        self.users: list[Place] = []  # where the user's own modules have data
        self.patched: list[Place] = []  # where a library has been given code from a cell
        for name, module in list(sys.modules.items()):
            if name != "__main__" and is_a(module, ModuleType) and name_of_module(module) == name:
                self._look_at(name, module)

    def _look_at(self, name: str, module: ModuleType) -> None:
        is_users = is_users_module(name)
        if is_users:
            self.users_modules.append(name)
        for attribute, value in _contents(name, module, is_users):
            if id(type(value)) in SCALARS and not is_users:
                continue
            place = Place(name, attribute)
            if is_users:
                self.users.append(place)
            elif _is_from_a_cell(value):
                self.patched.append(place)
                continue
            if not can_change(value) or place in _NOT_THE_MODULES_OWN:
                continue
            if is_users or not is_users_class(type(value)):
                self._note_owner(value, place)

    def _note_owner(self, value: Any, place: Place) -> None:
        """Of several places, that in its class's own package is the likeliest to last."""
        earlier = self.owned.get(id(value))
        if earlier is None or _distance(value, place) < _distance(value, earlier):
            self.owned[id(value)] = place


def is_imported(value: object, origin: tuple[str, ...]) -> bool:
    """Whether an import in this process has already given a variable that same value."""
    if len(origin) == 1:
        return value is sys.modules.get(origin[0], MISSING)
    return bool(origin) and value is Place(*origin).value()


def owner_at(module: str, class_name: str) -> Any:
    """The module itself if the name is empty."""
    return Place(module, class_name).value() if class_name else sys.modules[module]


def kept_with_the_process() -> set[int]:
    """The ids of the libraries' objects that cannot change, or whose state is the process's."""
    objects = [sys.modules["os"].environ, sys.path, sys.modules, vars(random)["_inst"]]
    objects.append(Place("numpy.random.mtrand", "_rand").value())
    if torch := runtime.loaded():
        objects += [value for value in list(vars(torch).values()) if type(value) is torch.dtype]
        objects.append(torch.default_generator)
    return set(map(id, objects))


def _contents(
    module: str, owner: object, is_users: bool, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Its data, and that of the classes that it defines. A user's function may have data too."""
    for key, value in _items(owner):
        name = prefix + key
        if is_a(value, type) and module_name(value) == module:
            if qualified_name(value) == name:  # Any other name for it is an alias.
                yield from _contents(module, value, is_users, f"{name}.")
        elif (
            type(value) is FunctionType
            and value.__module__ == module
            and not _is_from_a_cell(value)
        ):
            if is_users and not prefix:
                yield from _contents(module, value, is_users, f"{name}.")
        elif not is_a(value, ModuleType) and not (prefix and _is_a_method(value)):
            yield name, value


def _items(owner: object) -> Iterator[tuple[str, Any]]:
    for key, value in list(own_attributes(owner).items()):
        if type(key) is str and not key.startswith("__") and key != "_abc_impl":
            yield key, value


def _is_a_method(value: object) -> bool:
    """Or any other descriptor. One that a cell has put there does not count."""
    return class_attribute(type(value), "__get__") is not MISSING and not _is_from_a_cell(value)


def _is_from_a_cell(value: Any) -> bool:
    return type(value) is FunctionType and value.__globals__.get("__name__") == "__main__"


def can_change(value: Any) -> bool:
    """A copy is as good for what is hashed by its value, and code is found by its name."""
    cls = type(value)
    if is_a(value, type, ModuleType) or (cls is FunctionType and is_importable(value)):
        return False
    torch = runtime.loaded()
    if torch and is_a(value, torch.Tensor):
        return True
    hash_method = class_attribute(cls, "__hash__")
    return hash_method is None or hash_method is object.__hash__


def _distance(value: Any, place: Place) -> tuple[bool, int]:
    is_at_home = place.module.partition(".")[0] == package_of(type(value))
    if is_at_home:
        return False, str(place).count(".")
    return True, 0
