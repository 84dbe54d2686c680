"""Bring parked tensors back before code that may use them."""

import sys
from collections.abc import Iterable
from typing import Any

from ..errors import GpumemError
from ..heap import reach
from ..heap.reach import Reached
from ..interpreter.mentions import Mentions
from ..move import resume
from ..pytorch import allocator, moved
from ..pytorch.moved import Moved
from ..results.diagnoses import Notice
from ..units import duration, size
from .session import Session

# These never call into another library that could hold the user's tensors.
_SELF_CONTAINED = {
    *sys.stdlib_module_names,
    *("__main__", "jupyter_gpumem", "matplotlib", "numpy", "pandas", "torch"),
}


class CannotWake(GpumemError):
    """The code needs parked tensors, and they have not come back."""


class Waker:
    """When in doubt, it wakes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.idle_seconds: float | None = None  # The kernel parked itself after this long.
        # Code that reaches no parked tensor cannot put one into a variable, so these stay harmless.
        self._harmless: set[str] = set()
        self._parkings = moved.additions()

    def may_use_what_is_parked(self, mentioned: Mentions, values: Iterable[Any] = ()) -> bool:
        if self._parkings != moved.additions():
            self.forget()
        roots, parked = self._session.frontend.roots, moved.parked()
        if not parked:
            return False
        with reach.exploring(roots, parked, parked) as walk:
            walk.add_mentions(mentioned, roots.namespace, but_not=self._harmless)
            walk.add_values(values)
        if _may_use(walk.reached, parked):
            return True
        self._harmless |= mentioned.variables & roots.namespace.keys()
        return False

    def forget(self) -> None:
        """More is parked, or a new function may lead from a harmless variable to a parked one."""
        self._harmless.clear()
        self._parkings = moved.additions()

    def wake(self) -> None:
        """Resume all that is parked, and say so."""
        frontend = self._session.frontend
        if not moved.parked() or allocator.sticky_error():
            return
        try:
            resumed = resume.resume_among(self._session.mover, moved.parked())
        except GpumemError as error:
            raise CannotWake(str(error)) from None
        state = "This kernel was parked"
        if self.idle_seconds is not None:
            state += f" after {duration(self.idle_seconds)} idle"
        self.idle_seconds = None
        if resumed.bytes:
            frontend.show(Notice(f"{state}. Its {size(resumed.bytes)} is back on the GPU."))

    def wake_if_possible(self) -> None:
        try:
            self.wake()
        except CannotWake as error:
            self._session.frontend.show(Notice(f"This kernel's tensors are still parked. {error}"))


def _may_use(reached: Reached, parked: dict[int, Moved]) -> bool:
    if reached.blocks or reached.is_in_doubt:
        return True
    holders = frozenset().union(*{entry.libraries for entry in parked.values()})
    if not holders:
        return False
    return bool(reached.packages & holders or reached.packages - _SELF_CONTAINED)
