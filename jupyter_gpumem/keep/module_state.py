"""What has changed inside modules, measured against a fresh import in the second process.

An object that a module has comes back as that module's own. If it has changed, its contents are
kept beside the variables, and `restore` puts them into it.
"""

import enum
from collections.abc import Callable, Iterable, Set
from types import FunctionType
from typing import Any, NamedTuple

from ..interpreter.libraries import is_users_module
from ..interpreter.objects import MISSING, ancestry, is_a, own_attributes, package_of, slots_of
from ..pytorch import runtime
from . import arrays, contents, module_places, module_source, subclasses
from .cell_code import CellCode
from .fingerprint import Fingerprinter, Summary
from .module_places import Place, Survey


class Change(NamedTuple):
    """One value to put back."""

    place: Place
    value: Any  # The new object for the place or, if it refills, the contents of the old one.
    refills: bool
    replaces: tuple[str, ...]  # the digests of what it can overwrite with no loss


class _Treatment(enum.Enum):
    REFILL = enum.auto()  # The module's own object gets the kept contents.
    REPLACE = enum.auto()  # A copy takes its place in the module.
    COPY = enum.auto()  # It is the user's, and the library does not get it back.
    RESET = enum.auto()  # It comes back as a fresh import has it, and the report says so.


class _Comparison(NamedTuple):
    now: Summary
    fresh: Summary | None  # None if a fresh import has no such value, or has failed
    insides: Set[int]


class ModuleState:
    """An object stays in `owned` for as long as it is to be pickled as its module's own."""

    def __init__(self, code: CellCode) -> None:
        self._code = code
        self._compared: set[Place] = set()
        self._unchanged: dict[Place, _Comparison] = {}  # in the user's modules
        self._exempt = module_places.kept_with_the_process()
        survey = Survey()
        self.users_modules, self.users_places = survey.users_modules, survey.users
        self.patched, self.owned = survey.patched, survey.owned
        self.copied: set[int] = set()  # the ids that have left `owned`
        self.changes: dict[str, Change] = {}
        self.reset: list[Place] = []

    def not_yet_compared(self, places: Iterable[Place]) -> list[Place]:
        new = [place for place in dict.fromkeys(places) if place not in self._compared]
        return [place for place in new if id(place.value()) not in self._exempt]

    def compare(
        self, places: list[Place], fresh: dict[Place, Summary | None], fingerprinter: Fingerprinter
    ) -> None:
        """`fresh` lacks the places whose modules could not be imported."""
        self._compared.update(places)
        for place in places:
            value = place.value()
            if not self._may_have_changed(place, value, is_measured=place in fresh):
                continue
            now, insides = fingerprinter.summary(value)
            comparison = _Comparison(now, fresh.get(place), insides)
            if comparison.now != comparison.fresh:
                self._note_change(place, comparison)
            elif is_users_module(place.module):
                self._unchanged[place] = comparison

    def keep_what_is_shared(self, is_pickled: Callable[[int], bool]) -> bool:
        """An optimizer may have the weights of a module's model, which a fresh import would make
        anew. So that model is kept too. Returns whether there was any such value."""
        shared = [
            place for place, found in self._unchanged.items() if any(map(is_pickled, found.insides))
        ]
        for place in shared:
            self._note_change(place, self._unchanged.pop(place))
        return bool(shared)

    def _may_have_changed(self, place: Place, value: Any, is_measured: bool) -> bool:
        if value is MISSING:
            return False
        if not is_users_module(place.module):
            return is_measured or _is_data(value)
        if id(value) in self.owned:  # If it is a library's, this module has only imported it.
            return is_users_module(self.owned[id(value)].module)
        if place.name.rpartition(".")[2] in self._code.assigned_attributes:
            return True
        return module_source.rebinds(place) or (
            is_measured and not module_source.was_edited(place.module)
        )

    def _note_change(self, place: Place, comparison: _Comparison) -> None:
        value = place.value()
        treatment = self._treatment(place, value, comparison)
        digests = tuple(summary.digest for summary in (comparison.now, comparison.fresh) if summary)
        if treatment is _Treatment.RESET:
            self.reset.append(place)
        elif treatment is _Treatment.REFILL:
            self.changes[str(place)] = Change(place, _contents_of(value), True, digests)
        else:
            if treatment is _Treatment.REPLACE:
                self.changes[str(place)] = Change(place, value, False, digests)
            if self.owned.get(id(value)) == place:
                del self.owned[id(value)]
                self.copied.add(id(value))

    def _treatment(self, place: Place, value: Any, comparison: _Comparison) -> _Treatment:
        comes_with_the_import = comparison.fresh and comparison.fresh.kind == comparison.now.kind
        if comes_with_the_import and self.owned.get(id(value)) == place and _can_be_refilled(value):
            return _Treatment.REFILL
        if is_users_module(place.module):
            return _Treatment.REPLACE
        if str(place) in self._code.changes_in_modules or _is_data(value):
            return _Treatment.COPY
        if comes_with_the_import:
            return _Treatment.RESET
        is_a_singleton = place.module.partition(".")[0] == package_of(type(value))
        return _Treatment.REPLACE if is_a_singleton else _Treatment.COPY


def put_back(place: Place, kept: Any, refills: bool) -> None:
    if not refills:
        owner, _, name = place.name.rpartition(".")
        setattr(module_places.owner_at(place.module, owner), name, kept)
        return
    value, (items, attributes) = place.value(), kept
    if value is MISSING:
        raise AttributeError(f"{place} no longer exists")
    own_attributes(value).clear()
    own_attributes(value).update(attributes)
    contents.refill(value, items)


def _contents_of(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """This pair is a part of the format."""
    return contents.items(value), dict(own_attributes(value))


def _can_be_refilled(value: Any) -> bool:
    """Whether its items and attributes are all that there is to it."""
    if slots_of(value):
        return False
    if contents.is_container(value):
        return True
    cls = type(value)
    is_pure_python = all("__new__" not in own_attributes(base) for base in ancestry(cls)[:-1])
    return bool(cls.__dictoffset__) and is_pure_python and not subclasses.classes_that_pickle(cls)


def _is_data(value: Any) -> bool:
    """Its identity matters less than its value."""
    torch = runtime.loaded()
    if torch and is_a(value, torch.Tensor, torch.nn.Module):
        return True
    return arrays.is_array(value) or type(value) is FunctionType
