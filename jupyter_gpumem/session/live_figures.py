"""Decide when the figures of a running cell are worth sending to the sidebar."""

from ..pytorch.allocator import Counters
from ..units import MIB

_SECONDS_BETWEEN_LOOKS = 0.9
_LONGEST_SILENCE = 2.5  # This is in seconds.
_VISIBLE_CHANGE = 32 * MIB  # This is about one pixel of the sidebar's bar.


class LiveFigures:
    """An update costs more than a sample, and the memory of a loop changes at every sample."""

    def __init__(self) -> None:
        self._looked_at = 0.0
        self._updated_at = 0.0
        self._shown = Counters()

    def need_an_update(self, now: float, total: Counters) -> bool:
        if now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = now
        tensors_moved = abs(total.allocated - self._shown.allocated) > _VISIBLE_CHANGE
        cache_moved = total.reserved != self._shown.reserved
        is_overdue = now - self._updated_at > _LONGEST_SILENCE
        if not (tensors_moved or cache_moved or is_overdue):
            return False
        self._updated_at = now
        self._shown = total
        return True
