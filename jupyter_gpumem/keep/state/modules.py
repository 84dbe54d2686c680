"""Find what has changed inside modules, by comparing them with a fresh import, and put it back.

An object that belongs to a module comes back as that module's own, and not as a copy. If it has
changed, its contents are kept beside the variables, and `restore` puts them into it.
"""

import enum
import os
import random
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...interpreter.libraries import is_users_class, is_users_module
from ...interpreter.objects import (
    MISSING,
    ancestry,
    class_attribute,
    is_a,
    module_name,
    own_attributes,
    package_of,
    qualified_name,
    slots_of,
)
from ...pytorch import runtime
from ..pickling import arrays, reducers, values
from ..pickling.fingerprint import Fingerprinter, Summary
from ..pickling.values import Place
from .cell_code import CellCode

# The interpreter keeps the user's last result and last error in these.
_NOT_THE_MODULES_OWN = {("builtins", "_"), ("sys", "last_value"), ("sys", "last_exc")}
# After its magic number, a `.pyc` file has flags, and the time and the size of its source.
_BYTECODE_HEADER = struct.Struct("<4xIII")


class Change(NamedTuple):
    """A value to put back into a module."""

    place: Place
    value: Any  # This is a new object for the place or, if `refills`, contents for the old one.
    refills: bool
    replaces: tuple[str, ...]  # A value with one of these digests may be overwritten.


class _Treatment(enum.Enum):
    REFILL = enum.auto()  # The module's own object gets the kept contents.
    REPLACE = enum.auto()  # A copy takes the object's place in the module.
    COPY = enum.auto()  # The variables get a copy, and the library does not get it back.
    RESET = enum.auto()  # The object comes back as a fresh import has it, and the report says so.


class _Comparison(NamedTuple):
    now: Summary
    fresh: Summary | None  # This is None if a fresh import has no such value, or has failed.
    contents: Set[int]  # These are the ids of the objects in the value, and its storages' keys.


