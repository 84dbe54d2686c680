"""Hold back Ctrl-C during steps that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred(interrupted: threading.Event | None = None) -> Iterator[threading.Event]:
    """Yield an event that an interrupt sets. The caller decides when to raise the interrupt."""
    event = interrupted
    if event is None:
        event = threading.Event()
    handler = signal.getsignal(signal.SIGINT)
    # Only the main thread is ever interrupted, and only by a handler written in Python.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield event
        return
    signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, handler)
