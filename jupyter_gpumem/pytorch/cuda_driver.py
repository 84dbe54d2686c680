"""Ask the CUDA driver about its GPUs, and whether it has started. After that, they are fixed."""

import ctypes
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any

from ..machine.mask import MASK
from . import runtime
from .patches import Patches

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class _StartWatch(Patches):
    """Notes the mask that was in force when PyTorch first asked the driver anything."""

    def __init__(self) -> None:
        super().__init__({"_cuda_getDeviceCount": self._note_start, "_cuda_init": self._note_start})
        self.seen = False
        self.mask: str | None = None

    def install(self, owner: object) -> None:
        if not has_started():
            super().install(owner)

    def _note_start(self, function: Callable[[], Any]) -> Any:
        if not self.seen:
            self.mask = os.environ.get(MASK)
            self.seen = True
        self.remove()
        return function()


start = _StartWatch()


def has_started() -> bool:
    return start.seen or bool(runtime.started()) or visible_count() is not None


def visible_count() -> int | None:
    """Return how many GPUs the driver shows, or None if it has not started."""
    count = ctypes.c_int()
    if not _succeeds("cuDeviceGetCount", ctypes.byref(count)):
        return None
    return count.value


def uuid_of(index: int) -> uuid.UUID | None:
    """Return a GPU's UUID. Under MIG, this is the UUID of the instance."""
    device = ctypes.c_int()
    if not _succeeds("cuDeviceGet", ctypes.byref(device), index):
        return None
    buffer = ctypes.create_string_buffer(16)
    if not _succeeds("cuDeviceGetUuid_v2", buffer, device):
        return None
    return uuid.UUID(bytes=buffer.raw)


def _succeeds(function: str, *arguments: object) -> bool:
    """Call the driver. Until it has started, each of our calls fails, and none starts it."""
    try:
        status = getattr(ctypes.CDLL(_LIBRARY), function)(*arguments)
    except (OSError, AttributeError):
        return False
    return bool(status == 0)
