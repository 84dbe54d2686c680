"""A pickler that leaves storages, namespaces and shared objects out, as persistent ids."""

import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

from ..heap.roots import RootProvider
from ..interpreter.objects import is_a, own_attributes
from ..pytorch import runtime
from . import archive, arrays, rebuild, reducers
from .imports import Imports

PersistentId = tuple[Any, ...]

_NO_IDENTITY = {int, float, complex, bool, type(None)}
_LONG = 4096  # a string of this length is worth sharing


class Surroundings:
    """What a new process has its own of, and what is known of the variables as a whole."""

    def __init__(self, roots: RootProvider, variables: dict[str, Any], imports: Imports) -> None:
        self.ids: dict[int, PersistentId] = {}
        for name, module in list(sys.modules.items()):
            if is_a(module, ModuleType) and reducers.name_of_module(module) == name:
                self.ids[id(own_attributes(module))] = "globals", name
        self.ids[id(roots.namespace)] = ("namespace",)
        for label, value in roots.machinery().items():
            if value is not None:
                self.ids[id(value)] = "machinery", label
        self.ids |= {id(each): ("function", name) for name, each in rebuild.BY_NAME.items()}
        for name, origin in imports.origins.items():
            if has_identity(variables[name]):
                self.ids.setdefault(id(variables[name]), ("import", *origin))
        self.array_views = arrays.views_among(variables.values())


def has_identity(value: object) -> bool:
    cls = type(value)
    if cls is str or cls is bytes:
        return len(value) >= _LONG  # type: ignore[arg-type]
    return type(cls) is not type or cls not in _NO_IDENTITY


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`on_object` and `on_storage` give the persistent id of each, or None to pickle it here."""

    def __init__(
        self,
        file: Any,
        surroundings: Surroundings,
        on_object: Callable[[Any], PersistentId | None],
        on_storage: Callable[[Any], PersistentId],
    ) -> None:
        super().__init__(file, protocol=archive.PROTOCOL)
        self._surroundings, self._on_object, self._on_storage = surroundings, on_object, on_storage
        self._torch = runtime.loaded()
        self.drops_a_graph = False

    def persistent_id(self, value: Any) -> PersistentId | None:
        if not has_identity(value):
            return None
        if known := self._surroundings.ids.get(id(value)):
            return known
        if self._torch and is_a(value, self._torch.UntypedStorage):
            if value.device.type not in ("cpu", "cuda"):
                raise pickle.PicklingError(f"it has a storage on {value.device}")
            return self._on_storage(value)
        return self._on_object(value)

    def reducer_override(self, value: Any) -> Any:
        found = self._surroundings.array_views.get(id(value))
        found = found or reducers.of_python_object(value, self._surroundings.ids)
        if self._torch and not found:
            found = reducers.of_torch_object(value)
            self.drops_a_graph |= is_a(value, self._torch.Tensor) and reducers.has_graph(value)
        return found or super().reducer_override(value)
