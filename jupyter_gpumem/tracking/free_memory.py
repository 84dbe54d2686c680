"""Read what is free on each GPU, for the footers."""

import math
import time
from collections.abc import Sequence

from ..machine import nvml_thread
from ..pytorch import allocator
from ..pytorch.allocator import Counters

_FRESH_SECONDS = 0.25


class FreeMemory:
    """Reuses one reading for a burst of quick cells that are all served from PyTorch's cache."""

    def __init__(self) -> None:
        self._free: dict[int, int | None] = {}
        self._read_at = -math.inf
        self._reserved: list[int] = []

    def by_card(self, levels: Sequence[Counters]) -> dict[int, int | None]:
        """Return the free bytes by CUDA's index. A GPU that NVML does not show is left out."""
        now = time.monotonic()
        reserved = [level.reserved for level in levels]
        if reserved != self._reserved or now - self._read_at > _FRESH_SECONDS:
            self._free = _read_free()
            self._read_at = now
            self._reserved = reserved
        return self._free


def _read_free() -> dict[int, int | None]:
    reading = nvml_thread.read(nvml_thread.BRIEF, with_processes=False)
    free = {}
    for index, device in enumerate(allocator.devices()):
        gpu = reading.card(device.uuid)
        if gpu:
            free[index] = gpu.free
    return free
