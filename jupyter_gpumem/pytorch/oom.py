"""Hear of an out-of-memory error as it is raised. Unwinding frees much of what filled the GPU."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import memory_map, runtime
from .patches import Patch

_LOG_ONLY_ERRORS = 2


class Request(NamedTuple):
    """The allocation that failed, and the modes of the thread that asked for it."""

    device: int
    size: int  # This is the size of the segment that it needed.
    grad_enabled: bool = False
    autocast: str | None = None  # It names the data type, if autocast is on.


# The second argument has the size of each block on the request's GPU, by its address.
Listener = Callable[[Request, dict[int, int]], None]

_listeners: list[Listener] = []
_expecting: list[list[Request]] = []  # This has a list for each open `expected()`, on any thread.


def listen(listener: Listener) -> None:
    """Call the listener when an allocation fails. That may happen on autograd's thread."""
    _listeners.append(listener)
    runtime.when_cuda_starts(_attach)


def stop_listening(listener: Listener) -> None:
    """Remove a listener. PyTorch cannot detach our observer, but without listeners it is idle."""
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)


@contextlib.contextmanager
def expected() -> Iterator[list[Request]]:
    """Collect failures in a list, and keep them from the listeners. Our trials fail on purpose."""
    runtime.when_cuda_starts(_attach)
    _expecting.append([])
    try:
        yield _expecting[-1]
    finally:
        _expecting.pop()


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """PyTorch would print a line for every allocation that fails."""
    path = Path(runtime.loaded().__file__).parent / "lib" / "libc10.so"
    if not path.exists():  # Windows has another file, and a distribution's build another place.
        yield
        return
    level = ctypes.c_int.in_dll(ctypes.CDLL(str(path)), "FLAGS_caffe2_log_level")
    before = level.value
    level.value = max(before, _LOG_ONLY_ERRORS)
    try:
        yield
    finally:
        level.value = before


def listen_for_exceptions(listener: Callable[[str], None]) -> Patch:
    """Pass the listener the message of each out-of-memory error that reaches Python.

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
    if _expecting:
        _expecting[-1].append(Request(device, size))
        return
    with contextlib.suppress(Exception):  # An error of ours would take the place of the user's.
        for listener in _listeners:
            listener(_request(device, size), _block_sizes(device))


def _request(device: int, size: int) -> Request:
    torch = runtime.loaded()
    autocast = None
    if torch.is_autocast_enabled("cuda"):
        autocast = str(torch.get_autocast_dtype("cuda")).removeprefix("torch.")
    return Request(device, size, torch.is_grad_enabled(), autocast)


def _block_sizes(device: int) -> dict[int, int]:
    sizes = {}
    for segment in memory_map.read().segments:
        if segment.device == device:
            sizes.update(segment.blocks)
    return sizes
