"""The pickler. It writes persistent ids in place of raw data, namespaces and shared objects.

`Reader._find` turns each kind of persistent id back into an object.
"""

import enum
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import cloudpickle

from ...holders.roots import RootProvider
from ...interpreter.objects import is_a, own_attributes
from ...pytorch import runtime
from . import arrays, raw_data, rebuild, reducers, torch_reducers
from .archive import PICKLE_PROTOCOL
from .reducers import Reduction
from .values import Place, has_identity, imported_modules

PersistentId = tuple[Any, ...]

_HIGHEST_RECURSION_LIMIT = 3000


@dataclass
class Surroundings:
    """What a pickler must know beyond the value that it pickles. Each dict's keys are ids."""

    ids: dict[int, PersistentId]  # A new process has its own of each of these objects.
    owned: dict[int, Place] = field(default_factory=dict)  # These objects belong to modules.
    array_views: dict[int, Reduction] = field(default_factory=dict)
    assigned_attributes: set[str] = field(default_factory=set)
    sticky_error: str | None = None


def ids_of_the_process(roots: RootProvider) -> dict[int, PersistentId]:
    """Give a persistent id to each object that every process has, such as a module's globals."""
    ids: dict[int, PersistentId] = {}
    for name, module in imported_modules():
        ids[id(own_attributes(module))] = ("globals", name)
    ids[id(roots.namespace)] = ("namespace",)
    for label, value in roots.machinery().items():
        if value is not None:
            ids[id(value)] = ("machinery", label)
    ids.update(_ids_of_standard_strings())
    for name, function in rebuild.BY_NAME.items():
        ids[id(function)] = ("function", name)
    return ids


def _ids_of_standard_strings() -> dict[int, PersistentId]:
    """The standard library compares some strings by identity, such as `argparse.SUPPRESS`."""
    ids: dict[int, PersistentId] = {}
    standard_modules = sys.stdlib_module_names & sys.modules.keys()
    for module in standard_modules - {"site", "sysconfig"}:
        for name, text in list(own_attributes(sys.modules[module]).items()):
            is_a_constant = type(text) is str and name.isupper() and not name.startswith("_")
            if is_a_constant and not _may_be_interned(text):
                ids[id(text)] = ("import", module, name)
    return ids


def _may_be_interned(text: str) -> bool:
    """Whether Python may use this same object for an equal string of the user's."""
    return len(text) <= 1 or f"_{text}".isidentifier()


class Reducer(cloudpickle.Pickler):  # type: ignore[misc]
    """Chooses how each object is taken apart."""

    def __init__(self, file: Any, surroundings: Surroundings) -> None:
        super().__init__(file, protocol=PICKLE_PROTOCOL)
        self._surroundings = surroundings
        self._torch = runtime.loaded()
        self.drops_a_graph = False

    def reduction(self, value: Any) -> Any:
        """Return the reduction that pickling would use. It is empty for what is found by name."""
        reduction = self.reducer_override(value)
        if reduction is not NotImplemented:
            return reduction
        if is_a(value, type, FunctionType):
            return ()
        if type(value) in self.dispatch_table:
            return self.dispatch_table[type(value)](value)
        return value.__reduce_ex__(PICKLE_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        reduction = self._of_special_object(value)
        if reduction is None and self._is_an_ordinary_object(value):
            reduction = reducers.of_instance(value, self._surroundings.assigned_attributes)
        if reduction is not None:
            return reduction
        reduction = super().reducer_override(value)
        if is_a(value, enum.EnumMeta) and reduction is not NotImplemented:
            return reducers.with_enum_members(value, reduction)
        return reduction

    def _of_special_object(self, value: Any) -> Reduction | None:
        surroundings = self._surroundings
        if self._torch and is_a(value, self._torch.Tensor) and torch_reducers.has_graph(value):
            self.drops_a_graph = True
        reduction = surroundings.array_views.get(id(value))
        if reduction is None:
            reduction = reducers.of_python_object(value, surroundings.ids)
        if reduction is None and arrays.is_array(value):
            reduction = arrays.reduction(value)
        if reduction is None and self._torch:
            reduction = torch_reducers.of_torch_object(value, surroundings.sticky_error)
        return reduction

    def _is_an_ordinary_object(self, value: Any) -> bool:
        return not is_a(value, type, FunctionType) and type(value) not in self.dispatch_table


class Pickler(Reducer):
    """Pickles a value, and tells its caller of each object and each source of raw data in it.

    `on_object` returns the object's persistent id, or None to have the object pickled here.
    `on_data` returns the number of the member that will hold the data.
    """

    def __init__(
        self,
        file: Any,
        surroundings: Surroundings,
        on_object: Callable[[Any], PersistentId | None],
        on_data: Callable[[Any], int],
    ) -> None:
        super().__init__(file, surroundings)
        self._on_object = on_object
        self._on_data = on_data
        self.places: set[Place] = set()  # The pickle refers to the modules' objects at these.

    def dump(self, value: Any) -> None:
        # Under a recursion limit that the user has raised, pickle would overflow the C stack.
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(min(limit, _HIGHEST_RECURSION_LIMIT))
        try:
            super().dump(value)
        finally:
            sys.setrecursionlimit(limit)

    def persistent_id(self, value: Any) -> PersistentId | None:
        # Pickle calls this for every reference, so the commonest classes come first.
        cls = type(value)
        if cls is int or cls is float:
            return None
        known_id = self._surroundings.ids.get(id(value))
        if known_id:
            return known_id
        if not has_identity(value):
            return None
        place = self._surroundings.owned.get(id(value))
        if place:
            self.places.add(place)
            return "import", *place
        if cls is dict or cls is list or cls is tuple:
            return self._on_object(value)
        if cls is arrays.Buffer:
            return "buffer", self._on_data(value)
        if cls is pickle.PickleBuffer and raw_data.size_of(value) >= arrays.LARGE:
            return "buffer", self._on_data(value)
        if self._torch and is_a(value, self._torch.UntypedStorage):
            torch_reducers.check_storage(value, self._surroundings.sticky_error)
            return "storage", self._on_data(value)
        if self._torch and cls is self._torch.device and _names_a_gpu(value):
            return "gpu", value.index
        return self._on_object(value)


def _names_a_gpu(device: Any) -> bool:
    return device.type == "cuda" and device.index is not None
