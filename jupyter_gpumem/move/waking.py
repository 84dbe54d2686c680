"""Bring parked tensors back before code that may use them.

This module is imported when the extension loads, so it imports the search only once it is needed.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import GpumemError
from ..interpreter.collector import first_use
from ..interpreter.mentions import Mentions
from ..pytorch import allocator, moved
from ..pytorch.moved import Moved
from ..results.diagnoses import Notice
from .mover import Mover

# These packages never call into another library that could hold the user's tensors.
_SELF_CONTAINED = {
    *sys.stdlib_module_names,
    *("__main__", "jupyter_gpumem", "matplotlib", "numpy", "pandas", "torch"),
}


class Waker:
    """Decides which parked tensors some code needs. When in doubt, it needs them all."""

    def __init__(self, mover: Mover, show: Callable[[Notice], None]) -> None:
        self._mover = mover
        self._show = show
        self.idle_seconds: float | None = None  # The kernel parked itself after this long.
        # These variables lead to no parked tensor. Code that reaches no parked tensor cannot put
        # one into a variable, so they need not be searched again.
        self._harmless: set[str] = set()
        self._known_additions = moved.additions()

    def needed_by(self, mentioned: Mentions, values: Iterable[Any] = ()) -> dict[int, Moved]:
        """Return what must come back for this code: everything, what libraries hold, or nothing."""
        if self._known_additions != moved.additions():
            self.forget()
        parked = moved.parked()
        if not parked:
            return {}
        with first_use():
            from ..holders import reach

        roots = self._mover.roots
        with reach.exploring(roots, parked, parked) as walk:
            walk.add_mentions(mentioned, roots.namespace, but_not=self._harmless)
            walk.add_values(values)
        if walk.reached.blocks or walk.reached.is_in_doubt:
            return parked
        needed = _held_by_libraries(parked, walk.reached.packages)
        if not needed:
            self._harmless |= mentioned.variables & roots.namespace.keys()
        return needed

    def forget(self) -> None:
        """Search every variable again, because more is parked or there are new functions."""
        self._harmless.clear()
        self._known_additions = moved.additions()

    def wake(self, entries: dict[int, Moved]) -> None:
        """Resume these entries, and say so. Raise GpumemError if there is no room."""
        if not entries or allocator.sticky_error():
            return
        with first_use():
            from . import messages
            from .resume import resume_among

        returned = resume_among(self._mover, entries).bytes
        if not returned:
            return
        still_parked = moved.parked_bytes()
        notice = Notice(messages.woke(returned, still_parked, self.idle_seconds))
        if not still_parked:
            self.idle_seconds = None
        self._show(notice)

    def wake_if_possible(self, entries: dict[int, Moved]) -> None:
        try:
            self.wake(entries)
        except GpumemError as error:
            from . import messages

            self._show(Notice(messages.could_not_wake(error)))


def _held_by_libraries(parked: dict[int, Moved], called: set[str]) -> dict[int, Moved]:
    """Return the libraries' own tensors that a call into these packages may use."""
    may_call_any_library = not called <= _SELF_CONTAINED
    needed = {}
    for handle, entry in parked.items():
        if not entry.libraries:
            continue
        if may_call_any_library or not called.isdisjoint(entry.libraries):
            needed[handle] = entry
    return needed
