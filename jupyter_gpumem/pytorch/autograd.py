"""Look inside autograd graphs. Use it inside `undisturbed()`."""

import functools
import sys
from typing import Any, NamedTuple

from ..interpreter import frames
from ..interpreter.objects import is_a
from . import runtime

_OPAQUE_NODES = ("CopySlices", "CppFunction")  # they save tensors that Python cannot list


class NodeContents(NamedTuple):
    """What an autograd node holds, which the collector cannot see."""

    owned: list[Any]  # the nodes and tensors that its C++ side has
    packed: list[Any]  # the Python objects of `saved_tensors_hooks`


class NodeReader:
    """Reads `_raw_saved_*`, since `_saved_*` runs the user's hooks and recomputes checkpoints."""

    def __init__(self, torch: Any) -> None:
        self._function_type = torch._C._FunctionBase
        self._saved_type = getattr(torch._C._autograd, "SavedTensor", None)
        self.shows_saved_tensors = hasattr(self._saved_type, "data")
        with torch.inference_mode(False), torch.enable_grad():
            owner = torch.ones(1, device="cpu", requires_grad=True).clone()
        node = owner.grad_fn
        while_owned = sys.getrefcount(node)
        del owner
        self._native_reference = while_owned - sys.getrefcount(node)

    def native_reference(self, node: Any) -> int:
        """How many Python references a node's C++ owners have between them."""
        return 1 if is_a(node, self._function_type) else self._native_reference

    def is_node_type(self, cls: type) -> bool:
        if cls is self._saved_type or issubclass(cls, self._function_type):
            return True
        return type(cls) is type and cls.__module__ == "builtins" and hasattr(cls, "next_functions")

    def is_opaque(self, node: Any) -> bool:
        return not self.shows_saved_tensors or type(node).__name__ in _OPAQUE_NODES

    def contents(self, node: Any) -> NodeContents:
        contents = NodeContents([], [])
        if type(node) is self._saved_type:  # checkpointing keeps its inputs in these
            _add_saved(node, contents)
            return contents
        cls: Any = self._function_type if is_a(node, self._function_type) else type(node)
        if "variable" in vars(cls):  # the leaf of an AccumulateGrad
            contents.owned.append(node.variable)
        for following, _ in _read(cls.next_functions, node):
            if following is not None:
                contents.owned.append(following)
        for getter in _saved_getters(cls):
            for saved in _read(getter, node):
                _add_saved(saved, contents)
        return contents


@functools.cache
def reader() -> NodeReader:
    return NodeReader(runtime.loaded())


def backward_is_running_elsewhere() -> bool:
    """A backward pass frees saved tensors without the GIL, so reading them then is a data race."""
    for frame in frames.of_other_threads().values():
        if frame.f_code.co_name == "_engine_run_backward":
            # In a hook, this thread is the one that runs the pass, and the other only waits.
            return bool(runtime.loaded()._C._current_graph_task_id() == -1)
    return False


@functools.cache
def _saved_getters(cls: type) -> list[Any]:
    return [getter for name, getter in vars(cls).items() if name.startswith("_raw_saved_")]


def _read(getter: Any, node: Any) -> tuple[Any, ...]:
    try:
        found = getter.__get__(node)
    except RuntimeError:  # `backward` has released it
        return ()
    return found if type(found) is tuple else (found,)


def _add_saved(saved: Any, contents: NodeContents) -> None:
    data, unpack_hook = getattr(saved, "data", None), getattr(saved, "unpack_hook", None)
    if unpack_hook is not None:
        contents.packed.extend((data, unpack_hook))
    elif data is not None:
        contents.owned.append(data)
