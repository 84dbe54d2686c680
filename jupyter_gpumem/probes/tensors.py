"""Look inside tensors and autograd graphs without running any of the user's code.

Everything goes through `torch._C`'s own descriptors, so that a subclass's overrides are not
reached. Use it inside `undisturbed()`.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat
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
        self._exact_types = {id(self.plain_tensor_type), id(self.parameter_type)}
        self.module_type = torch.nn.Module
        self.optimizer_type = torch.optim.Optimizer
        self._grad_fn = base.grad_fn.__get__
        self.base = base._base.__get__
        self._grad = base.grad.__get__
        self._retains_grad = base.retains_grad.__get__
        self._own_storage = base.untyped_storage
        self._storage_device = native.StorageBase.device.__get__
        self._storage_address = native.StorageBase.data_ptr
        self._storage_handle = native.StorageBase._cdata.__get__
        self._tensor_uses = getattr(base, "_use_count", None)
        self._storage_uses = getattr(native, "_storage_Use_Count", None)
        self._function_type = native._FunctionBase
        self._saved_type = getattr(native._autograd, "SavedTensor", None)
        self.shows_saved_tensors = hasattr(self._saved_type, "data")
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

    def tensor_classes(self) -> list[type]:
        classes: list[type] = [self.tensor_type]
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
            if self._grad_fn(tensor) is None or self._retains_grad(tensor):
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

    def is_node_type(self, cls: type) -> bool:
        if cls is self._saved_type or issubclass(cls, self._function_type):
            return True
        return type(cls) is type and cls.__module__ == "builtins" and hasattr(cls, "next_functions")

    def is_opaque(self, node: Any) -> bool:
        return not self.shows_saved_tensors or type(node).__name__ in _OPAQUE_NODES

    def node_references(self, node: Any) -> tuple[list[Any], list[Any]]:
        """The nodes and tensors that a node holds in C++, and the objects of its saving hooks.

        Never `_saved_*`, which would run those hooks and recompute checkpoints.
        """
        if type(node) is self._saved_type:  # checkpointing keeps its inputs in these
            return self._inside([node])
        cls = self._function_type if issubclass(type(node), self._function_type) else type(node)
        if id(cls) not in self._saved_names:
            self._saved_names[id(cls)] = [n for n in vars(cls) if n.startswith("_raw_saved_")]
        native = [node.variable] if "variable" in vars(cls) else []
        saved: list[Any] = []
        with contextlib.suppress(RuntimeError):  # a custom function whose graph is gone
            native += [edge for edge, _ in cls.next_functions.__get__(node) if edge is not None]
        for name in self._saved_names[id(cls)]:
            with contextlib.suppress(RuntimeError):  # `backward` has released it
                found = getattr(cls, name).__get__(node)
                saved += found if type(found) is tuple else (found,)
        held, hooked = self._inside(saved)
        return native + held, hooked

    @staticmethod
    def _inside(saved: list[Any]) -> tuple[list[Any], list[Any]]:
        pairs = [(getattr(s, "data", None), getattr(s, "unpack_hook", None)) for s in saved]
        native = [data for data, hook in pairs if hook is None and data is not None]
        return native, [part for pair in pairs if pair[1] is not None for part in pair]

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

    def plain_among(self, keys: list[int], tensors: list[Any]) -> Iterable[int]:
        """The keys of those for which `is_plain` holds, found at once if that is all of them."""
        base = self.tensor_type
        is_uniform = self._are_exact(tensors) and not any(
            any(map(flag.__get__, tensors)) for flag in (base.is_quantized, base.is_nested)
        )
        return keys if is_uniform else compress(keys, map(self.is_plain, tensors))

    def are_bare(self, tensors: list[Any]) -> bool:
        """Whether none of them is a view or has a graph or a gradient."""
        links = (map(link, tensors) for link in (self.base, self._grad_fn, self._grad))
        return all(map(is_, chain.from_iterable(links), repeat(None)))

    def _are_exact(self, tensors: list[Any]) -> bool:
        return self._exact_types.issuperset(map(id, map(type, tensors)))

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
        if tensor.requires_grad and not self.base(tensor).requires_grad:  # a leaf in its own right
            twin.requires_grad_().grad = self.grad(tensor)
        try:
            self._torch._C._swap_tensor_impl(tensor, twin)
        except RuntimeError:
            return False
        return True

    def can_drop_graph(self, tensor: Any) -> bool:
        return self.base(tensor) is None or (
            hasattr(self._torch._C, "_swap_tensor_impl")
            and self.is_plain(tensor)
            and not self._retains_grad(tensor)  # its hook refers to the insides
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
