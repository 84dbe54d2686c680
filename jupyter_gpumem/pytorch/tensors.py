"""Look inside tensors without running any of the user's code.

Everything goes through `torch._C`'s own descriptors, so that a subclass's overrides are not
reached. Use this inside `undisturbed()`.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Container, Iterable, Iterator
from itertools import compress, repeat
from typing import Any

from ..interpreter import collector
from ..interpreter.objects import is_a
from . import runtime

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Turn off `__torch_function__`, `__torch_dispatch__` and their modes."""
    native = runtime.loaded()._C
    with native.DisableTorchFunction(), native._DisableTorchDispatch():
        yield


class _PythonWeakReference:
    """A weak reference to a storage, with the interface of PyTorch's StorageWeakRef."""

    def __init__(self, storage: Any) -> None:
        self._reference = weakref.ref(storage)

    def expired(self) -> bool:
        return self._reference() is None


class TensorReader:
    """PyTorch's classes, and the getters of its tensors and storages, looked up once."""

    def __init__(self, torch: Any) -> None:
        native = torch._C
        tensor = native.TensorBase
        storage = native.StorageBase
        self._torch = torch
        self.tensor_type = tensor
        self.storage_type = storage
        self.plain_tensor_type = torch.Tensor
        self.parameter_type = torch.nn.Parameter
        self.module_type = torch.nn.Module
        self.optimizer_type = torch.optim.Optimizer
        self.base = tensor._base.__get__
        self.requires_grad = tensor.requires_grad.__get__
        self.element_size = tensor.element_size
        self.retains_grad = tensor.retains_grad.__get__
        self._is_cuda = tensor.is_cuda.__get__
        self._grad_fn = tensor.grad_fn.__get__
        self._grad = tensor.grad.__get__
        self._storage = tensor.untyped_storage
        self._storage_device = storage.device.__get__
        self._storage_address = storage.data_ptr
        self.handle = storage._cdata.__get__
        self._native = native
        self.native_reference = self._measure_native_reference()
        # This is for storages. A weak reference to a tensor would make `swap_tensors` refuse it.
        self.weak_reference: Any = torch.multiprocessing.reductions.StorageWeakRef
        if not self.native_reference:  # In such an older PyTorch, dropping one of those can crash.
            self.weak_reference = _PythonWeakReference

    def _measure_native_reference(self) -> int:
        """Count the Python references that C++ holds to a storage: 1, or 0 in older PyTorch."""
        with undisturbed():
            tensor = self._torch.empty(1, device="cpu")
            storage = self._storage(tensor)
            shared = sys.getrefcount(storage)
            del tensor
            return shared - sys.getrefcount(storage)

    def grad_fn(self, tensor: Any) -> Any:
        try:
            return self._grad_fn(tensor)
        except RuntimeError:  # This is a view whose base has since been changed in place.
            return None

    def grad(self, tensor: Any) -> Any:
        try:
            # Asking any other tensor for its gradient draws a warning.
            if self._grad_fn(tensor) is None or self.retains_grad(tensor):
                return self._grad(tensor)
        except RuntimeError:
            pass
        return None

    def gpu_storage(self, tensor: Any) -> Any:
        """Return a tensor's storage, or None if the tensor is sparse or is not on a GPU."""
        try:
            if self._is_cuda(tensor):
                return self._storage(tensor)
        except RuntimeError:
            pass
        return None

    def dense_storage(self, tensor: Any) -> Any:
        """Return a tensor's storage on any device, or None if the tensor is sparse."""
        try:
            return self._storage(tensor)
        except RuntimeError:
            return None

    def sparse_storages(self, tensor: Any) -> list[Any]:
        """Return the storages of a sparse tensor on a GPU. Any other tensor has none."""
        if not self._is_cuda(tensor):
            return []
        parts = _SPARSE_PARTS.get(str(self.tensor_type.layout.__get__(tensor)), ())
        with self._torch.no_grad():
            return [self._storage(getattr(self.tensor_type, part)(tensor)) for part in parts]

    def address(self, storage: Any) -> int:
        """Return where a storage's data is on a GPU, or 0 if it has no data there."""
        try:
            # A fake tensor's storage is on the meta device, and warns if asked for its address.
            if self._storage_device(storage).type == "cuda":
                return int(self._storage_address(storage))
        except RuntimeError:  # A wrapper subclass keeps its data in its attributes.
            pass
        return 0

    def tensor_users(self, tensor: Any) -> int:
        """Count the C++ objects that hold this tensor: views, graphs, or a gradient's owner."""
        uses: int = self.tensor_type._use_count(tensor)
        return uses - 1

    def storage_users(self, storage: Any) -> int:
        """Count the tensors that use this storage."""
        uses: int = self._native._storage_Use_Count(self.handle(storage))
        return uses - 1

    def visible_bytes(self, tensor: Any) -> int:
        """Return the size of the tensor's elements, whatever the size of its storage."""
        return int(self.tensor_type.numel(tensor) * self.element_size(tensor))

    def summary(self, tensor: Any) -> str:
        dtype = str(self.tensor_type.dtype.__get__(tensor)).removeprefix("torch.")
        return f"{dtype} tensor {list(self.shape(tensor))}"

    def shape(self, tensor: Any) -> tuple[int, ...]:
        try:
            return tuple(self.tensor_type.size(tensor))
        except RuntimeError:  # A nested tensor has no single shape.
            return ()

    def card(self, tensor: Any) -> int | None:
        """Return the index of a tensor's GPU, or None if it is on no GPU."""
        if not self._is_cuda(tensor):
            return None
        return int(self.tensor_type.get_device(tensor))

    def is_ordinary(self, tensor: Any) -> bool:
        """Whether a dense tensor is no more than its storage and layout, so that it can move."""
        if type(tensor) is not self.plain_tensor_type and type(tensor) is not self.parameter_type:
            return False
        return not tensor.is_quantized and not tensor.is_nested


@functools.cache
def reader() -> TensorReader:
    return TensorReader(runtime.loaded())


def versions_of(some: Iterable[Any]) -> list[int]:
    """Return the counters that in-place changes raise. Tensors from `inference_mode` have none."""
    return [tensor._version for tensor in some if not tensor.is_inference()]


def hooks_of(leaf: Any) -> dict[str, Any]:
    """Return a tensor's dicts of gradient hooks, by the name of the attribute that has each."""
    by_attribute = {}
    for name in _HOOKS:
        hooks = getattr(leaf, name)
        if hooks is not None:
            by_attribute[name] = hooks
    return by_attribute


def addresses_in_the_heap(known: Container[int] = ()) -> set[int]:
    """Return the GPU address of each tensor and storage in Python whose id is not `known`."""
    tensors = reader()
    everything = collector.tracked_objects()
    # The heap can have millions of objects, so they are filtered in C.
    kinds = (tensors.tensor_type, tensors.storage_type)
    is_wanted = map(issubclass, map(type, everything), repeat(kinds))
    addresses = set()
    with undisturbed():
        for value in compress(everything, is_wanted):
            if id(value) in known:
                continue
            storage = value
            if not is_a(value, tensors.storage_type):
                storage = tensors.gpu_storage(value)
            if storage is not None:
                addresses.add(tensors.address(storage))
    return addresses - {0}
