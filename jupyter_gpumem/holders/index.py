"""Record what a walk meets: every object, its kind, and the references to it."""

import enum
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from ..interpreter.objects import has_references, is_importable, module_name
from ..pytorch import autograd, tensors
from ..pytorch.moved import MovedBlocks
from .roots import Root

NO_PARENT = 0  # This is the parent of an object that was not reached through a Python reference.


@dataclass
class HeapIndex:
    """The objects that a walk has met, and the references between them.

    `objects` keeps them alive, so that no `id` is reused. It must be our only reference to each
    object, because their reference counts are checked afterwards.
    """

    fences: set[int] = field(default_factory=set)  # A walk does not enter these nodes.
    objects: dict[int, Any] = field(default_factory=dict)
    roots: dict[int, Root] = field(default_factory=dict)
    # Most objects have one parent, and a list for each would double the memory of a walk.
    first_parent: dict[int, int] = field(default_factory=dict)
    more_parents: dict[int, list[int]] = field(default_factory=dict)
    native_parents: dict[int, list[int]] = field(default_factory=dict)  # These refer from C++.

    # Both of these have an entry for each tensor and each storage on a GPU.
    block_of: dict[int, int] = field(default_factory=dict)
    storage_of: dict[int, int] = field(default_factory=dict)
    tensors: set[int] = field(default_factory=set)
    special_tensors: set[int] = field(default_factory=set)  # These are sparse or subclassed, say.
    tensors_with_graphs: set[int] = field(default_factory=set)
    base_of: dict[int, int] = field(default_factory=dict)  # This maps a view to its base.
    gradient_of: dict[int, int] = field(default_factory=dict)  # This maps a gradient to its tensor.
    autograd_nodes: set[int] = field(default_factory=set)
    # The reference counts of these nodes are not checked, because they include short-lived
    # references that no walk finds. Printing a traceback leaves garbage that refers to its frames.
    uncounted: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        for own_container in vars(self).values():
            self.fences.add(id(own_container))

    def parents_of(self, node: int) -> list[int]:
        """Return the node's parents, with one entry for each reference."""
        first = self.first_parent.get(node, NO_PARENT)
        parents = [] if first == NO_PARENT else [first]
        if node in self.more_parents:
            parents += self.more_parents[node]
        if node in self.native_parents:
            parents += self.native_parents[node]
        return parents


class Kind(enum.IntEnum):
    """How a walk treats an object."""

    LEAF = enum.auto()  # The object refers to nothing, like a number or a string.
    CONTAINER = enum.auto()  # The collector lists all that the object refers to.
    CLASS = enum.auto()
    NUMPY_ARRAY = enum.auto()
    TENSOR = enum.auto()
    STORAGE = enum.auto()
    AUTOGRAD_NODE = enum.auto()


class Kinds:
    """Classifies objects by type alone, so that no `__class__`, `__hash__` or `__eq__` runs."""

    def __init__(self, index: HeapIndex) -> None:
        self._index = index
        self._array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._by_id: dict[int, Kind] = {}
        # This table is faster. It omits the user's classes, whose reference counts are checked.
        self.by_class: dict[type, Kind] = {}

    def of(self, value: object) -> Kind:
        kind = self._by_id.get(id(type(value)))
        if kind is None:
            return self.of_class(type(value))
        return kind

    def of_class(self, cls: type) -> Kind:
        if id(cls) not in self._by_id:
            self._index.objects[id(cls)] = cls
            self._by_id[id(cls)] = self._classify(cls)
            if type(cls) is type and (module_name(cls) == "builtins" or is_importable(cls)):
                self.by_class[cls] = self._by_id[id(cls)]
        return self._by_id[id(cls)]

    def _classify(self, cls: type) -> Kind:
        if issubclass(cls, tensors.reader().tensor_type):
            return Kind.TENSOR
        if issubclass(cls, tensors.reader().storage_type):
            return Kind.STORAGE
        if autograd.reader().is_node_type(cls):
            return Kind.AUTOGRAD_NODE
        if self._array_type and issubclass(cls, self._array_type):
            return Kind.NUMPY_ARRAY
        if issubclass(cls, type):
            return Kind.CLASS
        if has_references(cls):
            return Kind.CONTAINER
        return Kind.LEAF

    def is_numeric_array(self, value: Any) -> bool:
        return type(value) is self._array_type and not value.dtype.hasobject

    def held_by_array(self, array: Any) -> list[Any]:
        """Return the objects that a NumPy array refers to, which the collector cannot see."""
        ndarray = self._array_type
        dtype = ndarray.dtype.__get__(array)
        if not dtype.hasobject:
            return []
        base = ndarray.base.__get__(array)
        if base is not None:
            return [base]
        if dtype.names:
            return [ndarray.tolist(array)]
        return list(ndarray.flat.__get__(array))


