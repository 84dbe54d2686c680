"""Refuse to move tensors while another thread may be using them.

The spiller sees only its own thread. Another one could launch a kernel on a block that has just
been moved.
"""

import threading
import types
from typing import Any

from ..errors import GpumemError
from ..interpreter import frames, libraries
from ..interpreter.frame_locals import local_variables
from ..interpreter.objects import is_a
from ..pytorch import tensors

# PyTorch's own threads in these packages load data or compile, and launch no kernels.
_HELPERS = ("torch.utils.data", "torch._inductor.compile_worker", "torch.multiprocessing")
_INERT_TYPES = (int, float, bool, str, bytes, type(None), threading.Event, type(threading.Lock()))
_MOST_ITEMS = 100


def require_none_on_the_gpu() -> None:
    thread = one_that_may_use_the_gpu()
    if thread:
        raise GpumemError(f"Cannot spill: {thread} may be using the GPU. Stop it first.")


def one_that_may_use_the_gpu() -> str | None:
    """Return the name of such a thread, as it would stand in a sentence."""
    for ident, innermost in frames.of_other_threads().items():
        stack = list(frames.outwards(innermost))
        if not _is_a_helper(stack) and any(map(_may_use_tensors, stack)):
            return _name_of(ident)
    return None


def _name_of(ident: int) -> str:
    for thread in threading.enumerate():
        if thread.ident == ident:
            return f"the thread {thread.name!r}"
    return "another thread"


def _is_a_helper(stack: list[types.FrameType]) -> bool:
    """A thread is known by the first function that it runs outside the standard library."""
    for frame in reversed(stack):
        if not libraries.is_standard_file(frame.f_code.co_filename):
            is_pytorchs = str(frame.f_globals.get("__name__")).startswith(_HELPERS)
            return is_pytorchs or frames.is_ours(frame)
    return True


def _may_use_tensors(frame: types.FrameType) -> bool:
    values = list(local_variables(frame).values())
    if not frames.is_users(frame):
        # A library's thread that only draws a progress bar or sends logs has none of these.
        reader = tensors.reader()
        kinds = (reader.tensor_type, reader.module_type, reader.optimizer_type)
        is_pytorchs = str(frame.f_globals.get("__name__")).startswith("torch.")
        return is_pytorchs or any(is_a(value, *kinds) for value in values)
    for name in frame.f_code.co_names:
        values.append(frame.f_globals.get(name))
    return not all(map(_is_inert, values))


def _is_inert(value: Any) -> bool:
    """Tell whether a value cannot lead to a tensor, as those of a thread that only logs cannot."""
    if type(value) in (list, tuple):
        return all(type(item) in _INERT_TYPES for item in value[-_MOST_ITEMS:])
    if type(value) is types.ModuleType:
        return "torch" not in vars(value) and not value.__name__.startswith("torch")
    if type(value) is types.BuiltinFunctionType:
        return _is_inert(value.__self__) and value.__self__ is not None
    return type(value) in _INERT_TYPES
