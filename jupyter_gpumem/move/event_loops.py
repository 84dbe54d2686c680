"""Whether the user has left work waiting in an asyncio event loop."""

import asyncio
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from ..interpreter import libraries
from ..interpreter.objects import own_attributes

_KERNELS_PACKAGES = ("anyio", "ipykernel", "IPython", "prompt_toolkit", "tornado", "zmq")
_MOST_WRAPPERS = 6


def has_users_work(loop: asyncio.AbstractEventLoop) -> bool:
    """A task that is not the kernel's own, or a timer that will call the user's code."""
    timers = list(own_attributes(loop).get("_scheduled", ()))
    if any(_calls_users_code(_call_of(timer)) for timer in timers if not timer.cancelled()):
        return True
    return any(_is_users(task.get_coro()) for task in asyncio.all_tasks(loop))


def _call_of(timer: Any) -> Any:
    return partial(timer._callback or int, *timer._args or ())


def _is_users(coroutine: Any) -> bool:
    """A library's task, such as a server's or `asyncio.wait_for`, may run the user's code."""
    frame = getattr(coroutine, "cr_frame", None)
    if frame is None:
        return False
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _KERNELS_PACKAGES


def _calls_users_code(callback: Any, depth: int = 0) -> bool:
    """Tornado wraps a callback in a partial, and a periodic one in an object too."""
    inside: list[Any] = []
    if type(callback) is FunctionType:
        return not libraries.is_library_file(callback.__code__.co_filename)
    if type(callback) is partial:
        inside = [callback.func, *callback.args]
    elif type(callback) is MethodType:
        inside = [callback.__func__, own_attributes(callback.__self__).get("callback")]
    return depth < _MOST_WRAPPERS and any(_calls_users_code(part, depth + 1) for part in inside)
