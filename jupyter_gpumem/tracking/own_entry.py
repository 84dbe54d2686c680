"""Find this process in NVML's list. In a container, that list has the pids of the host."""

import os
from collections.abc import Sequence

from ..machine import procfs
from ..machine.account import Use
from ..machine.nvml import Card, Reading
from ..pytorch import cuda_driver
from ..units import MIB

_CLEAR_CHANGE = 256 * MIB  # A smaller change in what PyTorch has reserved is lost in the noise.
_SMALLEST_CONTEXT = 64 * MIB


class OwnEntry:
    """Rules out entries of the list until only one is left."""

    def __init__(self) -> None:
        self.pid: int | None = None  # NVML lists us under this pid, which is not our own.
        self.is_local = False  # NVML last listed us under our own pid.
        self._strangers: set[int] = set()  # These were listed before we had a CUDA context.
        self._last_sizes: dict[tuple[str, int], int] = {}  # The key is a GPU's UUID and a pid.
        self._last_reserved: dict[str, int] = {}

    def note_strangers(self, reading: Reading) -> None:
        if not cuda_driver.has_started():
            self._strangers = reading.pids

    def identify(self, reading: Reading, uses: Sequence[Use]) -> int | None:
        """Return the pid under which NVML lists this process, or None while that is uncertain."""
        active = [use for use in uses if use.has_context or use.reserved]
        if not active:
            self.note_strangers(reading)
            return os.getpid()  # Another framework in this process may have a context.
        if self.pid is not None:
            return self.pid

        candidates = reading.pids - self._strangers
        must_be_listed = False
        for use in active:
            gpu = reading.card(use.uuid)
            if gpu is None or not gpu.processes:
                candidates.clear()
                continue
            reserved = use.reserved or 0
            candidates &= self._entries_that_fit(gpu, reserved)
            unlisted = gpu.used - gpu.listed_bytes
            if unlisted < reserved + _SMALLEST_CONTEXT:  # Our memory would not fit in that.
                must_be_listed = True

        self.is_local = os.getpid() in candidates
        if self.is_local:
            return os.getpid()
        if len(candidates) == 1 and must_be_listed:
            self.pid = candidates.pop()
        return self.pid

    def _entries_that_fit(self, gpu: Card, reserved: int) -> set[int]:
        """Return the pids that could be ours on one GPU, and remember their sizes for next time."""
        our_change = reserved - self._last_reserved.get(gpu.uuid, reserved)
        self._last_reserved[gpu.uuid] = reserved
        pids = set()
        for pid, size in (gpu.processes or {}).items():
            if size is None:
                pids.add(pid)
                continue
            # A new entry is given the benefit of the doubt.
            earlier = self._last_sizes.get((gpu.uuid, pid), size - our_change)
            self._last_sizes[gpu.uuid, pid] = size
            if size > reserved and _has_followed(pid, size - earlier, our_change):
                pids.add(pid)
        return pids


def _has_followed(pid: int, its_change: int, our_change: int) -> bool:
    """Whether an entry has changed along with what PyTorch has reserved."""
    if abs(our_change) < _CLEAR_CHANGE:
        return True
    if pid == os.getpid():
        # Trust our own pid, unless we are in a container and its entry has not changed with us.
        return its_change != 0 or procfs.sees_host_pids()
    # Our entry may grow by more than the allocator does, as cuDNN, NCCL or CuPy start.
    return its_change != 0 and its_change >= our_change - _CLEAR_CHANGE // 2