class ModuleState:
    """Surveys all imported modules, and then collects the changes that `compare` finds."""

    def __init__(self, code: CellCode) -> None:
        self._code = code
        self._compared: set[Place] = set()
        self._unchanged_in_users_modules: dict[Place, _Comparison] = {}
        self._never_compared = _ids_never_compared()
        self._patched: list[Place] = []  # A cell has put its own function into a library here.
        self._reset: list[Place] = []
        self.users_modules: list[str] = []
        self.users_places: list[Place] = []
        self.owned: dict[int, Place] = {}  # The objects with these ids are pickled as references.
        self.copied: set[int] = set()  # These ids have left `owned`, and are pickled in full.
        self.changes: dict[str, Change] = {}
        for name, module in values.imported_modules():
            if name != "__main__":
                self._survey(name, module)

    def not_yet_compared(self, places: Iterable[Place]) -> list[Place]:
        new = []
        for place in dict.fromkeys(places):
            if place not in self._compared and id(place.value()) not in self._never_compared:
                new.append(place)
        return new

    def compare(
        self, places: list[Place], fresh: dict[Place, Summary | None], fingerprinter: Fingerprinter
    ) -> None:
        """Note the changes at these places. `fresh` lacks those whose module failed to import."""
        self._compared.update(places)
        for place in places:
            value = place.value()
            if not self._may_have_changed(place, value, is_measured=place in fresh):
                continue
            now, contents = fingerprinter.summary_and_contents(value)
            comparison = _Comparison(now, fresh.get(place), contents)
            if comparison.now != comparison.fresh:
                self._note_change(place, comparison)
            elif is_users_module(place.module):
                self._unchanged_in_users_modules[place] = comparison

    def keep_what_is_shared(self, is_pickled: Callable[[int], bool]) -> bool:
        """Keep each unchanged value that a variable reaches into. Return whether there was any.

        An optimizer may have the weights of a module's model, which a fresh import would make anew.
        """
        shared = []
        for place, comparison in self._unchanged_in_users_modules.items():
            if any(is_pickled(key) for key in comparison.contents):
                shared.append(place)
        for place in shared:
            self._note_change(place, self._unchanged_in_users_modules.pop(place))
        return bool(shared)

    def not_kept(self, unwritten: Iterable[str]) -> list[str]:
        """Name the changes that will not come back. `unwritten` are libraries' lost values."""
        measured = [*map(str, self._patched), *map(str, self._reset), *unwritten]
        names = list(dict.fromkeys(measured))
        # A cell may say `nn.Module.forward` for `torch.nn.modules.module.Module.forward`.
        endings = {_last_two_words(name) for name in measured}
        kept = {*map(str, self.users_places), *self.changes}
        for full_name, as_typed in self._code.changes_in_modules.items():
            is_named_already = _last_two_words(full_name) in endings
            if not is_named_already and kept.isdisjoint(_dotted_prefixes(full_name)):
                names.append(as_typed)
        return names

    def _survey(self, name: str, module: ModuleType) -> None:
        is_users = is_users_module(name)
        if is_users:
            self.users_modules.append(name)
        for attribute, value in _data_in(module, name, is_users):
            if id(type(value)) in values.SCALARS and not is_users:
                continue
            place = Place(name, attribute)
            if is_users:
                self.users_places.append(place)
            elif _is_from_a_cell(value):
                self._patched.append(place)
                continue
            if not values.can_change(value) or place in _NOT_THE_MODULES_OWN:
                continue
            if is_users or not is_users_class(type(value)):
                earlier = self.owned.get(id(value))
                if earlier is None or _is_a_better_home(place, earlier, value):
                    self.owned[id(value)] = place

    def _may_have_changed(self, place: Place, value: Any, is_measured: bool) -> bool:
        if value is MISSING:
            return False
        if not is_users_module(place.module):
            return is_measured or _is_data(value)
        if id(value) in self.owned:  # The user's module may only have imported a library's object.
            return is_users_module(self.owned[id(value)].module)
        if place.name.rpartition(".")[2] in self._code.assigned_attributes:
            return True
        if _source_rebinds(place):
            return True
        # A user who has edited the file since the import wants its new constants.
        return is_measured and not _source_was_edited(place.module)

    def _note_change(self, place: Place, comparison: _Comparison) -> None:
        value = place.value()
        digests: tuple[str, ...] = (comparison.now.digest,)
        if comparison.fresh:
            digests += (comparison.fresh.digest,)
        treatment = self._treatment(place, value, comparison)
        if treatment is _Treatment.RESET:
            self._reset.append(place)
        elif treatment is _Treatment.REFILL:
            # This pair is a part of the format.
            contents = (values.container_items(value), dict(own_attributes(value)))
            self.changes[str(place)] = Change(place, contents, refills=True, replaces=digests)
        elif treatment is _Treatment.REPLACE:
            self.changes[str(place)] = Change(place, value, refills=False, replaces=digests)
            self._disown(place, value)
        else:
            self._disown(place, value)

    def _disown(self, place: Place, value: Any) -> None:
        if self.owned.get(id(value)) == place:
            del self.owned[id(value)]
            self.copied.add(id(value))

    def _treatment(self, place: Place, value: Any, comparison: _Comparison) -> _Treatment:
        fresh = comparison.fresh
        comes_with_the_import = fresh is not None and fresh.class_name == comparison.now.class_name
        if comes_with_the_import and self.owned.get(id(value)) == place and _can_be_refilled(value):
            return _Treatment.REFILL
        if is_users_module(place.module):
            return _Treatment.REPLACE
        if str(place) in self._code.changes_in_modules or _is_data(value):
            return _Treatment.COPY
        if comes_with_the_import:
            return _Treatment.RESET
        if _is_in_its_own_package(place, value):  # The library makes this singleton on demand.
            return _Treatment.REPLACE
        return _Treatment.COPY


def put_back(place: Place, kept: Any, refills: bool) -> None:
    """Undo a fresh import with the value of a `Change`."""
    if refills:
        _refill(place, *kept)
        return
    class_name, _, name = place.name.rpartition(".")
    if class_name:
        setattr(Place(place.module, class_name).value(), name, kept)
    else:
        setattr(sys.modules[place.module], name, kept)


def _refill(place: Place, items: list[Any], attributes: dict[str, Any]) -> None:
    value = place.value()
    if value is MISSING:
        raise AttributeError(f"{place} no longer exists")
    own_attributes(value).clear()
    own_attributes(value).update(attributes)
    values.refill(value, items)


