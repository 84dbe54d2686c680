"""A pickler that leaves raw data, namespaces and shared objects out, as persistent ids."""

import contextlib
import enum
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import cloudpickle

from ..holders.roots import RootProvider
from ..interpreter.libraries import is_users_class
from ..interpreter.objects import is_a, own_attributes
from ..pytorch import runtime
from . import archive, arrays, data, handles, rebuild, reducers, subclasses, torch_reducers
from .module_places import Place
from .reducers import Reduction, has_identity

PersistentId = tuple[Any, ...]

_DEEPEST = 3000


@dataclass
class Surroundings:
    """What a new process has its own of, and what is known of the variables as a whole."""

    ids: dict[int, PersistentId]
    owned: dict[int, Place] = field(default_factory=dict)  # objects that belong to a module
    array_views: dict[int, Reduction] = field(default_factory=dict)
    assigned_attributes: set[str] = field(default_factory=set)
    sticky_error: str | None = None


def ids_of_the_process(roots: RootProvider) -> dict[int, PersistentId]:
    ids: dict[int, PersistentId] = {}
    for name, module in list(sys.modules.items()):
        if is_a(module, ModuleType) and reducers.name_of_module(module) == name:
            ids[id(own_attributes(module))] = "globals", name
    ids[id(roots.namespace)] = ("namespace",)
    for label, value in roots.machinery().items():
        if value is not None:
            ids[id(value)] = "machinery", label
    return ids | _texts_of_the_standard_library() | _our_functions()


def _texts_of_the_standard_library() -> dict[int, PersistentId]:
    """It compares some by identity, as it does `argparse.SUPPRESS`. One that looks like a name is
    interned, and so may be the user's own text too."""
    ids: dict[int, PersistentId] = {}
    for module in sys.stdlib_module_names & sys.modules.keys() - {"site", "sysconfig"}:
        for name, text in list(own_attributes(sys.modules[module]).items()):
            is_a_constant = type(text) is str and name.isupper() and not name.startswith("_")
            if is_a_constant and len(text) > 1 and not f"_{text}".isidentifier():
                ids[id(text)] = "import", module, name
    return ids


def _our_functions() -> dict[int, PersistentId]:
    ids: dict[int, PersistentId] = {}
    for name, function in rebuild.BY_NAME.items():
        ids[id(function)] = "function", name
    return ids


@contextlib.contextmanager
def bounded_recursion() -> Iterator[None]:
    """Under a limit that the user has raised, pickle would overflow the C stack."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(min(limit, _DEEPEST))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class Reducer(cloudpickle.Pickler):  # type: ignore[misc]
    """Knows how each object is taken apart."""

    def __init__(self, file: Any, surroundings: Surroundings) -> None:
        super().__init__(file, protocol=archive.PROTOCOL)
        self._surroundings = surroundings
        self._torch = runtime.loaded()
        self.drops_a_graph = False

    def reduction(self, value: Any) -> Any:
        """What pickle would go by. A class or a function that is found by its name has none."""
        found = self.reducer_override(value)
        if found is not NotImplemented:
            return found
        if is_a(value, *reducers.PICKLED_BY_NAME):
            return ()
        if type(value) in self.dispatch_table:
            return self.dispatch_table[type(value)](value)
        return value.__reduce_ex__(archive.PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        found = self._of_special_object(value)
        if found is None and not is_a(value, *reducers.PICKLED_BY_NAME):
            found = self._of_instance(value)
        if found is not None:
            return found
        found = super().reducer_override(value)
        if is_a(value, enum.EnumMeta) and found is not NotImplemented:
            return reducers.with_members(value, found)
        return found

    def _of_special_object(self, value: Any) -> Reduction | None:
        known = self._surroundings
        if self._torch and is_a(value, self._torch.Tensor):
            self.drops_a_graph |= torch_reducers.has_graph(value)
        found = known.array_views.get(id(value)) or reducers.of_python_object(value, known.ids)
        if found is None and arrays.is_array(value):
            found = arrays.reduction(value)
        if found is None and self._torch:
            found = torch_reducers.of_torch_object(value, known.sticky_error)
        return found

    def _of_instance(self, value: Any) -> Any:
        cls = type(value)
        if cls in self.dispatch_table:
            return None
        if resource := handles.resource_of(value):
            raise pickle.PicklingError(f"it stands for {resource}, or has something that does")
        if is_users_class(cls):
            if subclasses.pickles_itself(cls):
                return subclasses.reduction_by_the_user(value)
            if found := subclasses.reduction(value):
                return found
        return reducers.of_instance(value, self._surroundings.assigned_attributes)


class Pickler(Reducer):
    """`on_object` gives an object's persistent id, or None to have it pickled here. `on_data`
    gives the number of a storage or a buffer."""

    def __init__(
        self,
        file: Any,
        surroundings: Surroundings,
        on_object: Callable[[Any], PersistentId | None],
        on_data: Callable[[Any], int],
    ) -> None:
        super().__init__(file, surroundings)
        self._on_object, self._on_data = on_object, on_data
        self.places: set[Place] = set()  # of the modules' objects that it has referred to

    def persistent_id(self, value: Any) -> PersistentId | None:
        cls = type(value)
        if cls is int or cls is float:  # Most calls end here.
            return None
        known = self._surroundings.ids.get(id(value))
        if known or not has_identity(value):
            return known
        if place := self._surroundings.owned.get(id(value)):
            self.places.add(place)
            return "import", *place
        if cls is dict or cls is list or cls is tuple:
            return self._on_object(value)
        if cls is arrays.Buffer:
            return "buffer", self._on_data(value)
        if cls is pickle.PickleBuffer and data.size_of(value) >= arrays.LARGE:
            return "buffer", self._on_data(value)
        if self._torch and is_a(value, self._torch.UntypedStorage):
            torch_reducers.check_storage(value, self._surroundings.sticky_error)
            return "storage", self._on_data(value)
        if self._torch and cls is self._torch.device and _names_a_gpu(value):
            return "gpu", value.index
        return self._on_object(value)


def _names_a_gpu(device: Any) -> bool:
    return device.type == "cuda" and device.index is not None
