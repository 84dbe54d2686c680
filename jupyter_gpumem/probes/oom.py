"""The allocator's blocks at the moment of an out-of-memory error.

By the end of the cell, unwinding has freed much of what filled the card.
"""

import contextlib
import functools
from collections.abc import Callable

from . import allocator, pytorch

Listener = Callable[[int, dict[int, int]], None]  # a card, and its blocks' sizes by address
_listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    pytorch.when_cuda_starts(_attach)


def stop_listening(listener: Listener) -> None:
    """An observer cannot be detached, but with no listeners it does nothing."""
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)


@functools.cache
def _attach() -> None:
    # An error here would be raised from the user's first CUDA call.
    with contextlib.suppress(AttributeError, RuntimeError):
        pytorch.loaded()._C._cuda_attach_out_of_memory_observer(_observe)


def _observe(device: int, *sizes: int) -> None:
    with contextlib.suppress(Exception), allocator.collector_paused():  # keep their error theirs
        for listener in _listeners:
            listener(device, allocator.block_sizes(allocator.segments() or [], device))
