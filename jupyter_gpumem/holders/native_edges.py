"""What the collector cannot see: a tensor's block, and the references in PyTorch's C++ side."""

from collections.abc import Container
from typing import Any

from ..pytorch import autograd, tensors
from ..pytorch.moved import MovedBlocks
from .index import HeapIndex


class NativeEdges:
    """Adds them to the index. Each method returns the objects that it found, to be walked next."""

    def __init__(
        self, index: HeapIndex, blocks: Container[int] | None, moved: MovedBlocks | None
    ) -> None:
        self._index, self._reader = index, tensors.reader()
        self._locator = moved or self._reader
        self._blocks = blocks  # None where the allocator has no map: then any GPU address counts

    def of_tensor(self, node: int, tensor: Any, referents: list[Any]) -> list[Any]:
        index, reader = self._index, self._reader
        try:
            base = reader.base(tensor)
        except RuntimeError:  # In older PyTorch, another thread may still be building it.
            return []
        index.tensors.add(node)
        if (storage := self._locator.gpu_storage(tensor)) is not None:
            self.of_storage(node, storage)
            if not reader.is_ordinary(tensor):
                index.special_tensors.add(node)
        else:
            self._of_sparse_tensor(node, tensor)
        owned = []
        if base is not None:
            index.base_of[node] = id(base)
            owned.append(base)
            if reader.grad_fn(base) is not None:  # a view made under no_grad has none of its own
                index.tensors_with_graphs.add(node)
        if (grad_fn := reader.grad_fn(tensor)) is not None:
            index.tensors_with_graphs.add(node)
            # The collector does see a custom function's node when the tensor is its only owner.
            if not any(each is grad_fn for each in referents):
                owned.append(grad_fn)
        if (grad := reader.grad(tensor)) is not None:
            index.gradient_of[id(grad)] = node
            owned.append(grad)
        for child in owned:
            self._add_edge(node, child)
        return owned

    def of_storage(self, node: int, storage: Any) -> None:
        """`node` is the storage itself, or a tensor that uses it."""
        address = self._locator.address(storage)
        if address and (self._blocks is None or address in self._blocks):
            self._index.block_of[node] = address
            self._index.storage_of[node] = id(storage)
            self._index.objects[id(storage)] = storage

    def of_autograd_node(self, node: int, value: Any, referents: list[Any]) -> list[Any]:
        self._index.autograd_nodes.add(node)
        contents = autograd.reader().contents(value)
        referents += contents.packed
        for child in contents.owned:
            self._add_edge(node, child)
        return contents.owned

    def _of_sparse_tensor(self, node: int, tensor: Any) -> None:
        """A node has one block at most, so each of the several storages gets a node to itself."""
        for storage in self._reader.sparse_storages(tensor):
            self._index.special_tensors.add(node)
            part = object()
            self._index.objects[id(part)] = part
            self._add_edge(node, part)
            self.of_storage(id(part), storage)

    def _add_edge(self, parent: int, child: object) -> None:
        self._index.native_parents.setdefault(id(child), []).append(parent)
