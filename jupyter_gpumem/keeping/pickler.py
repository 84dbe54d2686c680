"""A pickler that leaves storages, namespaces and shared objects out, as persistent ids."""

import enum
import functools
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

from ..heap.roots import RootProvider
from ..interpreter import libraries
from ..interpreter.objects import is_a, module_name, own_attributes
from ..pytorch import runtime
from . import archive, arrays, rebuild, reducers, torch_reducers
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

    @functools.cached_property
    def sentinels(self) -> dict[int, tuple[str, str]]:
        """Where each is in a library. It would not know a copy for its own."""
        found: dict[int, tuple[str, str]] = {}
        for module, contents in list(sys.modules.items()):
            attributes = own_attributes(contents)
            if libraries.is_library_file(str(attributes.get("__file__"))):
                items = list(attributes.items())
                found |= {id(each): (module, name) for name, each in items if _is_sentinel(each)}
        return found


def _is_sentinel(value: object) -> bool:
    return type(value) is object or module_name(type(value)) == "dataclasses"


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
        if found := self._our_reduction(value):
            return found
        found = super().reducer_override(value)
        if is_a(value, enum.EnumMeta) and found is not NotImplemented:
            return reducers.with_members(value, found)
        return found

    def _our_reduction(self, value: Any) -> reducers.Reduction | None:
        known = self._surroundings
        if _is_sentinel(value) and id(value) in known.sentinels:
            return rebuild.imported, known.sentinels[id(value)]
        if self._torch and is_a(value, self._torch.Tensor):
            self.drops_a_graph |= torch_reducers.has_graph(value)
        return (
            known.array_views.get(id(value))
            or reducers.of_python_object(value, known.ids)
            or (torch_reducers.of_torch_object(value) if self._torch else None)
            or (None if type(value) in self.dispatch_table else reducers.with_its_dict(value))
        )
