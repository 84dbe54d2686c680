"""Hold back Ctrl-C during steps that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred(interrupted: threading.Event | None = None) -> Iterator[threading.Event]:
    """Gives an event that is set if an interrupt came. Raising it is up to the caller."""
    event = interrupted or threading.Event()
    handler = signal.getsignal(signal.SIGINT)
    # Only the main thread is ever interrupted, and only by a handler that is Python's.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield event
        return
    signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, handler)
