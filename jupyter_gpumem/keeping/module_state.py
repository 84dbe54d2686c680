"""What has changed inside modules, measured against a fresh import in the second process.

An object that a module has comes back as that module's own. If it has changed, its contents are
kept beside the variables, and `restore` puts them into it. If the fresh module has no such object,
that was put there later, and it is kept like any other. It goes back into its place if the module
is the user's, or if it is a library's own singleton.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from ..interpreter.libraries import is_users_module
from ..interpreter.objects import MISSING, ancestry, is_a, own_attributes, package_of, slots_of
from ..pytorch import runtime
from . import arrays, module_places, subclasses
from .fingerprint import Summary
from .module_places import Place, Survey

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, deque, set)


class Change(NamedTuple):
    """One value to put back."""

    place: Place
    value: Any  # The new object for the place or, if it refills, the contents of the old one.
    refills: bool
    replaces: tuple[str, ...]  # the digests of what it can overwrite with no loss
    is_users: bool


class ModuleState:
    """`compare` may add to `changes` and `not_kept`, and move ids from `owned` to `disowned`."""

    def __init__(self, assigned: Collection[str]) -> None:
        """`assigned` has the full names in libraries that a cell has changed."""
        self._assigned = assigned
        self._compared: set[Place] = set()
        self._exempt = module_places.kept_with_the_process()
        survey = Survey()
        self.users_places, self.patched, self.owned = survey.users, survey.patched, survey.owned
        self.disowned: set[int] = set()
        self.changes: dict[str, Change] = {}
        self.not_kept: list[Place] = []

    def not_yet_compared(self, places: Iterable[Place]) -> list[Place]:
        new = [place for place in dict.fromkeys(places) if place not in self._compared]
        return [place for place in new if id(place.value()) not in self._exempt]

    def compare(
        self,
        places: list[Place],
        fresh: dict[Place, Summary | None],
        summarise: Callable[[Any], Summary],
    ) -> None:
        """`fresh` lacks the places whose modules could not be imported."""
        self._compared.update(places)
        for place in places:
            value = place.value()
            if value is MISSING or self._is_a_librarys(value, place):
                continue
            if place not in fresh and not is_users_module(place.module) and not _is_data(value):
                continue
            present = summarise(value)
            if fresh.get(place) != present:
                self._note_change(place, value, present, fresh.get(place))

    def _is_a_librarys(self, value: Any, place: Place) -> bool:
        """The user's module has only imported it."""
        home = self.owned.get(id(value), place)
        return home != place and not is_users_module(home.module)

    def _note_change(self, place: Place, value: Any, now: Summary, fresh: Summary | None) -> None:
        replaces = (now.digest, fresh.digest) if fresh else (now.digest,)
        is_users = is_users_module(place.module)
        is_the_modules = fresh is not None and fresh.kind == now.kind
        is_its_home = self.owned.get(id(value)) == place
        if is_the_modules and is_its_home and can_be_refilled(value):
            self.changes[str(place)] = Change(place, contents_of(value), True, replaces, is_users)
            return
        is_made_on_demand = place.module.partition(".")[0] == package_of(type(value))
        if is_users or (is_made_on_demand and not is_the_modules):
            self.changes[str(place)] = Change(place, value, False, replaces, is_users)
        elif is_the_modules and str(place) not in self._assigned and not _is_data(value):
            self.not_kept.append(place)
            return
        if is_its_home:
            del self.owned[id(value)]
            self.disowned.add(id(value))


def can_be_refilled(value: Any) -> bool:
    """Whether its items and attributes are all that there is to it."""
    if is_a(value, *_CONTAINERS):
        return not slots_of(value)
    cls = type(value)
    is_pure_python = all("__new__" not in own_attributes(base) for base in ancestry(cls)[:-1])
    has_only_attributes = bool(cls.__dictoffset__) and not slots_of(value) and is_pure_python
    return has_only_attributes and not subclasses.classes_that_pickle(cls)


def contents_of(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """Its items and its attributes. This pair is a part of the format."""
    base = _container_of(value)
    if base is None:
        items = []
    elif is_a(value, dict):
        items = list(base.items(value))
    else:
        items = list(base.__iter__(value))
    attributes = own_attributes(value)
    return items, {} if attributes is value else dict(attributes)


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
    base = _container_of(value)
    if base is None:
        return
    base.clear(value)
    if is_a(value, dict):
        for key, item in items:
            base.__setitem__(value, key, item)
    elif base is set:
        base.update(value, items)
    else:
        base.extend(value, items)


def _container_of(value: Any) -> Any:
    return next((base for base in _CONTAINERS if is_a(value, base)), None)


def _is_data(value: Any) -> bool:
    """Its identity matters less than its value."""
    torch = runtime.loaded()
    if torch and is_a(value, torch.Tensor, torch.nn.Module):
        return True
    return arrays.is_array(value) or type(value) is FunctionType
