"""PyTorch's recorder of allocations, which the process has one of, and shares with the user.

It is on only while a span is watched. If the user has it on, we read theirs and change nothing.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..pytorch import allocator, runtime
from ..pytorch.patches import Patches

EVENTS = 110_000  # allocations and frees that our ring holds, in about 50 MiB of RAM


class _History:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._readers: list[Callable[[], None]] = []  # each is called before the ring is wiped
        self._is_switching = False  # so that our own calls pass the patches
        self._is_ready = False  # CUDA has started
        self.is_ours = False
        self._patches = Patches(
            dict.fromkeys(
                ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"),
                self._let_the_user_switch,
            )
        )

    def join(self, before_a_wipe: Callable[[], None]) -> bool:
        """Switching it on would start the driver, so that waits until the user's code does.

        True if it was on already, and so has older events.
        """
        was_on = bool(allocator.can_sample() and runtime.loaded()._C._cuda_isHistoryEnabled())
        self._readers.append(before_a_wipe)
        self._patches.install(runtime.loaded()._C)
        runtime.when_cuda_starts(self._as_cuda_starts)
        return was_on

    def leave(self, before_a_wipe: Callable[[], None]) -> None:
        with self._lock:
            self._readers.remove(before_a_wipe)
            if not self._readers:
                self._patches.remove()
                self._stop()

    def _as_cuda_starts(self) -> None:
        self._is_ready = True
        self._start()

    def _start(self) -> None:
        # Only the native allocator has one. An error would be raised from the user's CUDA call.
        with self._lock, contextlib.suppress(RuntimeError, AttributeError):
            native = runtime.loaded()._C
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
        """Their history starts empty, and ours starts again when theirs ends."""
        if self._is_switching:
            return switch(*args, **kwargs)
        for read in list(self._readers):
            read()
        with self._lock:
            self._stop()
            try:
                return switch(*args, **kwargs)
            finally:
                if self._is_ready:
                    self._start()


def _ring_options() -> dict[str, Any]:
    """A free is two events, unless this PyTorch can leave the second out."""
    switch = sys.modules["torch.cuda.memory"]._record_memory_history
    if "skip_actions" in inspect.signature(switch).parameters:
        return {"max_entries": EVENTS, "skip_actions": ["free_completed"]}
    return {"max_entries": EVENTS * 3 // 2}


def can_tag() -> bool:
    return hasattr(runtime.loaded()._C, "_cuda_setMemoryMetadata")


def current_tag() -> str:
    return str(runtime.loaded()._C._cuda_getMemoryMetadata())


def tag(text: str) -> None:
    """It is recorded with each of this thread's allocations from now on."""
    runtime.loaded()._C._cuda_setMemoryMetadata(text)


recorder = _History()
