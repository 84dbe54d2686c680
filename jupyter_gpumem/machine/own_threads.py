"""Start the package's background threads."""

import _thread
import threading
from collections.abc import Callable

_are_hidden = False


def hide() -> None:
    """Keep the threads that we start from now on out of `threading.enumerate()`.

    A script may join every thread in that list, or wait for their count to fall. A kernel does not
    hide ours, because ipykernel routes a thread's output by that list.
    """
    global _are_hidden
    _are_hidden = True


def start(name: str, target: Callable[[], None]) -> None:
    if _are_hidden:
        _thread.start_new_thread(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()
