"""Hear of an out-of-memory error as it is raised. Unwinding frees much of what filled the card."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import memory_map, runtime
from .patches import Patch


class Request(NamedTuple):
    """The allocation that failed, and the modes of the thread that asked for it."""

    device: int
    size: int  # of the segment that it needed
    grad_enabled: bool = False
    autocast: str | None = None  # It names the data type, if autocast is on.


Listener = Callable[[Request, dict[int, int]], None]  # with that card's blocks' sizes by address
_listeners: list[Listener] = []
_expecting: list[None] = []  # It has an entry for each block of ours that may run out of memory.


def listen(listener: Listener) -> None:
    """The listener may be called on autograd's thread."""
    _listeners.append(listener)
    runtime.when_cuda_starts(_attach)


def stop_listening(listener: Listener) -> None:
    """An observer cannot be detached, but with no listeners it does nothing."""
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)


@contextlib.contextmanager
def expected() -> Iterator[None]:
    """Our own trials run out of memory on purpose, which is no error of the user's."""
    _expecting.append(None)
    try:
        yield
    finally:
        _expecting.pop()


def listen_for_exceptions(listener: Callable[[str], None]) -> Patch:
    """The listener gets the message of each error that reaches Python.

    A failed allocation may never get that far: cuDNN tries for a workspace, and does without.
    """

    def construct(initialise: Callable[..., None], error: Exception, *arguments: Any) -> None:
        initialise(error, *arguments)
        if arguments and type(arguments[0]) is str:
            listener(arguments[0])

    return Patch(runtime.loaded().OutOfMemoryError, "__init__", construct)


@functools.cache
def _attach() -> None:
    # An error here would be raised from the user's first CUDA call.
    with contextlib.suppress(AttributeError, RuntimeError):
        runtime.loaded()._C._cuda_attach_out_of_memory_observer(_observe)


def _observe(device: int, size: int, *_: int) -> None:
    with contextlib.suppress(Exception):  # an error of ours would take the place of theirs
        torch = runtime.loaded()
        for listener in () if _expecting else _listeners:
            blocks = memory_map.read()
            on_card = {at: n for at, n in blocks.sizes.items() if blocks.device_of[at] == device}
            dtype = str(torch.get_autocast_dtype("cuda")).removeprefix("torch.")
            autocast = dtype if torch.is_autocast_enabled("cuda") else None
            listener(Request(device, size, torch.is_grad_enabled(), autocast), on_card)
