"""What is free on each card, for the footers."""

import math
import time
from collections.abc import Sequence

from ..machine import nvml_thread
from ..pytorch import allocator
from ..pytorch.allocator import Counters

_FRESH = 0.25  # seconds


class FreeMemory:
    """A burst of quick cells that are all served from PyTorch's cache needs only one reading."""

    def __init__(self) -> None:
        self._free: dict[int, int | None] = {}
        self._read_at = -math.inf
        self._reserved: list[int] = []

    def by_card(self, levels: Sequence[Counters]) -> dict[int, int | None]:
        now, reserved = time.monotonic(), [level.reserved for level in levels]
        if reserved != self._reserved or now - self._read_at > _FRESH:
            reading = nvml_thread.read(nvml_thread.BRIEF, with_processes=False)
            cards = [reading.card(device.uuid) for device in allocator.devices()]
            self._free = {index: card.free for index, card in enumerate(cards) if card}
            self._read_at, self._reserved = now, reserved
        return self._free
