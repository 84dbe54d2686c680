"""The CUDA driver's cards, and whether it has started, which fixes them for good."""

import ctypes
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any

from ..machine.mask import MASK
from . import runtime
from .patches import Patches


class _StartWatch(Patches):
    """Notes the mask that was in force when PyTorch first asked the driver anything."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(("_cuda_getDeviceCount", "_cuda_init"), self._around))
        self.seen = False
        self.mask: str | None = None

    def install(self, owner: object) -> None:
        if not has_started():
            super().install(owner)

    def _around(self, function: Callable[[], Any]) -> Any:
        if not self.seen:
            self.seen, self.mask = True, os.environ.get(MASK)
        self.remove()
        return function()


start = _StartWatch()


def _call(name: str, *arguments: object) -> bool:
    """Whether it succeeded. Until the driver has started every call fails, and none starts it."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return bool(getattr(library, name)(*arguments) == 0)
    except (OSError, AttributeError):
        return False


def visible_count() -> int | None:
    """How many cards a started driver shows."""
    count = ctypes.c_int()
    return count.value if _call("cuDeviceGetCount", ctypes.byref(count)) else None


def uuid_of(index: int) -> uuid.UUID | None:
    """Under MIG it is the instance's. Old PyTorch gives none of its own."""
    device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    if not _call("cuDeviceGet", ctypes.byref(device), index):
        return None
    return uuid.UUID(bytes=found.raw) if _call("cuDeviceGetUuid_v2", found, device) else None


def has_started() -> bool:
    return start.seen or bool(runtime.started()) or visible_count() is not None
