"""Hear every `empty_cache()`, under any alias, and measure what it gave back."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from ..interpreter import frames
from . import allocator
from .patches import Patches


@dataclass
class CacheCalls:
    """The user's calls in one span, added up over all GPUs."""

    count: int = 0
    freed: int = 0
    most_reserved: int = 0  # This is the most that was reserved just before a call.
    left: int = 0  # This much was reserved after the last call.
    by_libraries: int = 0

    @property
    def did_little(self) -> bool:
        """Whether the calls freed less than a tenth of what was reserved."""
        return self.freed * 10 < self.most_reserved or not self.freed


class CacheListener(Patches):
    """Adds each call to the tally that `current` returns, unless that is None."""

    def __init__(self, current: Callable[[], CacheCalls | None]) -> None:
        super().__init__({"_cuda_emptyCache": self._hear, "_accelerator_emptyCache": self._hear})
        self._current = current

    def _hear(self, empty_cache: Callable[[], None]) -> None:
        caller = _caller(sys._getframe(2))  # The frame in between is the patch's.
        calls = self._current()
        if calls is None or caller is None or frames.is_ours(caller):
            empty_cache()
        elif frames.is_users(caller):
            before = _reserved()
            empty_cache()
            calls.left = _reserved()
            calls.count += 1
            calls.freed += max(0, before - calls.left)
            calls.most_reserved = max(calls.most_reserved, before)
        else:
            calls.by_libraries += 1
            empty_cache()


def _reserved() -> int:
    return allocator.total(allocator.counters()).reserved


def _caller(innermost: FrameType) -> FrameType | None:
    """Step out of PyTorch's own `empty_cache` functions and the compiler's wrappers."""
    for frame in frames.outwards(innermost):
        if not _is_a_wrapper(frame):
            return frame
    return None


def _is_a_wrapper(frame: FrameType) -> bool:
    if frames.is_users(frame) or frames.is_ours(frame):
        return False
    code = frame.f_code
    return code.co_name == "empty_cache" or f"{os.sep}_dynamo{os.sep}" in code.co_filename
