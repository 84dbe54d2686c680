"""Share PyTorch's memory history with the user. A process has only one.

We record it only while a span is watched. If the user is recording it, we read their history and
change nothing.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..pytorch import allocator, runtime
from ..pytorch.patches import Patches

# Our history is a ring of this many allocations and frees, which takes about 50 MiB of RAM.
EVENTS = 110_000


class _Recorder:
    """Keeps the history on for as long as it has a reader."""

    def __init__(self) -> None:
        self.is_ours = False
        self._lock = threading.RLock()
        self._readers: list[Callable[[], None]] = []
        self._is_switching = False  # Our own calls pass through the patches.
        self._cuda_has_started = False
        self._patches = Patches(
            {
                "_cuda_record_memory_history": self._let_the_user_switch,
                "_cuda_record_memory_history_legacy": self._let_the_user_switch,
            }
        )

    def join(self, read: Callable[[], None]) -> bool:
        """Add a reader, and return whether the history was on already and so has older events.

        `read` is called whenever the history is about to be wiped. Turning the history on would
        start the driver, so that waits until the user's code has started CUDA.
        """
        was_on = bool(allocator.can_sample() and runtime.loaded()._C._cuda_isHistoryEnabled())
        self._readers.append(read)
        self._patches.install(runtime.loaded()._C)
        runtime.when_cuda_starts(self._on_cuda_start)
        return was_on

    def leave(self, read: Callable[[], None]) -> None:
        with self._lock:
            self._readers.remove(read)
            if not self._readers:
                self._patches.remove()
                self._stop()

    def _on_cuda_start(self) -> None:
        self._cuda_has_started = True
        self._start()

    def _start(self) -> None:
        # An error here would be raised from the user's first CUDA call.
        with self._lock, contextlib.suppress(RuntimeError, AttributeError):
            native = runtime.loaded()._C
            # Only the native allocator has a history.
            if not self._readers or native._cuda_getAllocatorBackend() != "native":
                return
            if not native._cuda_isHistoryEnabled():
                self._switch(enabled="all", context="alloc", stacks="python", **_ring_options())
                self.is_ours = True

    def _stop(self) -> None:
        if self.is_ours:
            self.is_ours = False
            self._switch(enabled=None)

    def _switch(self, **options: Any) -> None:
        self._is_switching = True
        try:
            sys.modules["torch.cuda.memory"]._record_memory_history(**options)
        finally:
            self._is_switching = False

    def _let_the_user_switch(self, switch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Give the user an empty history, and start ours again when they turn theirs off."""
        if self._is_switching:
            return switch(*args, **kwargs)
        for read in list(self._readers):
            read()
        with self._lock:
            self._stop()
            try:
                return switch(*args, **kwargs)
            finally:
                if self._cuda_has_started:
                    self._start()


def _ring_options() -> dict[str, Any]:
    """PyTorch records two events for each free. If it cannot skip one, the ring must be larger."""
    switch = sys.modules["torch.cuda.memory"]._record_memory_history
    if "skip_actions" in inspect.signature(switch).parameters:
        return {"max_entries": EVENTS, "skip_actions": ["free_completed"]}
    return {"max_entries": EVENTS * 3 // 2}


def can_tag() -> bool:
    """Allocations can be tagged from PyTorch 2.10 on."""
    return hasattr(runtime.loaded()._C, "_cuda_setMemoryMetadata")


def current_tag() -> str:
    return str(runtime.loaded()._C._cuda_getMemoryMetadata())


def set_tag(text: str) -> None:
    """Record this text with each allocation that this thread makes from now on."""
    runtime.loaded()._C._cuda_setMemoryMetadata(text)


recorder = _Recorder()
