"""Bring parked tensors back before code that may use them."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import GpumemError
from ..interpreter.collector import first_use
from ..interpreter.mentions import Mentions
from ..pytorch import allocator, moved
from ..pytorch.moved import Moved
from ..results.diagnoses import Notice
from ..units import duration, size
from .mover import Mover

# These never call into another library that could hold the user's tensors.
_SELF_CONTAINED = {
    *sys.stdlib_module_names,
    *("__main__", "jupyter_gpumem", "matplotlib", "numpy", "pandas", "torch"),
}


class Waker:
    """When in doubt, it wakes."""

    def __init__(self, mover: Mover, show: Callable[[Notice], None]) -> None:
        self._mover = mover
        self._show = show
        self.idle_seconds: float | None = None  # The kernel parked itself after this long.
        # Code that reaches no parked tensor cannot put one into a variable, so these stay harmless.
        self._harmless: set[str] = set()
        self._parkings = moved.additions()

    def needed_by(self, mentioned: Mentions, values: Iterable[Any] = ()) -> dict[int, Moved]:
        """What must come back for this code: everything, what libraries hold, or nothing."""
        if self._parkings != moved.additions():
            self.forget()
        roots, parked = self._mover.roots, moved.parked()
        if not parked:
            return {}
        with first_use():
            from ..holders import reach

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
        """More is parked, or a new function may lead from a harmless variable to a parked one."""
        self._harmless.clear()
        self._parkings = moved.additions()

    def wake(self, entries: dict[int, Moved]) -> None:
        """Resume these, and say so. Raises GpumemError if there is no room."""
        if not entries or allocator.sticky_error():
            return
        with first_use():
            from .resume import resume_among

        resumed = resume_among(self._mover, entries)
        if not resumed.bytes:
            return
        state = "This kernel was parked"
        if self.idle_seconds is not None:
            state += f" after {duration(self.idle_seconds)} idle"
        if resumed._still_parked:
            back = f"{size(resumed.bytes)} that a library may need is back on the GPU."
            back += f" The other {size(resumed._still_parked)} stays parked."
        else:
            back, self.idle_seconds = f"Its {size(resumed.bytes)} is back on the GPU.", None
        self._show(Notice(f"{state}. {back}"))

    def wake_if_possible(self, entries: dict[int, Moved]) -> None:
        try:
            self.wake(entries)
        except GpumemError as error:
            self._show(Notice(f"This kernel's tensors are still parked. {error}"))


def _held_by_libraries(parked: dict[int, Moved], called: set[str]) -> dict[int, Moved]:
    """What a call into these packages may use of the libraries' own tensors."""
    held = {handle: entry for handle, entry in parked.items() if entry.libraries}
    if called - _SELF_CONTAINED:
        return held
    return {at: entry for at, entry in held.items() if not called.isdisjoint(entry.libraries)}