def _can_be_refilled(value: Any) -> bool:
    """Whether the object's items and attributes are all that there is to it."""
    if slots_of(value):
        return False
    if values.is_container(value):
        return True
    cls = type(value)
    is_pure_python = all("__new__" not in own_attributes(base) for base in ancestry(cls)[:-1])
    return bool(cls.__dictoffset__) and is_pure_python and not reducers.classes_that_pickle(cls)


def _is_data(value: Any) -> bool:
    """Whether the object's value matters more than its identity."""
    torch = runtime.loaded()
    if torch and is_a(value, torch.Tensor, torch.nn.Module):
        return True
    return arrays.is_array(value) or type(value) is FunctionType


def _ids_never_compared() -> set[int]:
    """Return the ids of the libraries' objects that are constant, or are kept by other means."""
    numpys_generator = Place("numpy.random.mtrand", "_rand").value()
    objects = [os.environ, sys.path, sys.modules, vars(random)["_inst"], numpys_generator]
    torch = runtime.loaded()
    if torch:
        objects += [value for value in list(vars(torch).values()) if type(value) is torch.dtype]
        objects.append(torch.default_generator)
    return set(map(id, objects))


def _data_in(
    owner: object, module: str, is_users: bool, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield a module's data by dotted name, with that on its classes and on a user's functions."""
    for key, value in list(own_attributes(owner).items()):
        if type(key) is not str or key.startswith("__") or key == "_abc_impl":
            continue
        name = prefix + key
        if is_a(value, type) and module_name(value) == module:
            if qualified_name(value) == name:  # Any other name for the class is an alias.
                yield from _data_in(value, module, is_users, f"{name}.")
        elif _is_a_function_of(module, value):
            if is_users and not prefix:
                yield from _data_in(value, module, is_users, f"{name}.")
        elif prefix and _is_a_descriptor(value) and not _is_from_a_cell(value):
            continue
        elif not is_a(value, ModuleType):
            yield name, value


def _is_a_function_of(module: str, value: Any) -> bool:
    return type(value) is FunctionType and value.__module__ == module and not _is_from_a_cell(value)


def _is_a_descriptor(value: object) -> bool:
    return class_attribute(type(value), "__get__") is not MISSING


def _is_from_a_cell(value: Any) -> bool:
    return type(value) is FunctionType and value.__globals__.get("__name__") == "__main__"


def _is_a_better_home(place: Place, earlier: Place, value: Any) -> bool:
    """Prefer the shortest name in the package of the value's class, which is likeliest to last."""
    if not _is_in_its_own_package(place, value):
        return False
    if not _is_in_its_own_package(earlier, value):
        return True
    return str(place).count(".") < str(earlier).count(".")


def _is_in_its_own_package(place: Place, value: Any) -> bool:
    return place.module.partition(".")[0] == package_of(type(value))


def _source_rebinds(place: Place) -> bool:
    """Whether the module has a statement that gives this place a new value after the import."""
    try:
        source = Path(own_attributes(sys.modules[place.module])["__file__"]).read_bytes()
    except OSError:
        return False
    class_name, _, name = place.name.rpartition(".")
    if class_name:
        statement = rf"\.{re.escape(name)}\s*[-+*/|]?="
    else:
        statement = rf"\bglobal\b.*\b{re.escape(name)}\b"
    return re.search(statement.encode(), source) is not None


def _source_was_edited(module: str) -> bool:
    """Whether the module's file has changed since its import wrote the `.pyc` file."""
    attributes = own_attributes(sys.modules[module])
    try:
        with open(attributes["__cached__"], "rb") as file:
            has_a_hash, time, size = _BYTECODE_HEADER.unpack(file.read(_BYTECODE_HEADER.size))
        source = os.stat(attributes["__file__"])
    except (OSError, KeyError, TypeError, struct.error):
        return False
    return not has_a_hash and (time, size) != (int(source.st_mtime), source.st_size)


def _last_two_words(dotted_name: str) -> tuple[str, ...]:
    return tuple(dotted_name.split(".")[-2:])


def _dotted_prefixes(dotted_name: str) -> list[str]:
    """Return `a.b` and `a.b.c` for `a.b.c`."""
    words = dotted_name.split(".")
    return [".".join(words[:length]) for length in range(2, len(words) + 1)]
