"""One reading of NVML a second, shared by every tab, and only while some tab is asking."""

import asyncio
import math
import threading
import time
from collections import deque

from ...machine import gpu_processes, nvml_thread
from ...machine.nvml import Reading
from ...results.accounts import Residents
from .kernels import Kernels

_PERIOD = 1.0  # seconds
_KEEPS_GOING = 3.0  # after the last request
_TIMELINE = 600  # points


class CardWatch:
    """The latest reading, who was in it, and each card's timeline."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._lock = threading.Lock()
        self._read_at = self._asked_at = -math.inf
        self._loop: asyncio.Task[None] | None = None
        self._fresh = asyncio.Event()
        self._latest = nvml_thread.NO_ANSWER
        self.reading = nvml_thread.NO_ANSWER  # it changes together with `residents`
        self.residents = Residents(())
        self.timelines: dict[str, deque[tuple[float, int]]] = {}  # bytes in use, by card

    def read(self) -> Reading:
        """Blocks. Within a second of the last query, it gives that one's answer."""
        with self._lock:
            if time.monotonic() - self._read_at >= _PERIOD:
                self._read_at = time.monotonic()
                self._latest = nvml_thread.read()
            return self._latest

    async def keep_fresh(self) -> None:
        """Waits only for the first reading after a pause, and for that not long."""
        self._asked_at = time.monotonic()
        if self._loop is None or self._loop.done():
            self._fresh.clear()
            self._loop = asyncio.create_task(self._watch())
            waiting = asyncio.create_task(self._fresh.wait())
            await asyncio.wait([waiting], timeout=_PERIOD)
            waiting.cancel()

    async def _watch(self) -> None:
        await asyncio.to_thread(self._kernels.sweep)
        while time.monotonic() - self._asked_at < _KEEPS_GOING:
            reading = await asyncio.to_thread(self.read)
            aliases = self._kernels.aliases()
            residents = await asyncio.to_thread(gpu_processes.identify, reading, aliases)
            self.reading, self.residents = reading, residents
            for card in reading.cards:
                if card.total is not None and card.free is not None:
                    timeline = self.timelines.setdefault(card.uuid, deque(maxlen=_TIMELINE))
                    timeline.append((time.monotonic(), card.total - card.free))
            self._fresh.set()
            await asyncio.sleep(max(0.01, self._read_at + _PERIOD + 0.005 - time.monotonic()))
