"""Diagnose a cell's GPU error, with what the allocator looked like when it was raised."""

import sys
from typing import TYPE_CHECKING

from ..ledger.origins import Origins
from ..probes.shell import Shell

if TYPE_CHECKING:
    from ..diagnosis.explain import Explanation

_THIS_CELL = -2


class ErrorDesk:
    def __init__(self, shell: Shell, origins: Origins) -> None:
        self._shell, self._origins = shell, origins
        self._failure: tuple[int, dict[int, int], set[int]] | None = None
        self._last: Explanation | None = None

    def observe(self, device: int, sizes: dict[int, int]) -> None:
        """Called by the allocator, perhaps on autograd's thread. Keeps only numbers."""
        cells = self._origins.of(sizes, _THIS_CELL)
        self._failure = device, sizes, {a for a in sizes if cells[a] != _THIS_CELL}

    def forget_failure(self) -> None:
        self._failure = None

    def diagnose(self, error: BaseException) -> "Explanation | None":
        if type(error).__name__ == "UsageError" or not issubclass(type(error), Exception):
            return None
        from ..diagnosis.live import Failure, explain_error

        failure = Failure(*self._failure) if self._failure else None
        found = explain_error(error, self._shell, self._origins, failure)
        self._last = found or self._last
        return found

    def last(self) -> "Explanation | None":
        """The error may be from before the extension was loaded."""
        stored = getattr(sys, "last_value", None)
        return self._last or (self.diagnose(stored) if stored is not None else None)
