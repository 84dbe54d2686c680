"""Look inside autograd graphs, and take them off tensors. Use it inside `undisturbed()`."""

import contextlib
import functools
import sys
from typing import Any

from . import pytorch, tensors

_OPAQUE_NODES = ("CopySlices", "CppFunction")  # they save tensors that Python cannot list


class NodeReader:
    def __init__(self, torch: Any) -> None:
        native = torch._C
        self._function_type = native._FunctionBase
        self._saved_type = getattr(native._autograd, "SavedTensor", None)
        self._saved_names: dict[int, list[str]] = {}
        self.shows_saved_tensors = hasattr(self._saved_type, "data")
        with torch.inference_mode(False), torch.enable_grad():
            owner = torch.ones(1, device="cpu", requires_grad=True).clone()
        node = owner.grad_fn
        while_owned = sys.getrefcount(node)
        del owner
        self._native_reference = while_owned - sys.getrefcount(node)

    def native_reference(self, node: Any) -> int:
        """How many Python references a node's C++ owners have between them."""
        return 1 if issubclass(type(node), self._function_type) else self._native_reference

    def is_node_type(self, cls: type) -> bool:
        if cls is self._saved_type or issubclass(cls, self._function_type):
            return True
        return type(cls) is type and cls.__module__ == "builtins" and hasattr(cls, "next_functions")

    def is_opaque(self, node: Any) -> bool:
        return not self.shows_saved_tensors or type(node).__name__ in _OPAQUE_NODES

    def references(self, node: Any) -> tuple[list[Any], list[Any]]:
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


@functools.cache
def reader() -> NodeReader:
    return NodeReader(pytorch.loaded())


def drop_graph(tensor: Any) -> bool:
    """Detach in place, so that every alias and container of the tensor sees it.

    False for a view that another graph has saved, which must stay as it is.
    """
    reader = tensors.reader()
    if reader.base(tensor) is None:
        if reader.grad_fn(tensor) is not None:
            reader.tensor_type.detach_(tensor)
        return True
    if reader.tensor_users(tensor):
        return False
    # A view cannot be detached in place: give its Python object a detached twin's insides.
    twin = reader.tensor_type.detach(tensor)
    if tensor.requires_grad and not reader.base(tensor).requires_grad:  # a leaf in its own right
        twin.requires_grad_().grad = reader.grad(tensor)
    try:
        pytorch.loaded()._C._swap_tensor_impl(tensor, twin)
    except RuntimeError:
        return False
    return True


def can_drop_graph(tensor: Any) -> bool:
    reader = tensors.reader()
    return reader.base(tensor) is None or (
        hasattr(pytorch.loaded()._C, "_swap_tensor_impl")
        and reader.is_plain(tensor)
        and not reader.retains_grad(tensor)  # its hook refers to the insides
    )
