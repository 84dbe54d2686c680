"""What is known of an out-of-memory error from the moment at which it was raised."""

import contextlib
import gc
import os
import sys
import time
from typing import Any

from ..pytorch import allocator
from ..pytorch.oom import Request

_WATCHED_SECONDS = 30


class Failure:
    """Printing the traceback can set off a collection, so it counts what those free."""

    def __init__(self, request: Request, sizes: dict[int, int], earlier: set[int]) -> None:
        self.request = request
        self.sizes = sizes  # of that card's blocks
        self.earlier = earlier  # those from before the span
        self.after_an_error = hasattr(sys, "last_value")  # whose traceback was still kept
        self.collected = 0  # bytes of garbage that have gone since
        self._before, self._pid = 0, os.getpid()
        self._until = time.monotonic() + _WATCHED_SECONDS
        gc.callbacks.append(self._on_collection)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: Any) -> None:
        # The error may have been caught, and the cell gone on to train or to fork.
        if time.monotonic() > self._until or os.getpid() != self._pid:
            return
        allocated = allocator.counters_in(allocator.raw_stats(self.request.device)).allocated
        if phase == "stop":
            self.collected += max(0, self._before - allocated)
        self._before = allocated
