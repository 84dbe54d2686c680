"""Whether the CUDA driver has started, which fixes the visible cards for good."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from ..system.mask import MASK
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


def visible_count() -> int | None:
    """How many cards a started driver shows; None before it starts. Asking does not start it."""
    count = ctypes.c_int()
    try:
        if sys.platform == "win32":
            library = ctypes.CDLL("nvcuda.dll")
        else:
            library = ctypes.CDLL("libcuda.so.1")
        return count.value if library.cuDeviceGetCount(ctypes.byref(count)) == 0 else None
    except (OSError, AttributeError):
        return None


def has_started() -> bool:
    return start.seen or bool(runtime.started()) or visible_count() is not None
