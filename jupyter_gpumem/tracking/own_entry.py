"""Find this process in NVML's list, which in a container shows the host's pids."""

import os
from collections.abc import Sequence

from ..machine import driver_users
from ..machine.account import Use
from ..machine.nvml import Reading
from ..pytorch import cuda_driver
from ..units import MIB

_CLEAR_MOVE = 256 * MIB  # of what PyTorch has reserved


class OwnEntry:
    """Rules entries out until one is left, and answers None until then."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.is_local = False  # NVML last listed us under our own pid
        self._strangers: set[int] = set()  # listed before we had a context
        self._sizes: dict[tuple[str, int], int] = {}
        self._reserved: dict[str, int] = {}

    def note_strangers(self, reading: Reading) -> None:
        if not cuda_driver.has_started():
            self._strangers = {pid for card in reading.cards for pid in card.processes or ()}

    def identify(self, reading: Reading, uses: Sequence[Use]) -> int | None:
        ours = [use for use in uses if use.has_context or use.reserved]
        if not ours:
            self.note_strangers(reading)
            return os.getpid()  # another framework may have a context here
        if self.pid is None:
            fitting = [self._fitting(reading, use) for use in ours]
            candidates = set.intersection(*(pids for pids, _ in fitting))
            candidates -= self._strangers
            self.is_local = os.getpid() in candidates
            if self.is_local:
                return os.getpid()
            if len(candidates) == 1 and any(conclusive for _, conclusive in fitting):
                self.pid = candidates.pop()
        return self.pid

    def _fitting(self, reading: Reading, use: Use) -> tuple[set[int], bool]:
        """The entries that could be ours on one card, and whether ours must be among them."""
        card = reading.card(use.uuid)
        if card is None or not card.processes:
            return set(), False
        reserved = use.reserved or 0
        move = reserved - self._reserved.get(card.uuid, reserved)
        self._reserved[card.uuid] = reserved
        fitting = set()
        for pid, size in card.processes.items():
            if size is None:
                fitting.add(pid)
                continue
            earlier = self._sizes.get((card.uuid, pid), size - move)
            self._sizes[card.uuid, pid] = size
            if size > reserved and _has_followed(pid, size - earlier, move):
                fitting.add(pid)
        # If the unlisted memory has no room for us, we are listed.
        listed = sum(size or 0 for size in card.processes.values())
        unlisted = (card.total or 0) - (card.free or 0) - (card.driver or 0) - listed
        return fitting, unlisted < reserved + 64 * MIB


def _has_followed(pid: int, change: int, move: int) -> bool:
    """Our entry moves with the allocator, and grows besides as cuDNN, NCCL or CuPy start."""
    if abs(move) < _CLEAR_MOVE:
        return True
    if pid == os.getpid():  # a match by chance is rare, so only an entry that stands still is one
        return change != 0 or driver_users.sees_host_pids()
    return change != 0 and change >= move - _CLEAR_MOVE // 2
