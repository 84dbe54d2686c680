"""Start the package's background threads."""

import _thread
import threading
from collections.abc import Callable

_are_hidden = False


def hide() -> None:
    """Keep later ones out of `threading`'s list. A script may join every thread in it, or wait
    for their count to fall. A kernel routes a thread's output by that list, so it keeps them in."""
    global _are_hidden
    _are_hidden = True


def start(name: str, target: Callable[[], None]) -> None:
    if _are_hidden:
        _thread.start_new_thread(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()
