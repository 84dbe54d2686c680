"""Look inside tensors and autograd graphs without running any of the user's code.

Everything goes through `torch._C`'s own descriptors, so that a subclass's overrides are not
reached. Use it inside `undisturbed()`.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from . import pytorch

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_OPAQUE_NODES = ("CopySlices", "CppFunction")  # they save tensors that Python cannot list


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Turn off `__torch_function__`, `__torch_dispatch__` and their modes."""
    native = pytorch.loaded()._C
    with contextlib.ExitStack() as stack:
        for guard in ("DisableTorchFunction", "_DisableTorchDispatch"):
            stack.enter_context(getattr(native, guard, contextlib.nullcontext)())
        yield


class TensorReader:
    def __init__(self, torch: Any) -> None:
        native = torch._C
        self.tensor_type = base = native.TensorBase
        self.plain_tensor_type = torch.Tensor
        self.storage_type = native.StorageBase
        self.parameter_type = torch.nn.Parameter
        self.module_type = torch.nn.Module
        self.optimizer_type = torch.optim.Optimizer
        self.grad_fn = base.grad_fn.__get__
        self.base = base._base.__get__
        self._grad = base.grad.__get__
        self._retains_grad = base.retains_grad.__get__
        self._own_storage = base.untyped_storage
        self._storage_device = native.StorageBase.device.__get__
        self._storage_address = native.StorageBase.data_ptr
        self._tensor_uses = getattr(base, "_use_count", None)
        self._storage_uses = getattr(native, "_storage_Use_Count", None)
        self._function_type = native._FunctionBase
        self._torch = torch
        self._saved_names: dict[int, list[str]] = {}
        self.native_reference = self._measure_native_reference()

    def _measure_native_reference(self) -> int:
        """Newer PyTorch holds one Python reference to a tensor or storage that C++ also uses."""
        with undisturbed():
            tensor = self._torch.empty(1, device="cpu")
            storage = self._own_storage(tensor)
            shared = sys.getrefcount(storage)
            del tensor
            return shared - sys.getrefcount(storage)

    def grad(self, tensor: Any, grad_fn: object) -> Any:
        # Asking any other tensor for its gradient draws a warning.
        return self._grad(tensor) if grad_fn is None or self._retains_grad(tensor) else None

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

    def sparse_addresses(self, tensor: Any) -> list[int]:
        parts = _SPARSE_PARTS.get(str(self.tensor_type.layout.__get__(tensor)), ())
        with self._torch.no_grad():
            found = [getattr(self.tensor_type, part)(tensor) for part in parts]
        return [self.address(self._own_storage(part)) for part in found]

    def tensor_users(self, tensor: Any) -> int:
        """How many C++ objects hold this tensor: views, graphs, or the owner of a gradient."""
        return self._tensor_uses(tensor) - 1 if self._tensor_uses else 0

    def storage_users(self, storage: Any) -> int:
        """How many tensors use this storage."""
        return self._storage_uses(storage._cdata) - 1 if self._storage_uses else 0

    def is_node_type(self, cls: type) -> bool:
        if issubclass(cls, self._function_type):
            return True
        return type(cls) is type and cls.__module__ == "builtins" and hasattr(cls, "next_functions")

    def is_opaque(self, node: Any) -> bool:
        return type(node).__name__ in _OPAQUE_NODES

    def node_references(self, node: Any) -> tuple[list[Any], list[Any]]:
        """The nodes and tensors that a node holds in C++, and the objects of its saving hooks.

        Never `_saved_*`, which would run those hooks and recompute checkpoints.
        """
        cls = self._function_type if issubclass(type(node), self._function_type) else type(node)
        if id(cls) not in self._saved_names:
            self._saved_names[id(cls)] = [n for n in vars(cls) if n.startswith("_raw_saved_")]
        native = [node.variable] if "variable" in vars(cls) else []
        hooked = []
        with contextlib.suppress(RuntimeError):  # a custom function whose graph is gone
            native += [edge for edge, _ in cls.next_functions.__get__(node) if edge is not None]
        for name in self._saved_names[id(cls)]:
            with contextlib.suppress(RuntimeError):  # `backward` has released it
                saved = getattr(cls, name).__get__(node)
                for value in saved if type(saved) is tuple else (saved,):
                    data, hook = getattr(value, "data", None), getattr(value, "unpack_hook", None)
                    if hook is not None:
                        hooked += [data, hook]
                    elif data is not None:
                        native.append(data)
        return native, hooked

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
        """Whether this is an ordinary dense tensor, which can be moved in place."""
        cls = type(tensor)
        return (
            (cls is self._torch.Tensor or cls is self.parameter_type)
            and tensor.layout is self._torch.strided
            and not (tensor.is_quantized or tensor.is_nested)
        )

    def drop_graph(self, tensor: Any) -> bool:
        """Detach in place, so that every alias and container of the tensor sees it.

        False for a view that another graph has saved, which must stay as it is.
        """
        if self.base(tensor) is None:
            if self.grad_fn(tensor) is not None:
                self.tensor_type.detach_(tensor)
            return True
        if self.tensor_users(tensor):
            return False
        # A view cannot be detached in place: give its Python object a detached twin's insides.
        twin = self.tensor_type.detach(tensor)
        twin.requires_grad_(tensor.requires_grad and self.grad_fn(tensor) is None)
        self._torch._C._swap_tensor_impl(tensor, twin)
        return True

    def can_drop_graph(self, tensor: Any) -> bool:
        return self.base(tensor) is None or (
            hasattr(self._torch._C, "_swap_tensor_impl") and self.is_plain(tensor)
        )


@functools.cache
def reader() -> TensorReader:
    return TensorReader(pytorch.loaded())


class StorageWitness:
    """Tells whether one particular storage still exists, without keeping its memory.

    A Python weak reference would not do: it makes `torch.utils.swap_tensors` refuse the tensor.
    """

    __slots__ = ("_free", "_handle", "_is_expired")

    def __init__(self, storage: Any) -> None:
        cls = pytorch.loaded().UntypedStorage
        self._free, self._is_expired = cls._free_weak_ref, cls._expired
        self._handle = cls._weak_ref(storage)

    @staticmethod
    def available() -> bool:
        cls = pytorch.loaded().UntypedStorage
        return all(hasattr(cls, name) for name in ("_weak_ref", "_free_weak_ref", "_expired"))

    def expired(self) -> bool:
        return bool(self._is_expired(self._handle))

    def __del__(self) -> None:
        self._free(self._handle)