class NativeEdges:
    """Indexes what the collector cannot see: each tensor's block, and references in PyTorch's C++.

    `blocks` is None where the allocator has no map of blocks. Every GPU address then counts.
    """

    def __init__(
        self, index: HeapIndex, blocks: Container[int] | None, moved: MovedBlocks | None
    ) -> None:
        self._index = index
        self._blocks = blocks
        self._reader = tensors.reader()
        self._locator = moved or self._reader

    def add_tensor(self, node: int, tensor: Any, referents: list[Any]) -> list[Any]:
        """Index a tensor, and return the base, graph and gradient that it owns in C++."""
        index = self._index
        reader = self._reader
        try:
            base = reader.base(tensor)
        except RuntimeError:  # In older PyTorch, another thread may still be building the tensor.
            return []
        index.tensors.add(node)
        storage = self._locator.gpu_storage(tensor)
        if storage is None:
            self._add_sparse_storages(node, tensor)
        else:
            self.add_storage(node, storage)
            if not reader.is_ordinary(tensor):
                index.special_tensors.add(node)

        owned = []
        if base is not None:
            index.base_of[node] = id(base)
            owned.append(base)
            if reader.grad_fn(base) is not None:  # A view made under no_grad has no grad_fn itself.
                index.tensors_with_graphs.add(node)
        grad_fn = reader.grad_fn(tensor)
        if grad_fn is not None:
            index.tensors_with_graphs.add(node)
            # The collector does see a custom function's node when the tensor is its only owner.
            if id(grad_fn) not in map(id, referents):
                owned.append(grad_fn)
        gradient = reader.grad(tensor)
        if gradient is not None:
            index.gradient_of[id(gradient)] = node
            owned.append(gradient)
        for child in owned:
            self._add_edge(node, child)
        return owned

    def add_storage(self, node: int, storage: Any) -> None:
        """Record the block of `node`, which is the storage itself or a tensor that uses it."""
        address = self._locator.address(storage)
        if address and (self._blocks is None or address in self._blocks):
            self._index.block_of[node] = address
            self._index.storage_of[node] = id(storage)
            self._index.objects[id(storage)] = storage

    def add_autograd_node(self, node: int, value: Any, referents: list[Any]) -> list[Any]:
        """Return what the node owns in C++. What its hooks have packed is added to `referents`."""
        self._index.autograd_nodes.add(node)
        contents = autograd.reader().contents(value)
        referents += contents.packed
        for child in contents.owned:
            self._add_edge(node, child)
        return contents.owned

    def _add_sparse_storages(self, node: int, tensor: Any) -> None:
        """A node has at most one block, so each storage of a sparse tensor gets its own node."""
        for storage in self._reader.sparse_storages(tensor):
            self._index.special_tensors.add(node)
            stand_in = object()
            self._index.objects[id(stand_in)] = stand_in
            self._add_edge(node, stand_in)
            self.add_storage(id(stand_in), storage)

    def _add_edge(self, parent: int, child: object) -> None:
        self._index.native_parents.setdefault(id(child), []).append(parent)
