"""Look inside tensors without running any of the user's code.

Everything goes through `torch._C`'s own descriptors, so that a subclass's overrides are not
reached. Use it inside `undisturbed()`.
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
    functions = getattr(native, "DisableTorchFunction", contextlib.nullcontext)
    dispatch = getattr(native, "_DisableTorchDispatch", contextlib.nullcontext)
    with functions(), dispatch():
        yield


class _PythonWeakReference:
    """It answers as PyTorch's StorageWeakRef does."""

    def __init__(self, storage: Any) -> None:
        self._reference = weakref.ref(storage)

    def expired(self) -> bool:
        return self._reference() is None


class TensorReader:
    """PyTorch's classes, and the getters of its tensors and storages, looked up once."""

    def __init__(self, torch: Any) -> None:
        native = torch._C
        self._torch = torch
        self.tensor_type = tensor = native.TensorBase
        self.storage_type = storage = native.StorageBase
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
        self._tensor_uses = getattr(tensor, "_use_count", None)
        self._storage_device = storage.device.__get__
        self._storage_address = storage.data_ptr
        self.handle = storage._cdata.__get__
        self._storage_uses = getattr(native, "_storage_Use_Count", None)
        # For storages. A Python weak reference would make `swap_tensors` refuse the tensor.
        reductions = sys.modules.get("torch.multiprocessing.reductions")
        self.weak_reference: Any = getattr(reductions, "StorageWeakRef", None)
        self.native_reference = self._measure_native_reference()
        if not self.native_reference:  # In such a PyTorch, dropping one can crash the process.
            self.weak_reference = _PythonWeakReference

    def _measure_native_reference(self) -> int:
        """Newer PyTorch holds one Python reference to a tensor or storage that C++ also uses."""
        with undisturbed():
            tensor = self._torch.empty(1, device="cpu")
            storage = self._storage(tensor)
            shared = sys.getrefcount(storage)
            del tensor
            return shared - sys.getrefcount(storage)

    def grad_fn(self, tensor: Any) -> Any:
        try:
            return self._grad_fn(tensor)
        except RuntimeError:  # a view whose base has since been changed in place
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
        """The storage of a dense tensor on a GPU, else None."""
        try:
            return self._storage(tensor) if self._is_cuda(tensor) else None
        except RuntimeError:
            return None

    def dense_storage(self, tensor: Any) -> Any:
        """On any device. None for a sparse tensor."""
        try:
            return self._storage(tensor)
        except RuntimeError:
            return None

    def sparse_storages(self, tensor: Any) -> list[Any]:
        """The storages of a sparse tensor on a GPU, else none."""
        if not self._is_cuda(tensor):
            return []
        parts = _SPARSE_PARTS.get(str(self.tensor_type.layout.__get__(tensor)), ())
        with self._torch.no_grad():
            return [self._storage(getattr(self.tensor_type, part)(tensor)) for part in parts]

    def address(self, storage: Any) -> int:
        """Where a storage's data is on a GPU, or 0."""
        try:
            # A fake tensor's storage is on the meta device, and warns if asked for its address.
            if self._storage_device(storage).type == "cuda":
                return int(self._storage_address(storage))
        except RuntimeError:  # a wrapper subclass, whose data is in its attributes
            pass
        return 0

    def tensor_users(self, tensor: Any) -> int:
        """How many C++ objects hold this tensor: views, graphs, or the owner of a gradient."""
        return self._tensor_uses(tensor) - 1 if self._tensor_uses else 0

    def storage_users(self, storage: Any) -> int:
        """How many tensors use this storage."""
        return self._storage_uses(self.handle(storage)) - 1 if self._storage_uses else 0

    def visible_bytes(self, tensor: Any) -> int:
        """The size of the tensor's elements, whatever the size of its storage."""
        return int(self.tensor_type.numel(tensor) * self.element_size(tensor))

    def summary(self, tensor: Any) -> str:
        dtype = str(self.tensor_type.dtype.__get__(tensor)).removeprefix("torch.")
        return f"{dtype} tensor {list(self.shape(tensor))}"

    def shape(self, tensor: Any) -> tuple[int, ...]:
        try:
            return tuple(self.tensor_type.size(tensor))
        except RuntimeError:  # a nested tensor has no one shape
            return ()

    def card(self, tensor: Any) -> int | None:
        return int(self.tensor_type.get_device(tensor)) if self._is_cuda(tensor) else None

    def is_ordinary(self, tensor: Any) -> bool:
        """Whether a dense tensor is no more than its storage and layout, so that it can move."""
        if type(tensor) is not self.plain_tensor_type and type(tensor) is not self.parameter_type:
            return False
        return not tensor.is_quantized and not tensor.is_nested


@functools.cache
def reader() -> TensorReader:
    return TensorReader(runtime.loaded())


def versions_of(some: Iterable[Any]) -> list[int]:
    """A change in place raises a tensor's version. One from `inference_mode` has none."""
    return [tensor._version for tensor in some if not tensor.is_inference()]


def hooks_of(leaf: Any) -> dict[str, Any]:
    """Its dicts of gradient hooks, by the attribute that has each."""
    return {name: hooks for name in _HOOKS if (hooks := getattr(leaf, name)) is not None}


def addresses_in_the_heap(known: Container[int] = ()) -> set[int]:
    """Those of every tensor and storage that Python has, but for the objects with `known` ids."""
    tensors, everything = reader(), collector.tracked_objects()
    kinds = (tensors.tensor_type, tensors.storage_type)
    found = set()
    with undisturbed():
        for each in compress(everything, map(issubclass, map(type, everything), repeat(kinds))):
            if id(each) not in known:
                storage = each if is_a(each, tensors.storage_type) else tensors.gpu_storage(each)
                found.add(0 if storage is None else tensors.address(storage))
    return found - {0}
