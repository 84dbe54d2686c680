"""Ask PyTorch for the allocator's segments, and avoid the side effects of asking."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import runtime
from .patches import Patch


def raw_segments(pool: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """Return all segments, or those of one private pool."""
    snapshot = runtime.loaded().cuda.memory_snapshot
    if pool:
        snapshot = functools.partial(snapshot, pool)
    # PyTorch 2.14 releases a reference to its `include_traces` argument that it never took. Before
    # Python 3.12 made False immortal, some 18,000 snapshots would abort the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(False))
    with without_importing_the_compiler():
        try:
            return list(snapshot(include_traces=False))
        except TypeError:  # Older PyTorch always adds the recorded history.
            return list(snapshot())


@contextlib.contextmanager
def without_importing_the_compiler() -> Iterator[None]:
    """Hide `torch._inductor` from this thread, unless it has been imported already.

    PyTorch asks for it whenever it reads a recorded stack, and importing it takes seconds.
    """
    torch = runtime.loaded()
    our_thread = threading.get_ident()
    if "_inductor" in vars(torch) or "__getattr__" not in vars(torch):
        yield
        return

    def unless_it_is_the_compiler(get_attribute: Callable[[str], Any], name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == our_thread:
            raise AttributeError(name)
        return get_attribute(name)

    patch = Patch(torch, "__getattr__", unless_it_is_the_compiler)
    try:
        yield
    finally:
        patch.remove()
