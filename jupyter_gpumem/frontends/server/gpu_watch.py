"""Read NVML once a second for all browser tabs together, and only while some tab is asking."""

import asyncio
import math
import threading
import time
from collections import deque
from typing import NamedTuple

from ...machine import gpu_processes, nvml_thread
from ...machine.nvml import Reading
from ...results.accounts import Residents
from .kernels import Kernels

# These are in seconds.
_PERIOD = 1.0
_WATCH_AFTER_LAST_REQUEST = 3.0
_TIMER_MARGIN = 0.005  # A loop that woke a little early would get the cached reading again.
_SHORTEST_SLEEP = 0.01

_TIMELINE_LENGTH = 600


class Sample(NamedTuple):
    """One point of a GPU's timeline."""

    time: float
    used: int


class GpuWatch:
    """Keep the latest reading, the processes in it, and each GPU's timeline."""

    def __init__(self, kernels: Kernels) -> None:
        # These three are always replaced together.
        self.reading = nvml_thread.NO_ANSWER
        self.residents = Residents(())
        self.reading_time = time.monotonic()
        self.timelines: dict[str, deque[Sample]] = {}  # The keys are the GPUs' UUIDs.
        self._kernels = kernels
        self._lock = threading.Lock()
        self._cached_reading = nvml_thread.NO_ANSWER
        self._read_at = -math.inf
        self._asked_at = -math.inf
        self._watching: asyncio.Task[None] | None = None
        self._has_read = asyncio.Event()

    def read(self) -> Reading:
        """Ask NVML, unless it was asked within the last second. This call blocks."""
        with self._lock:
            if time.monotonic() - self._read_at >= _PERIOD:
                self._read_at = time.monotonic()
                self._cached_reading = nvml_thread.read()
            return self._cached_reading

    async def keep_fresh(self) -> None:
        """Keep the watch going. If it had stopped, wait up to a second for its first reading."""
        self._asked_at = time.monotonic()
        if self._watching is not None and not self._watching.done():
            return
        self._has_read.clear()
        self._watching = asyncio.create_task(self._watch())
        first_reading = asyncio.create_task(self._has_read.wait())
        await asyncio.wait([first_reading], timeout=_PERIOD)
        first_reading.cancel()

    async def _watch(self) -> None:
        await asyncio.to_thread(self._kernels.remove_stale_files)
        while time.monotonic() - self._asked_at < _WATCH_AFTER_LAST_REQUEST:
            reading = await asyncio.to_thread(self.read)
            reading_time = self._read_at
            aliases = self._kernels.aliases()
            self.residents = await asyncio.to_thread(gpu_processes.identify, reading, aliases)
            self.reading = reading
            self.reading_time = reading_time
            self._extend_timelines(reading)
            self._has_read.set()
            next_reading_at = self._read_at + _PERIOD + _TIMER_MARGIN
            await asyncio.sleep(max(_SHORTEST_SLEEP, next_reading_at - time.monotonic()))

    def _extend_timelines(self, reading: Reading) -> None:
        for gpu in reading.cards:
            if gpu.total is not None and gpu.free is not None:
                timeline = self.timelines.setdefault(gpu.uuid, deque(maxlen=_TIMELINE_LENGTH))
                timeline.append(Sample(time.monotonic(), gpu.total - gpu.free))
