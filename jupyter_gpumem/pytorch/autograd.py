"""Look inside autograd graphs. Use this inside `undisturbed()`."""

import functools
import sys
from typing import Any, NamedTuple

from ..interpreter import frames
from ..interpreter.objects import is_a
from . import runtime

_OPAQUE_NODES = ("CopySlices", "CppFunction")  # Python cannot list what these have saved.


class NodeContents(NamedTuple):
    """What an autograd node holds, which the collector cannot see."""

    owned: list[Any]  # Its C++ side holds these nodes and tensors.
    packed: list[Any]  # These Python objects come from `saved_tensors_hooks`.


class NodeReader:
    """Lists what autograd nodes hold.

    It reads `_raw_saved_*`, because `_saved_*` runs the user's hooks and recomputes checkpoints.
    """

    def __init__(self, torch: Any) -> None:
        self._function_type = torch._C._FunctionBase
        self._saved_type = torch._C._autograd.SavedTensor
        self.shows_saved_tensors = hasattr(self._saved_type, "data")  # PyTorch 2.10 added this.
        self._native_reference = _measure_native_reference(torch)

    def native_reference(self, node: Any) -> int:
        """Return how many Python references to a node its C++ owners have between them."""
        if is_a(node, self._function_type):
            return 1
        return self._native_reference

    def is_node_type(self, cls: type) -> bool:
        if cls is self._saved_type or issubclass(cls, self._function_type):
            return True
        is_built_in = type(cls) is type and cls.__module__ == "builtins"
        return is_built_in and hasattr(cls, "next_functions")

    def is_opaque(self, node: Any) -> bool:
        return not self.shows_saved_tensors or type(node).__name__ in _OPAQUE_NODES

    def contents(self, node: Any) -> NodeContents:
        contents = NodeContents([], [])
        if type(node) is self._saved_type:  # Checkpointing keeps its inputs in these.
            _add_saved(node, contents)
            return contents
        cls: Any = type(node)
        if is_a(node, self._function_type):  # The user's subclass may override any getter.
            cls = self._function_type
        if "variable" in vars(cls):  # An AccumulateGrad holds its leaf tensor.
            contents.owned.append(node.variable)
        for following, _ in _read(cls.next_functions, node):
            if following is not None:
                contents.owned.append(following)
        for getter in _saved_getters(cls):
            for saved in _read(getter, node):
                _add_saved(saved, contents)
        return contents


def _measure_native_reference(torch: Any) -> int:
    """Count the Python references that a tensor holds to its node, which depend on the version."""
    with torch.inference_mode(False), torch.enable_grad():
        owner = torch.ones(1, device="cpu", requires_grad=True).clone()
    node = owner.grad_fn
    while_owned = sys.getrefcount(node)
    del owner
    return while_owned - sys.getrefcount(node)


@functools.cache
def reader() -> NodeReader:
    return NodeReader(runtime.loaded())


def backward_is_running_elsewhere() -> bool:
    """Whether reading saved tensors would be a data race: backward frees them without the GIL."""
    for frame in frames.of_other_threads().values():
        if frame.f_code.co_name == "_engine_run_backward":
            # In a hook, this thread is the one that runs the pass, and the other only waits.
            return bool(runtime.loaded()._C._current_graph_task_id() == -1)
    return False


@functools.cache
def _saved_getters(cls: type) -> list[Any]:
    return [getter for name, getter in vars(cls).items() if name.startswith("_raw_saved_")]


def _read(getter: Any, node: Any) -> tuple[Any, ...]:
    """Read a field that has either one value or a tuple of them."""
    try:
        value = getter.__get__(node)
    except RuntimeError:  # `backward` has released it.
        return ()
    if type(value) is tuple:
        return value
    return (value,)


def _add_saved(saved: Any, contents: NodeContents) -> None:
    data = getattr(saved, "data", None)
    unpack_hook = getattr(saved, "unpack_hook", None)
    if unpack_hook is not None:
        contents.packed.extend((data, unpack_hook))
    elif data is not None:
        contents.owned.append(data)
