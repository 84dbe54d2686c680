"""Hear every `empty_cache()`, under any alias, and measure what it gave back."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from . import allocator, frames
from .patches import Patches


@dataclass
class CacheCalls:
    """The user's calls in one cell, added up over all cards."""

    count: int = 0
    freed: int = 0
    most_reserved: int = 0  # before any of the calls
    left: int = 0  # reserved after the last one
    by_libraries: int = 0


class CacheListener(Patches):
    def __init__(self) -> None:
        super().__init__(
            dict.fromkeys(("_cuda_emptyCache", "_accelerator_emptyCache"), self._around)
        )
        self.calls = CacheCalls()

    def _around(self, empty_cache: Callable[[], None]) -> None:
        caller = _caller(sys._getframe(2))
        calls = self.calls
        if not (caller and frames.is_users(caller)):
            calls.by_libraries += bool(caller and not frames.is_ours(caller))
            return empty_cache()
        before = _reserved()
        empty_cache()
        calls.left = _reserved()
        calls.count += 1
        calls.freed += max(0, before - calls.left)
        calls.most_reserved = max(calls.most_reserved, before)


def _reserved() -> int:
    return allocator.total(allocator.counters()).reserved


def _caller(frame: FrameType | None) -> FrameType | None:
    """Step out of PyTorch's own `empty_cache` functions and the compiler's wrappers."""
    while frame and not frames.is_users(frame):
        code = frame.f_code
        if code.co_name != "empty_cache" and f"{os.sep}_dynamo{os.sep}" not in code.co_filename:
            break
        if frames.is_ours(frame):
            break
        frame = frame.f_back
    return frame
