"""Look inside tensors without running any of the user's code.

Everything goes through `torch._C`'s own descriptors, so that a subclass's overrides are not
reached. Use it inside `undisturbed()`.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from operator import is_
from typing import Any

from . import pytorch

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
    native = pytorch.loaded()._C
    functions = getattr(native, "DisableTorchFunction", contextlib.nullcontext)
    dispatch = getattr(native, "_DisableTorchDispatch", contextlib.nullcontext)
    with functions(), dispatch():
        yield


class TensorReader:
    def __init__(self, torch: Any) -> None:
        native = torch._C
        self.tensor_type = base = native.TensorBase
        self.plain_tensor_type = torch.Tensor
        self.storage_type = native.StorageBase
        self.parameter_type = torch.nn.Parameter
        self.exact_types = {id(self.plain_tensor_type), id(self.parameter_type)}
        self.module_type = torch.nn.Module
        self.optimizer_type = torch.optim.Optimizer
        self._grad_fn = base.grad_fn.__get__
        self.base = base._base.__get__
        self._grad = base.grad.__get__
        self.retains_grad = base.retains_grad.__get__
        self._own_storage = base.untyped_storage
        self._storage_device = native.StorageBase.device.__get__
        self._storage_address = native.StorageBase.data_ptr
        self.owns_memory = native.StorageBase.resizable  # not so one borrowed through DLPack
        self._storage_handle = native.StorageBase._cdata.__get__
        self._tensor_uses = getattr(base, "_use_count", None)
        self._storage_uses = getattr(native, "_storage_Use_Count", None)
        self._torch = torch
        self.native_reference = self._measure_native_reference()

    def _measure_native_reference(self) -> int:
        """Newer PyTorch holds one Python reference to a tensor or storage that C++ also uses."""
        with undisturbed():
            tensor = self._torch.empty(1, device="cpu")
            storage = self._own_storage(tensor)
            shared = sys.getrefcount(storage)
            del tensor
            return shared - sys.getrefcount(storage)

    def classes(self) -> list[type]:
        """Every class of tensors and of storages."""
        classes: list[type] = [self.tensor_type, self.storage_type]
        for cls in classes:  # it grows as we go
            classes += type.__subclasses__(cls)
        return classes

    def grad_fn(self, tensor: Any) -> Any:
        try:
            return self._grad_fn(tensor)
        except RuntimeError:  # a view whose base has since been changed in place
            return None

    def grad(self, tensor: Any) -> Any:
        with contextlib.suppress(RuntimeError):
            # Asking any other tensor for its gradient draws a warning.
            if self._grad_fn(tensor) is None or self.retains_grad(tensor):
                return self._grad(tensor)
        return None

    def storage(self, tensor: Any) -> Any:
        """A dense tensor's storage, or None."""
        try:
            return self._own_storage(tensor)
        except RuntimeError:
            return None

    def address(self, storage: Any) -> int:
        """Where a storage's data is on a GPU, or 0."""
        try:
            on_gpu = self._storage_device(storage).type == "cuda"
            return self._storage_address(storage) if on_gpu else 0
        except RuntimeError:  # a wrapper subclass, whose data is in its attributes
            return 0

    def storages(self, tensors: list[Any]) -> list[Any]:
        """Each one's storage; None where it is sparse or, as a fake tensor, has no real one."""
        if self._are_exact(tensors):
            with contextlib.suppress(RuntimeError):
                return list(map(self._own_storage, tensors))
        found = map(self.storage, tensors)
        return [each if each is not None and self.address(each) else None for each in found]

    def addresses(self, storages: list[Any]) -> list[int]:
        """Like `address` for many at once, except that it may give host addresses too."""
        try:
            return list(map(self._storage_address, storages))
        except (RuntimeError, TypeError):
            return [0 if each is None else self.address(each) for each in storages]

    def sparse_storages(self, tensor: Any) -> list[Any]:
        parts = _SPARSE_PARTS.get(str(self.tensor_type.layout.__get__(tensor)), ())
        with self._torch.no_grad() if parts else contextlib.nullcontext():
            return [self._own_storage(getattr(self.tensor_type, part)(tensor)) for part in parts]

    def tensor_users(self, tensor: Any) -> int:
        """How many C++ objects hold this tensor: views, graphs, or the owner of a gradient."""
        return self._tensor_uses(tensor) - 1 if self._tensor_uses else 0

    def storage_users(self, storages: Iterable[Any]) -> list[int]:
        """How many tensors use each storage."""
        count = self._storage_uses or (lambda _: 1)
        return [n - 1 for n in map(count, map(self._storage_handle, storages))]

    def visible_bytes(self, tensor: Any) -> int:
        """The size of the tensor's elements, whatever the size of its storage."""
        return int(self.tensor_type.numel(tensor) * self.tensor_type.element_size(tensor))

    def summary(self, tensor: Any) -> str:
        dtype = str(self.tensor_type.dtype.__get__(tensor)).removeprefix("torch.")
        try:
            return f"{dtype} tensor {list(self.tensor_type.size(tensor))}"
        except RuntimeError:  # a nested tensor has no one shape
            return f"{dtype} tensor"

    def is_plain(self, tensor: Any) -> bool:
        """Whether a tensor that has a storage is an ordinary one, which can be moved in place."""
        cls = type(tensor)
        return (cls is self.plain_tensor_type or cls is self.parameter_type) and not (
            tensor.is_quantized or tensor.is_nested
        )

    def are_plain(self, tensors: list[Any]) -> bool:
        flags = (self.tensor_type.is_quantized, self.tensor_type.is_nested)
        return self._are_exact(tensors) and not any(any(map(f.__get__, tensors)) for f in flags)

    def are_bare(self, tensors: list[Any]) -> bool:
        """Whether none of them is a view or has a graph or a gradient."""
        links = (map(link, tensors) for link in (self.base, self._grad_fn, self._grad))
        return all(map(is_, chain.from_iterable(links), repeat(None)))

    def _are_exact(self, tensors: list[Any]) -> bool:
        return self.exact_types.issuperset(map(id, map(type, tensors)))


@functools.cache
def reader() -> TensorReader:
    return TensorReader(pytorch.loaded())
